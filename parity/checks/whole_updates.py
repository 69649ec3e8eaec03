"""Compares optimisers that are not torch's own, or that run on several ranks.

Such an optimiser may couple its tensors, as clipping by the global norm does, and its state cannot
be set from outside. So both step all the weights from their initial values, on the reference's
gradients. The gradients never depend on the stepped weights, so rounding errors do not grow.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.checks.optimizers import master_dtype
from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.rows import with_ranks
from parity.core.errors import SideError
from parity.judge.auto import judge
from parity.judge.evidence import Evidence
from parity.judge.rule import Rule
from parity.judge.sample import Sample
from parity.judge.statistics import distance
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.sides.request import Weights
from parity.sides.result import Key, Result
from parity.sides.runner import Runner
from parity.sides.torch.optimizer import PlainSteps, Steps
from parity.spec.optimizer import OptimizerSettings


class _Updates:
    """One optimiser in one dtype."""

    def __init__(self, side: Runner, settings: OptimizerSettings, dtype: torch.dtype) -> None:
        self._step: Steps = side.optimizer_steps(settings, dtype)
        self._before = {name: weight.detach() for name, weight in side.weights.items()}

    def __call__(self, gradients: Weights, expected: Result | None = None) -> Result:
        """What the step gave, with an `update` beside each weight."""
        result = self._step(gradients)
        if expected:
            result.show_worst_copies(expected)
        for name, weight in result.of_kind("weight").items():
            result.tensors[Key("update", name)] = weight - self._before[name].to(weight)
            self._before[name] = weight
        return result


def _rounds_inside(wide: Result) -> bool:
    """A kernel may take float64 and store a float32 result, whose rounding swamps an update."""
    return all(torch.equal(t, t.float().double()) for t in wide.of_kind("weight").values())


class WholeUpdates:
    def __init__(self, pair: Pair, settings: Sequence[OptimizerSettings], outcome: Outcome) -> None:
        self._pair, self._outcome, self._dtype = pair, outcome, master_dtype(pair.dtype)
        sides = list(zip((pair.reference, pair.candidate), settings, strict=True))
        self._real = [_Updates(side, own, self._dtype) for side, own in sides]
        self._wide: list[_Updates] = []
        with suppress(SideError):
            for side, own in sides if pair.rule.is_automatic else ():
                self._wide.append(_Updates(side, own, torch.float64))
        self._decay = _slowest_decay(settings[0], pair.reference)
        #: Whether the reference's has changed any weight.
        self.moved = False

    def rows(
        self, gradients: Weights, stated: Callable[[Sample], TensorRow | None]
    ) -> Iterator[TensorRow]:
        """Of one more step. `stated` judges by the user's own tolerance, if there is one."""
        expected = self._real[0](gradients)
        found = self._real[1](gradients, expected)
        oracle, wide = self._widened(gradients)
        self.moved |= any(update.any() for update in expected.of_kind("update").values())

        def row(key: Key, own: Key) -> TensorRow:
            reference = expected[key]
            candidate = found[own].to(reference.device, reference.dtype)
            sample = Sample(name=key.name, kind=key.kind, reference=reference, candidate=candidate)
            exact = oracle.tensors.get(key) if oracle else None
            widened = wide.tensors.get(own) if wide and exact is not None else None
            judged = stated(sample) or self._judge(sample, exact, widened)
            # Shards are kept for weights only, so blame the ranks that hold the wrong weight.
            kind = "weight" if key.kind == "update" else key.kind
            blamed = with_ranks(judged.model_copy(update={"kind": kind}), found)
            return judged.model_copy(update={"ranks": blamed.ranks})

        for key in (key for key in expected.tensors if key.kind != "weight"):
            options = [
                own for own in _options(key, expected, found) if _fits(expected[key], found[own])
            ]
            best = min((row(key, own) for own in options), key=lambda r: r.ratio, default=None)
            # State under another name may mean something else, so only a match says anything.
            if best and (key in found.tensors or best.verdict == Verdict.PASS):
                yield best
            elif key.kind == "update":
                self._outcome.leave_out(
                    f"the update of {key.name}", "it has no known counterpart", tensor=True
                )
            else:
                what = f"`{key.name.partition(' of ')[0]}` in the optimiser's state"
                self._outcome.leave_out(what, "the candidate's keeps nothing like it")

    def _widened(self, gradients: Weights) -> tuple[Result | None, Result | None]:
        """The oracle's step and the candidate's in float64, as far as each runs there."""
        results: list[Result] = []
        with suppress(SideError):
            for updates in self._wide:
                results.append(updates(gradients, results[0] if results else None))
        del self._wide[len(results) :]
        oracle, wide = [*results, None, None][:2]
        return oracle, None if wide is None or _rounds_inside(wide) else wide

    def _judge(self, sample: Sample, oracle: Tensor | None, wide: Tensor | None) -> TensorRow:
        oracle = sample.reference if oracle is None else oracle.to(sample.reference.device)
        evidence = Evidence(oracle=oracle, dtype=self._dtype)
        if oracle.is_floating_point():
            noise = Rule.optimizer_noise(distance(oracle, torch.zeros_like(oracle)), self._decay)
            if oracle is sample.reference and sample.kind == "update":
                # With no oracle, the reference's own rounding is not measured.
                weight = self._pair.reference.weights[sample.name].detach()
                noise += Rule.optimizer_noise(distance(weight, torch.zeros_like(weight)), 0)
            wide = None if wide is None else wide.to(oracle)
            evidence = replace(evidence, wide=wide, noise=noise, stored_rounding=noise)
        return judge(sample, evidence)


def _options(key: Key, expected: Result, found: Result) -> list[Key]:
    """The candidate's tensor of that name, or else its unpaired state of the same weight."""
    if key in found.tensors or key.kind != "state":
        return [key] if key in found.tensors else []
    weight = key.name.partition(" of ")[2]
    return [
        own
        for own in found.tensors
        if own.kind == "state"
        and own.name.endswith(f" of {weight}")
        and own not in expected.tensors
    ]


def _fits(reference: Tensor, candidate: Tensor) -> bool:
    """A count may be kept as an integer; quantised state cannot be read."""
    alike = reference.is_floating_point() == candidate.is_floating_point() or not reference.ndim
    return alike and reference.shape == candidate.shape


def _slowest_decay(settings: OptimizerSettings, side: Runner) -> float:
    """The largest setting below 1, such as beta2, whose rounding to float32 matters most."""
    with side.running("training"):
        optimizer = PlainSteps(settings, side.weights, side.device, torch.float32).optimizer
    values = [
        each
        for group in getattr(optimizer, "param_groups", ())
        for value in group.values()
        for each in (value if isinstance(value, tuple) else [value])
    ]
    return max((each for each in values if isinstance(each, float) and each < 1), default=0.0)
