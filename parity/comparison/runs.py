"""One side's results on one trial. Each run is made when it is first asked for, and only once."""

import math
import traceback
from dataclasses import replace
from functools import cached_property

import torch

from parity.comparison.reruns import add_noise_rerun
from parity.comparison.trial import Trial
from parity.core.errors import SideError
from parity.judge.scales import GradientScales
from parity.judge.statistics import identical
from parity.judge.thresholds import NOISE_RERUNS
from parity.sides.request import Request, call_once
from parity.sides.result import NoiseEstimate, Result
from parity.sides.runner import Runner
from parity.sides.torch.observers.rankings import deciding_in_float32


class Runs:
    def __init__(
        self,
        runner: Runner,
        trial: Trial,
        *,
        grad: bool,
        backward: bool,
        condense: int = 1,
        against: "Runs | None" = None,
    ) -> None:
        """`against` is the reference's runs, if these are the candidate's."""
        self.runner, self.trial, self.condense, self._against = runner, trial, condense, against
        #: Whether a run is also made with gradients enabled, and whether that one goes backward.
        self.grad, self.backward = grad, backward
        self._results: dict[tuple[torch.dtype | None, bool], Result | SideError] = {}

    def request(self, grad: bool, dtype: torch.dtype | None = None) -> Request:
        is_candidate = self.runner.role == "candidate"
        return Request(
            example=self.trial.example,
            weights=self.trial.weights,
            dtype=dtype,
            grad=grad,
            backward=grad and self.backward,
            condense=self.condense,
            call=self.trial.calls.get(self.runner.role, call_once),
            guarded=self.trial.guarded and self.runner.implementation.user_code and is_candidate,
        )

    def result(self, grad: bool, dtype: torch.dtype | None = None) -> Result:
        """In the job's dtype, or widened to `dtype`. Raises `SideError`."""
        dtype = None if dtype == torch.float32 == self.runner.dtype else dtype
        if (dtype, grad) not in self._results:
            try:
                same = dtype is not None and not grad and self.modes_agree
                made = self.result(True, dtype) if same else self._run(grad, dtype)
                self._results[dtype, grad] = made
            except SideError as error:
                # The frames of a refused run hold a whole widened copy of the model.
                for raised in (error, error.cause):
                    traceback.clear_frames(raised.__traceback__)
                self._results[dtype, grad] = error
        found = self._results[dtype, grad]
        if isinstance(found, SideError):
            raise found
        return found

    def attempt(self, grad: bool, dtype: torch.dtype | None) -> Result | None:
        try:
            return self.result(grad, dtype)
        except SideError:
            return None

    def _run(self, grad: bool, dtype: torch.dtype | None) -> Result:
        is_candidate, given = self.runner.role == "candidate", self.trial.probe is None
        trace = (dtype is None or is_candidate) and given and not self.trial.calls
        # A 16-bit kernel may take another path at a probe's size than its widened run does.
        watched = (given and (dtype is None or is_candidate)) or (
            is_candidate and self.runner.dtype.itemsize <= 2
        )
        watched &= self.runner.implementation.user_code and not self.runner.implementation.costly
        request = replace(self.request(grad, dtype), trace=trace, instructions=watched)
        result = self.runner.run(request)
        if result.shards and (other := self._against):
            result.show_worst_copies(other.attempt(grad, dtype) or other.result(grad))
        return result

    @property
    def events(self) -> list[str]:
        """The operators and compiled regions that have run on the original inputs."""
        results = (each for (dtype, _), each in self._results.items() if dtype is None)
        return [event for each in results if isinstance(each, Result) for event in each.events]

    def release_gradients(self) -> None:
        """Free what a large model's runs hold most of, once it has been judged."""
        for result in self._results.values() if self.runner.is_large else ():
            if isinstance(result, Result):
                result.tensors = {k: t for k, t in result.tensors.items() if k.kind != "param_grad"}

    @cached_property
    def modes_agree(self) -> bool:
        """Whether a run with gradients can stand for one under no_grad. In 16 bits, equal bits can
        hide a small difference, so they count only under a probe, and if no other code ran."""
        narrow = self.runner.dtype.itemsize <= 2
        if not self.grad or (narrow and self.trial.probe is None):
            return False
        no_grad, tracked = self.result(False), self.result(True)
        if narrow and not set(no_grad.instructions) <= set(tracked.instructions):
            return False
        forward = {key for key in tracked.tensors if not key.is_gradient}
        if no_grad.tensors.keys() != forward or no_grad.others != tracked.others:
            return False
        pairs = ((tensor, tracked.tensors[key]) for key, tensor in no_grad.tensors.items())
        return all(
            a is not None and b is not None and a.dtype == b.dtype and identical(a, b)
            for a, b in pairs
        )


class ReferenceRuns(Runs):
    """The reference's runs, the oracle and their noise, which a case's candidates share."""

    def __init__(
        self, runner: Runner, trial: Trial, *, grad: bool, backward: bool, condense: int = 1
    ) -> None:
        super().__init__(runner, trial, grad=grad, backward=backward, condense=condense)
        self._noise: dict[bool, NoiseEstimate] = {}

    @cached_property
    def oracle_refusal(self) -> SideError | None:
        """Why the reference cannot run in float64, if it cannot."""
        try:
            self.result(self.grad, torch.float64)
        except SideError as error:
            return error
        return None

    @property
    def oracle_dtype(self) -> torch.dtype | None:
        """The widest that the reference takes; None for the job's own."""
        if self.oracle_refusal is None:
            return torch.float64
        wider = self.runner.dtype.itemsize < 4 and self.attempt(self.grad, torch.float32)
        return torch.float32 if wider else None

    def oracle(self, grad: bool) -> Result:
        return self.result(grad, self.oracle_dtype)

    @cached_property
    def gradient_scales(self) -> GradientScales:
        """From its own run, for where the oracle is not asked."""
        return GradientScales(self.result(True).tensors)

    @cached_property
    def typical_spread(self) -> float | None:
        """The median standard deviation of attention scores; None if no attention was seen."""
        spreads = sorted(filter(math.isfinite, self.oracle(self.grad).spreads))
        return spreads[len(spreads) // 2] if spreads else None

    def noise(self, grad: bool) -> NoiseEstimate:
        """What the reruns made so far have shown. A recorded reference has made them all."""
        if grad not in self._noise:
            self._noise[grad] = self.result(grad).noise or NoiseEstimate(remaining=NOISE_RERUNS)
        return self._noise[grad]

    def add_noise_rerun(self, grad: bool) -> None:
        result, oracle = self.result(grad), self.oracle(grad)
        # Reruns that overflow would show nothing. In float32 they keep their 16-bit perturbations.
        overflows = self.runner.dtype == torch.float16 and any(
            t is not None and t.isnan().any() for t in result.tensors.values()
        )
        request = self.request(grad, torch.float32 if overflows else None)
        add_noise_rerun(
            self.noise(grad), self.runner, request, oracle, self.oracle_dtype, self._deciding
        )

    @cached_property
    def _deciding(self) -> frozenset[str]:
        runner = self.runner
        if runner.dtype.itemsize > 2 or not runner.abilities.modules:
            return frozenset()
        return deciding_in_float32(runner, self.request(False))

    def whole_noise(self, grad: bool) -> NoiseEstimate:
        while self.noise(grad).remaining:
            self.add_noise_rerun(grad)
        return self.noise(grad)
