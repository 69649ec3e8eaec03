"""The failure under study: on which trial, in which pass, and in what arithmetic it shows best."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import Trial
from parity.diagnosis.clock import Clock
from parity.diagnosis.sketch import Layout, Sketch, sketch
from parity.judge import limits
from parity.judge.statistics import ratio
from parity.probes.values import moved
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.runners.torch.instance import Instance, Key, Results, real_part
from parity.spec.tolerance import Budget

Stage = Literal["forward", "backward", "no_grad"]
#: logic: the sides differ in float64, where they are then studied. precision: they agree there.
#: opaque: one of them cannot run there, so a fault of either kind has to be read through rounding.
#: budget: the candidate is inexact on purpose, and is measured against the reference as it is.
Regime = Literal["logic", "precision", "opaque", "budget"]

#: The judge's own least limit on a relative error in float64.
LOGIC_LIMIT = limits.LOGIC.rms * limits.rounding_unit(torch.float32)
#: Share of the largest gradient that is added to each one's size, so that the float64 noise in a
#: gradient that is exactly zero stays under the limit.
GRADIENT_FLOOR = limits.FLOAT64_NOISE / LOGIC_LIMIT
# A gap in float64 explains a failure in the job's dtype if it is at least this share of it.
_EXPLAINS = 0.05
# Gradients amplify a fault in forward, so a gap in outputs this much smaller is still their source.
_AMPLIFIED = 100.0


def sketches(results: Results, trial: Trial, *, gradients: bool) -> dict[Key, Sketch]:
    """Either the outputs or the gradients."""
    return {
        key: sketch(t, real_part(trial.example, key.name, t) if key.kind == "output" else None)
        for key, t in results.tensors.items()
        if t is not None and key.kind.endswith("_grad") == gradients
    }


def scales(truth: Mapping[Key, Sketch]) -> dict[Key, float]:
    """What each tensor's error is relative to."""
    greatest = max((s.size.rms for k, s in truth.items() if k.kind.endswith("_grad")), default=0.0)
    return {key: each.size.rms + GRADIENT_FLOOR * greatest for key, each in truth.items()}


def comparable(key: Key, results: Results) -> bool:
    """False for a gradient that may have gone to a tensor that stands for none of ours."""
    if key.kind == "output" or results.tensors.get(key) is not None:
        return True
    return key in results.tensors and not (key.kind == "param_grad" and results.unlinked_gradients)


def relative_gap(truth: Results, results: Results, trial: Trial, *, gradients: bool) -> float:
    """The largest relative error among the outputs, or among the gradients."""
    ours, theirs = (sketches(each, trial, gradients=gradients) for each in (truth, results))
    errors = (
        ratio(ours[key].distance(theirs.get(key)).rms, scale)
        for key, scale in scales(ours).items()
        if comparable(key, results)
    )
    return max(errors, default=0.0)


@dataclass(frozen=True, kw_only=True)
class Scene:
    pair: Pair
    comparison: Comparison
    regime: Regime
    stage: Stage
    clock: Clock
    #: An opaque 16-bit candidate can run in float32, and differs there too.
    in_float32: bool = False

    @property
    def trial(self) -> Trial:
        return self.comparison.trial

    @property
    def dtype(self) -> torch.dtype | None:
        """What the sides are run in; None for the job's dtype."""
        if self.regime == "logic":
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
        return self.comparison.reference.instance(self.dtype)

    @cached_property
    def candidate(self) -> Instance:
        return self.comparison.candidate.instance(self.dtype)

    @cached_property
    def oracle(self) -> Instance:
        runs = self.comparison.reference
        exact = self.regime in ("logic", "budget")
        return self.reference if exact else runs.instance(runs.oracle_dtype)

    @cached_property
    def budget(self) -> float:
        """The relative error that a budget allows. For one on predictions, that at which the
        outputs would meet it if it went with the square root of what it measures."""
        rows = [row for row in self.comparison.rows if row.kind == "output" and row.ratio]
        if (decibels := getattr(self.pair.tolerance, "min_snr_db", None)) is not None:
            return float(10 ** (-decibels / 20))
        return min((row.relative / math.sqrt(row.ratio) for row in rows), default=1.0)

    def run(self, instance: Instance, *, grad: bool | None = None) -> Results:
        """A cached decode is made on both sides, so that their calls line up."""
        self.clock.check()
        return instance.run(
            self.trial.example,
            grad=self.grad if grad is None else grad,
            backward=self.backward,
            call=self.trial.calls.get("candidate"),
        )

    def gap(self, truth: Results, results: Results) -> float:
        return relative_gap(truth, results, self.trial, gradients=self.backward)

    @cached_property
    def failure(self) -> float:
        """The gap as the check saw it, with no instrumentation."""
        sides = (self.comparison.reference, self.comparison.candidate)
        return self.gap(*(runs.results(self.grad, self.dtype) for runs in sides))

    @property
    def failed_rows(self) -> list[TensorRow]:
        return _failed_rows(self.comparison)

    def at(self, stage: Stage) -> "Scene":
        """The same in another pass, keeping the instances that were built."""
        other = replace(self, stage=stage)
        built = ("reference", "candidate", "oracle")
        vars(other).update({name: vars(self)[name] for name in built if name in vars(self)})
        return other

    def timed(self, clock: Clock) -> "Scene":
        other = replace(self, clock=clock)
        vars(other).update({**vars(self), "clock": clock})
        return other


def _failed_rows(comparison: Comparison) -> list[TensorRow]:
    failed = (row for row in comparison.rows if row.verdict == Verdict.FAIL)
    return sorted(failed, key=lambda row: (row.kind != "output", -row.ratio))


def set_scene(pair: Pair, comparison: Comparison, clock: Clock) -> Scene | None:
    """None if the two sides' tensors do not differ, as when a budget of memory was missed."""
    scene = _scene(pair, comparison, clock)
    if scene and scene.backward and scene.regime in ("logic", "opaque"):
        # A bias of zeros that is dropped shows only in its gradient, yet the fault is in forward.
        for weights in _moved_weights(scene):
            trial = replace(scene.trial, weights=weights, probe="diagnosis", label="")
            if scene.regime == "opaque":
                other = pair.compare(replace(trial, gradients=False))
                return _scene(pair, other, clock) or scene
            other = pair.compare(trial)
            if _float64_gap(other, True, gradients=False) > LOGIC_LIMIT * _AMPLIFIED:
                return replace(scene, comparison=other, stage="forward")
    return scene


def _moved_weights(scene: Scene) -> Iterator[dict[str, torch.Tensor]]:
    rows = scene.failed_rows
    if any(row.kind == "param_grad" and len(row.shape) == 1 for row in rows):
        weights = {n: t for n, t in moved(scene.pair).items() if n not in scene.trial.weights}
        if any(row.name in weights for row in rows):
            yield {**scene.trial.weights, **weights}


def _float64_gap(comparison: Comparison, grad: bool, *, gradients: bool) -> float:
    sides = (comparison.reference, comparison.candidate)
    truth, results = (runs.results(grad, torch.float64) for runs in sides)
    return relative_gap(truth, results, comparison.trial, gradients=gradients)


def _scene(pair: Pair, comparison: Comparison, clock: Clock) -> Scene | None:
    rows = _failed_rows(comparison)
    stage: Stage = "forward"
    if rows and rows[0].kind.endswith("_grad"):
        stage = "backward"
    elif rows and all(row.no_grad for row in rows):
        stage = "no_grad"
    scene = Scene(pair=pair, comparison=comparison, regime="opaque", stage=stage, clock=clock)
    if isinstance(pair.tolerance, Budget) and (
        pair.candidate.implementation.lossy or comparison.inquiry.logic_refusal
    ):
        return replace(scene, regime="budget") if rows else None
    if comparison.inquiry.logic_refusal:
        if comparison.inquiry.logic_dtype == torch.float32 and rows:
            wider = replace(scene, in_float32=True)
            if (
                any(r.question == "logic" for r in rows)
                or wider.failure >= _EXPLAINS * scene.failure
            ):
                return wider
        return scene if rows else None
    gap = _float64_gap(comparison, scene.grad, gradients=scene.backward)
    judged = not rows or any(row.question == "logic" for row in rows)
    if gap <= LOGIC_LIMIT or not (judged or gap == math.inf or gap >= _EXPLAINS * scene.failure):
        return replace(scene, regime="precision") if rows else None
    if scene.backward:
        ahead = _float64_gap(comparison, True, gradients=False)
        if ahead > LOGIC_LIMIT or ahead * _AMPLIFIED > gap:
            stage = "forward"
    return replace(scene, regime="logic", stage=stage)
