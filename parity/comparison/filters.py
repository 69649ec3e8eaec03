"""Outputs of a filter, such as top-k or top-p, in which the reference's choice was open.

Of tied scores at the edge, any may be kept, so long as as many are. And where a running sum is
within float32's rounding of its bound, one more or one fewer may be.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.runs import ReferenceRuns
from parity.core.errors import SideError
from parity.judge.sample import Sample
from parity.judge.thresholds import MASKED, NOISE_RERUNS
from parity.sides.request import Perturbation
from parity.sides.torch.observers.rankings import rankings

# Four roundings to bfloat16. The other elements of the row are judged finely.
_SAME_VALUES = 2.0**-6


def _dropped(tensor: Tensor) -> Tensor:
    """Logits are masked, and probabilities set to 0."""
    return masked if (masked := tensor <= MASKED).any() else tensor == 0


def _scores(runs: ReferenceRuns, shape: torch.Size) -> Tensor | None:
    found, last = rankings(runs.runner, runs.request(False)), (-1, len(shape) - 1)
    return next((r.scores for r in found if r.scores.shape == shape and r.axis in last), None)


def _counts(runs: ReferenceRuns, sample: Sample) -> Tensor:
    """How many are dropped in each row, in runs that differ only by rounding."""
    results = [runs.result(False), runs.oracle(False)]
    for draw in range(NOISE_RERUNS):
        flipping = Perturbation("choices", draw, torch.float32)
        results.append(runs.runner.run(replace(runs.request(False), perturbation=flipping)))
    device = sample.reference.device
    return torch.stack(
        [_dropped(each.outputs[sample.name].to(device)).sum(-1, keepdim=True) for each in results]
    )


def without_open_choices(runs: ReferenceRuns, sample: Sample) -> Sample | None:
    """`sample` with those elements left out; None if there are none."""
    reference, candidate = sample.reference, sample.candidate
    if sample.kind != "output" or not reference.is_floating_point() or not reference.ndim:
        return None
    if not (runs.runner.abilities.modules and (expected := _dropped(reference)).any()):
        return None
    with suppress(SideError):
        if (scores := _scores(runs, reference.shape)) is None:
            return None
        scores, found = scores.to(reference.device), _dropped(candidate)
        counts, own = _counts(runs, sample), found.sum(-1, keepdim=True)
        edge = scores.masked_fill(expected, torch.inf).amin(-1, keepdim=True)
        tied = (scores == edge) & ((scores == edge) & expected).any(-1, keepdim=True)
        near = (counts.amin(0) < counts.amax(0)) & (counts.amin(0) <= own) & (own <= counts.amax(0))
        # What it keeps there must be what the reference keeps.
        kept = [
            t.double().masked_fill(~tied | _dropped(t), 0).sum(-1, keepdim=True)
            for t in (reference, candidate)
        ]
        alike = (own == counts[0]) & torch.isclose(kept[0], kept[1], rtol=_SAME_VALUES)
        is_open = (near | (tied & alike)) & ~candidate.isnan()
        if is_open.any():
            real = ~is_open if sample.real is None else sample.real & ~is_open
            return replace(
                sample, candidate=candidate.where(~is_open, reference.to(candidate)), real=real
            )
    return None
