"""One side's results on one trial: each run is made when first asked for, and only once."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from parity.comparison.trial import Trial
from parity.core.errors import SideError
from parity.judge import limits
from parity.judge.special import ordinary
from parity.judge.statistics import Gap, gap
from parity.runners.torch.instance import Instance, Key, Results, generator, identical, real_part
from parity.runners.torch.runner import Side
from parity.runners.torch.widening import Bfloat16Watcher
from parity.runners.tracing import Trace, traced

# A float64 copy of a model smaller than this is kept from one trial to the next.
_KEPT_ELEMENTS = 2**24
# Far above float64 rounding, and far below anything that a fault could depend on.
_APART = 1e-10


@dataclass
class Look:
    """What reruns of the reference on nudged values showed."""

    #: The worst error that rounding caused, or could have caused, in each tensor.
    errors: dict[Key, Gap] = field(default_factory=dict)
    #: Where integer outputs changed.
    unstable: dict[Key, Tensor] = field(default_factory=dict)


class Runs:
    def __init__(self, side: Side, trial: Trial, *, grad: bool, backward: bool) -> None:
        self.side, self.trial = side, trial
        self.grad, self.backward = grad, backward
        self.trace = Trace()
        self._results: dict[tuple[torch.dtype | None, bool], Results | SideError] = {}
        self._untied: dict[bool, Results | None] = {}
        self._cast: dict[bool, Results | None] = {}
        self._instances: dict[torch.dtype | None, Instance] = {}

    @property
    def is_large(self) -> bool:
        return self.side.elements >= _KEPT_ELEMENTS

    def instance(self, dtype: torch.dtype | None = None) -> Instance:
        kept = self._instances if self.trial.weights else self.side.instances
        if self.is_large and dtype is not None:
            kept = {}
        if dtype not in kept:
            kept[dtype] = self.side.instance(dtype, self.trial.weights)
        return kept[dtype]

    def results(self, grad: bool, dtype: torch.dtype | None = None) -> Results:
        """In the job's dtype, in float32 or in true float64. Raises `SideError`."""
        dtype = None if dtype == torch.float32 == self.side.dtype else dtype
        if (dtype, grad) not in self._results:
            try:
                same = dtype is not None and not grad and self.modes_agree
                made = self.results(True, dtype) if same else self._run(grad, dtype)
                self._results[dtype, grad] = made
            except SideError as error:
                self._results[dtype, grad] = error
        found = self._results[dtype, grad]
        if isinstance(found, SideError):
            raise found
        return found

    def release_gradients(self) -> None:
        """Free what a large model's runs hold most of, once it has been judged."""
        for results in self._results.values() if self.is_large else ():
            if isinstance(results, Results):
                results.tensors = {
                    k: t for k, t in results.tensors.items() if k.kind != "param_grad"
                }

    def attempt(self, grad: bool, dtype: torch.dtype | None) -> Results | None:
        try:
            return self.results(grad, dtype)
        except SideError:
            return None

    def _run(self, grad: bool, dtype: torch.dtype | None) -> Results:
        instance = self.instance(dtype)
        if dtype is not None or self.trial.probe is not None:
            return self.run(instance, self.trial, grad)
        with traced() as trace:
            results = self.run(instance, self.trial, grad)
        self.trace.events += results.events or trace.events
        return results

    def run(self, instance: Instance, trial: Trial, grad: bool) -> Results:
        call = trial.calls.get(self.side.role)
        return instance.run(trial.example, grad=grad, backward=grad and self.backward, call=call)

    @cached_property
    def modes_agree(self) -> bool:
        """Whether runs with gradients can stand for those without. Equal bits are evidence of one
        path only from 32 up: 16 can hide a small difference."""
        if not self.grad or self.side.dtype.itemsize <= 2:
            return False
        plain, tracked = self.results(False), self.results(True)
        given = {key for key in tracked.tensors if not key.kind.endswith("_grad")}
        if plain.tensors.keys() != given or plain.texts != tracked.texts:
            return False
        pairs = ((tensor, tracked.tensors[key]) for key, tensor in plain.tensors.items())
        return all(
            a is not None and b is not None and a.dtype == b.dtype and identical(a, b)
            for a, b in pairs
        )

    def without_ties(self, grad: bool) -> Results | None:
        """A float64 run on inputs of which no two are equal; None if there are none to move."""
        example = self.trial.example

        def apart(name: str, tensor: Tensor) -> Tensor:
            if name not in example.data or not tensor.is_floating_point():
                return tensor
            source = generator(self.side.seed, "ties", name)
            noise = torch.randn(tensor.shape, generator=source, dtype=torch.float64)
            return tensor.detach().cpu().double() * (1 + _APART * noise)

        if grad not in self._untied:
            self._untied[grad] = None
            if any(example.tensors()[name].is_floating_point() for name in example.data):
                trial = replace(self.trial, example=example.map(apart))
                with suppress(SideError):
                    self._untied[grad] = self.run(self.instance(torch.float64), trial, grad)
        return self._untied[grad]

    def with_bfloat16(self, grad: bool, dtype: torch.dtype) -> Results | None:
        """A run in true `dtype` in which only the casts to bfloat16 round. None if the job's own
        run makes none: a kernel's wrapper often casts only what is not in 16 bits yet."""
        if grad not in self._cast:
            self._cast[grad] = None
            with suppress(SideError):
                own, watcher = self.side.instance(None, self.trial.weights), Bfloat16Watcher()
                with watcher.active():
                    self.run(own, self.trial, grad)
                if watcher.seen:
                    instance = replace(self.instance(dtype), keep_bfloat16=True)
                    self._cast[grad] = self.run(instance, self.trial, grad)
        return self._cast[grad]

    def stored_rounding(
        self, grad: bool, names: tuple[str, ...], dtype: torch.dtype
    ) -> Mapping[Key, Gap]:
        """How far the results in `dtype` move when the named tensors, if they were rounded to the
        job's 16 bits, move by as much again."""
        effect: dict[Key, Gap] = {}
        base = self.results(grad, dtype)
        for draw in range(3):
            instance = self.side.instance(dtype, self.trial.weights, own=True)
            stored = [instance.tensors[name] for name in names if name in instance.tensors]
            rounded = [t for t in stored if torch.equal(t, t.to(self.side.dtype).to(dtype))]
            if not rounded:
                break
            for number, tensor in enumerate(rounded):
                # Whole numbers and powers of two, as in a mask, were not rounded.
                exact = (tensor == tensor.round()) | (tensor.frexp().mantissa.abs() == 0.5)
                factor = 1 + self._signs(tensor, draw, number) * limits.rounding_unit(
                    self.side.dtype
                )
                tensor.data = tensor.detach().where(exact, tensor.detach() * factor)
            for key, moved in self.run(instance, self.trial, grad).tensors.items():
                if moved is not None and (truth := base.tensors.get(key)) is not None:
                    effect[key] = effect.get(key, Gap()) | self._error(key, moved, truth)
        return effect

    def _signs(self, tensor: Tensor, *purpose: object) -> Tensor:
        source = generator(self.side.seed, "nudge", *purpose)
        drawn = torch.randint(2, tensor.shape, generator=source, dtype=torch.int8, device="cpu")
        return (2 * drawn - 1).to(tensor)

    def _error(self, key: Key, values: Tensor, truth: Tensor) -> Gap:
        if not values.is_floating_point() or values.shape != truth.shape or not values.numel():
            return Gap()
        truth = truth.to(values.device) if values.device.type != "mps" else truth.float().to("mps")
        real = real_part(self.trial.example, key.name, values) if key.kind == "output" else None
        return gap(values, truth, ordinary(values, truth, real, output=key.kind == "output"))


class ReferenceRuns(Runs):
    """The reference's runs and the oracle, which every candidate of a case shares."""

    def __init__(self, side: Side, trial: Trial, *, grad: bool, backward: bool) -> None:
        super().__init__(side, trial, grad=grad, backward=backward)
        self._looks: dict[tuple[bool, torch.dtype | None], Look] = {}

    def serves(self, trial: Trial, *, grad: bool, backward: bool) -> bool:
        """Whether these runs, made for another candidate's trial of this name, answer for it."""
        same = self.trial.weights.keys() == trial.weights.keys() and not trial.calls
        return same and grad <= self.grad and backward <= self.backward

    @cached_property
    def oracle_refusal(self) -> SideError | None:
        """Why the oracle is only the reference in float32, if it is."""
        try:
            self.results(self.grad, torch.float64)
        except SideError as error:
            return error
        return None

    @property
    def oracle_dtype(self) -> torch.dtype | None:
        if self.oracle_refusal is None:
            return torch.float64
        wider = self.side.dtype.itemsize < 4 and self.attempt(self.grad, torch.float32)
        return torch.float32 if wider else None

    def oracle(self, grad: bool) -> Results:
        return self.results(grad, self.oracle_dtype)

    @cached_property
    def spread(self) -> float | None:
        """The typical standard deviation of attention scores; None if no attention was seen."""
        spreads = [s for s in self.oracle(self.grad).spreads if math.isfinite(s)]
        return sorted(spreads)[len(spreads) // 2] if spreads else None

    @property
    def widest_spread(self) -> float:
        return max(filter(math.isfinite, self.oracle(self.grad).spreads), default=0.0)

    @property
    def highest_score(self) -> float:
        return max(filter(math.isfinite, self.oracle(self.grad).peaks), default=0.0)

    def second_look(self, grad: bool, dtype: torch.dtype | None = None) -> Look:
        """Reruns in `dtype`, or the job's, with each weight and input moved by one step."""
        if (grad, dtype) not in self._looks:
            look = self._looks[grad, dtype] = Look()
            for draw in range(limits.SECOND_LOOKS):
                self._look(grad, dtype, draw, look)
        return self._looks[grad, dtype]

    def _look(self, grad: bool, dtype: torch.dtype | None, draw: int, look: Look) -> None:
        nudged, given = self._nudged(draw, dtype), self.oracle(grad)
        try:
            truth = own = self.run(self.side.instance(dtype, nudged.weights), nudged, grad)
            if self.oracle_dtype not in (None, dtype or self.side.dtype):
                oracle = self.side.instance(self.oracle_dtype, nudged.weights)
                truth = self.run(oracle, nudged, grad)
        except SideError:
            return
        for key, values in own.tensors.items():
            exact, first = truth.tensors.get(key), given.tensors.get(key)
            if values is None or exact is None or first is None or values.shape != first.shape:
                continue
            if values.is_floating_point():
                # A reference that rounds only its result hides how much rounding an input or an
                # intermediate matters, which a sound candidate may do. The nudge shows that.
                moved = self._error(key, exact, first) * limits.ROUNDING_PER_NUDGE
                error = self._error(key, values, exact) | moved
                look.errors[key] = look.errors.get(key, Gap()) | error
            else:
                changed = values != first.to(values.device)
                look.unstable[key] = changed | look.unstable.get(key, changed)

    def _nudged(self, draw: int, dtype: torch.dtype | None) -> Trial:
        def nudge(name: str, tensor: Tensor) -> Tensor:
            tensor = tensor.detach().to(dtype)
            step = tensor + tensor * self._signs(tensor, draw, name) * torch.finfo(tensor.dtype).eps
            return step.where(step.isfinite(), tensor)

        example = self.trial.example
        weights = {
            name: nudge(name, self.trial.weights.get(name, tensor))
            for name, tensor in self.side.weights.items()
            if isinstance(tensor, nn.Parameter)
        }
        return Trial(
            example=example.map(
                lambda name, t: (
                    nudge(name, t).requires_grad_(t.requires_grad)
                    if name in example.data and t.is_floating_point()
                    else t
                )
            ),
            weights={**self.trial.weights, **weights},
            calls=self.trial.calls,
        )
