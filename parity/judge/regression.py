"""How much of a predicted error is in an observed one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Fit:
    #: 1 if all of the prediction is there, and 0 if none is.
    slope: float
    standard_error: float


def fit(triples: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Fit:
    """Each triple is a tensor's observed error and two predictions of it. Noise that the two do not
    share leaves the slope unbiased; an exact prediction can be given twice."""
    scaled = []
    for observed, first, second in triples:
        # Each tensor counts by how far the prediction stands above its noise.
        if noise := float(observed.double().square().mean().sqrt()):
            scaled.append((observed / noise, first / noise, second / noise))
    predicted = sum(float((first * second).sum()) for _, first, second in scaled)
    if not predicted > 0:
        return Fit(0.0, math.inf)
    slope = sum(float((seen * (a + b)).sum()) for seen, a, b in scaled) / (2 * predicted)
    variance = sum(_variance((seen - slope * (a + b) / 2) * (a + b) / 2) for seen, a, b in scaled)
    return Fit(slope, math.sqrt(variance) / predicted)


def _variance(terms: Tensor) -> float:
    """Of their sum. Errors may go together within a position or within a channel, so the terms are
    grouped along each axis in turn, and the worst grouping counts."""
    groupings = [
        terms.movedim(axis, 0).flatten(1).sum(1) for axis in range(terms.ndim) if terms.ndim > 1
    ]
    return max(float(each.square().sum()) for each in (terms, *groupings))
