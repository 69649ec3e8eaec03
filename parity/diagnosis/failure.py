"""The failure under study: on which trial, in which pass, and in what arithmetic it shows best."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import Trial
from parity.diagnosis.clock import Clock
from parity.diagnosis.sketch import Layout, Sketch, sketch
from parity.judge.rule import LOGIC_LIMIT, Rule
from parity.judge.statistics import Distance, Limit, ratio
from parity.judge.thresholds import FLOAT64_NOISE, ORDER_OF_SUMS
from parity.probes.defaults import moved
from parity.report.base import Verdict
from parity.report.tensors import TensorRow, is_gradient
from parity.sides.example import real_part
from parity.sides.request import Request, call_once
from parity.sides.result import Key, Result
from parity.sides.torch.instance import Instance

Pass = Literal["forward", "backward", "no_grad"]
#: logic: the sides differ in float64, where they are then studied. precision: they agree there.
#: opaque: one of them cannot run there, so a fault of either kind has to be read through rounding.
#: budget: the candidate is inexact on purpose, and is measured against the reference as it is.
FailureKind = Literal["logic", "precision", "opaque", "budget"]

#: Share of the largest gradient that is added to each one's size, so that the float64 noise in a
#: gradient that is exactly zero stays under the limit.
GRADIENT_FLOOR = FLOAT64_NOISE / LOGIC_LIMIT
# A gap in float64 explains a failure in the job's dtype if it is at least this share of it.
_EXPLAINS = 0.05
# Gradients amplify a fault in forward, so a gap in outputs this much smaller is still their source.
_AMPLIFIED = 100.0


def sketches(results: Result, trial: Trial, *, gradients: bool) -> dict[Key, Sketch]:
    """Either the outputs or the gradients."""
    return {
        key: sketch(t, real_part(trial.example, key.name, t) if key.kind == "output" else None)
        for key, t in results.tensors.items()
        if t is not None and key.is_gradient == gradients
    }


def scales(oracle: Mapping[Key, Sketch]) -> dict[Key, float]:
    """What each tensor's error is relative to."""
    greatest = max((s.size.rms for k, s in oracle.items() if k.is_gradient), default=0.0)
    return {key: each.size.rms + GRADIENT_FLOOR * greatest for key, each in oracle.items()}


def comparable(key: Key, results: Result) -> bool:
    """False for a gradient that may have gone to a tensor with no counterpart."""
    if key.kind == "output" or results.tensors.get(key) is not None:
        return True
    return key in results.tensors and not (
        key.kind == "param_grad" and results.has_unmapped_gradients
    )


def relative_gap(oracle: Result, results: Result, trial: Trial, *, gradients: bool) -> float:
    """The largest relative error among the outputs, or among the gradients."""
    reference, candidate = (
        sketches(each, trial, gradients=gradients) for each in (oracle, results)
    )
    errors = (
        ratio(reference[key].distance(candidate.get(key)).rms, scale)
        for key, scale in scales(reference).items()
        if comparable(key, results)
    )
    return max(errors, default=0.0)


@dataclass(frozen=True, kw_only=True)
class Failure:
    pair: Pair
    comparison: Comparison
    kind: FailureKind
    stage: Pass
    clock: Clock
    #: An opaque 16-bit candidate can run in float32, and differs there too.
    in_float32: bool = False
    #: The outputs differ, but are so few numbers that the gradients are studied with them.
    whole_pass: bool = False
    #: The search found it at other sizes than the user's.
    resized: bool = False

    @property
    def trial(self) -> Trial:
        return self.comparison.trial

    @property
    def dtype(self) -> torch.dtype | None:
        """What the sides are run in; None for the job's dtype."""
        if self.kind == "logic":
            return torch.float64
        return torch.float32 if self.in_float32 else None

    @property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding is in what the sides give."""
        return self.dtype or self.pair.dtype

    @property
    def grad(self) -> bool:
        return self.stage != "no_grad" and self.comparison.candidate.grad

    @property
    def backward(self) -> bool:
        return self.stage == "backward"

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.trial.example)

    @cached_property
    def reference(self) -> Instance:
        return self.pair.reference.instance(self.dtype, self.trial.weights)

    @cached_property
    def candidate(self) -> Instance:
        return self.pair.candidate.instance(self.dtype, self.trial.weights)

    @cached_property
    def oracle(self) -> Instance:
        runs = self.comparison.reference
        exact = self.kind in ("logic", "budget")
        return (
            self.reference if exact else runs.runner.instance(runs.oracle_dtype, self.trial.weights)
        )

    @cached_property
    def budget(self) -> float:
        """The relative error that a budget allows. For one on predictions, that at which the
        outputs would meet it if it went with the square root of what it measures."""
        rows = [row for row in self.comparison.rows if row.kind == "output" and row.ratio]
        if (budget := self.pair.rule.budget) and budget.min_snr_db is not None:
            return Rule.snr_limit(budget.min_snr_db)
        return min((row.relative / math.sqrt(row.ratio) for row in rows), default=1.0)

    def precision_limit(self, size: Distance, reference_error: Distance) -> Limit:
        """The verdict's limit, for any tensor of this run."""
        limit = Rule.precision_limit(size, reference_error, self.rounding)
        wide = self.rounding.itemsize > 2
        return replace(limit, baseline=limit.baseline * ORDER_OF_SUMS) if wide else limit

    def request(self, instance: Instance) -> Request:
        """A cached decode is made on both sides, so that their calls line up."""
        calls = self.trial.calls
        call = calls.get(instance.role, calls.get("candidate", call_once))
        return Request(
            example=self.trial.example,
            grad=self.grad,
            backward=self.backward,
            call=call,
            guarded=self.trial.guarded and instance.role == "candidate",
        )

    def run(self, instance: Instance) -> Result:
        self.clock.check()
        return instance.run(self.request(instance))

    def gap(self, oracle: Result, results: Result) -> float:
        return relative_gap(oracle, results, self.trial, gradients=self.backward)

    @cached_property
    def observed_gap(self) -> float:
        """The gap as the check saw it, with no instrumentation."""
        sides = (self.comparison.reference, self.comparison.candidate)
        return self.gap(*(runs.result(self.grad, self.dtype) for runs in sides))

    @property
    def failed_rows(self) -> list[TensorRow]:
        return _failed_rows(self.comparison)

    def changed(self, **fields: Any) -> "Failure":
        """With other fields that leave the trial and the dtype, so the instances are kept."""
        other = replace(self, **fields)
        built = ("reference", "candidate", "oracle")
        vars(other).update({name: vars(self)[name] for name in built if name in vars(self)})
        return other

    def timed(self, clock: Clock) -> "Failure":
        other = replace(self, clock=clock)
        vars(other).update({**vars(self), "clock": clock})
        return other


def _failed_rows(comparison: Comparison) -> list[TensorRow]:
    failed = (row for row in comparison.rows if row.verdict == Verdict.FAIL)
    return sorted(failed, key=lambda row: (row.kind != "output", -row.ratio))


def choose_failure(pair: Pair, comparison: Comparison, clock: Clock) -> Failure | None:
    """None if the two sides' tensors do not differ, as when a budget of memory was missed."""
    failure = _failure_in(pair, comparison, clock)
    if failure and failure.backward and failure.kind in ("logic", "opaque"):
        # A bias of zeros that is dropped shows only in its gradient, yet the fault is in forward.
        for weights in _moved_weights(failure):
            trial = replace(failure.trial, weights=weights, probe="diagnosis", label="")
            if failure.kind == "opaque":
                other = pair.compare(replace(trial, gradients=False))
                return _failure_in(pair, other, clock) or failure
            other = pair.compare(trial)
            if _float64_gap(other, True, gradients=False) > LOGIC_LIMIT * _AMPLIFIED:
                return replace(failure, comparison=other, stage="forward")
    return failure


def _moved_weights(failure: Failure) -> Iterator[dict[str, torch.Tensor]]:
    rows = failure.failed_rows
    if any(row.kind == "param_grad" and len(row.shape) == 1 for row in rows):
        weights = {n: t for n, t in moved(failure.pair).items() if n not in failure.trial.weights}
        if any(row.name in weights for row in rows):
            yield {**failure.trial.weights, **weights}


def _float64_gap(comparison: Comparison, grad: bool, *, gradients: bool) -> float:
    sides = (comparison.reference, comparison.candidate)
    oracle, results = (runs.result(grad, torch.float64) for runs in sides)
    return relative_gap(oracle, results, comparison.trial, gradients=gradients)


def _failure_in(pair: Pair, comparison: Comparison, clock: Clock) -> Failure | None:
    rows = _failed_rows(comparison)
    stage: Pass = "forward"
    if rows and is_gradient(rows[0].kind):
        stage = "backward"
    elif rows and all(row.no_grad for row in rows):
        stage = "no_grad"
    failure = Failure(pair=pair, comparison=comparison, kind="opaque", stage=stage, clock=clock)
    if pair.rule.budget:
        return replace(failure, kind="budget") if rows else None
    if comparison.evidence.logic_refusal:
        if comparison.evidence.logic_dtype == torch.float32 and rows:
            wider = replace(failure, in_float32=True)
            if (
                any(r.question == "logic" for r in rows)
                or wider.observed_gap >= _EXPLAINS * failure.observed_gap
            ):
                return wider
        return failure if rows else None
    gap = _float64_gap(comparison, failure.grad, gradients=failure.backward)
    judged = not rows or any(row.question == "logic" for row in rows)
    if gap <= LOGIC_LIMIT or not (
        judged or gap == math.inf or gap >= _EXPLAINS * failure.observed_gap
    ):
        return replace(failure, kind="precision") if rows else None
    if failure.backward:
        ahead = _float64_gap(comparison, True, gradients=False)
        if ahead > LOGIC_LIMIT or ahead * _AMPLIFIED > gap:
            stage = "forward"
    return replace(failure, kind="logic", stage=stage)
