"""Keeps a probe's trial within the range of its dtype. Which side overflows first is chance."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import NotApplicable, Trial
from parity.judge.thresholds import EXPLODED, HEADROOM, LOSS_SCALES
from parity.report.base import Verdict
from parity.sides.inputs import upstream_gradient
from parity.sides.result import Key

_NEAR_THE_END = "the reference's own gradient is near the end of the dtype's range"


def overflowing(comparison: Comparison, *, gradients: bool) -> list[Key]:
    """The reference's own outputs, or gradients, that are near the end of its dtype's range."""
    runs = comparison.reference
    most = min(torch.finfo(runs.runner.dtype).max / HEADROOM[gradients], EXPLODED)

    def is_too_large(tensor: Tensor) -> bool:
        # In an output, a large negative number is a mask.
        return not float((tensor.abs() if gradients else tensor).max()) < most

    return [
        key
        for key, tensor in runs.result(comparison.candidate.grad).tensors.items()
        if tensor is not None and key.is_gradient == gradients
        if tensor.is_floating_point() and tensor.numel() and is_too_large(tensor)
    ]


def compare_in_range(pair: Pair, trial: Trial) -> Comparison:
    """Raises `NotApplicable` if the reference overflows, and there is no milder trial."""
    comparison = pair.compare(trial)
    open_rows = [row for row in comparison.rows if row.verdict != Verdict.PASS]
    if not (open_rows and trial.finite) or any(
        row.question in ("logic", "structure") for row in open_rows
    ):
        return comparison
    if overflowing(comparison, gradients=False):
        if trial.milder is None:
            raise NotApplicable("the reference is not finite")
        milder = trial.milder()
        label = milder.label or f"{trial.label}, made milder"
        trigger = milder.trigger or trial.trigger
        return compare_in_range(
            pair, replace(milder, probe=trial.probe, label=label, trigger=trigger)
        )
    wrong_output = any(r.kind == "output" and r.verdict == Verdict.FAIL for r in open_rows)
    if wrong_output or not overflowing(comparison, gradients=True):
        return comparison
    return _with_gradients_in_range(pair, comparison, {Key(r.kind, r.name) for r in open_rows})


def _with_gradients_in_range(pair: Pair, first: Comparison, doubted: Collection[Key]) -> Comparison:
    """The `doubted` gradients are asked again under a smaller upstream gradient."""
    trial, example = first.trial, first.trial.example
    scalable = pair.dtype == torch.float16 and pair.reference.abilities.new_inputs
    outputs, large = first.reference.result(True).outputs, overflowing(first, gradients=True)
    for scale in LOSS_SCALES if scalable else ():
        upstream = {
            name: scale * upstream_gradient(name, output, example, pair.seed, pair.dtype)
            for name, output in outputs.items()
            if output.is_floating_point()
        }
        scaled = pair.compare(replace(trial, example=replace(example, upstream=upstream)))
        if not overflowing(scaled, gradients=True):
            failing = (Key(row.kind, row.name) for row in scaled.rows if row.ratio > 1)
            scaled.excuse(
                [key for key in failing if key not in doubted],
                "the upstream gradient was scaled down, and this may have underflowed",
                cleared_by="it passes under the whole upstream gradient",
            )
            # Whatever made it large, such as the cube of 1 / size in a norm, may not be scaled.
            not_finite = (
                Key(row.kind, row.name) for row in scaled.rows if row.question == "finite"
            )
            scaled.excuse({*not_finite} & {*large}, "it overflows", cleared_by=_NEAR_THE_END)
            return scaled
    not_finite = (Key(row.kind, row.name) for row in first.rows if row.question == "finite")
    first.excuse(
        {*large, *(key for key in not_finite if key.is_gradient)},
        "it overflows, or may",
        cleared_by=_NEAR_THE_END,
    )
    return first
