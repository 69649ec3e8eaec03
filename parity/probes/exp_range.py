"""The probe of exp's range outside attention: in a loss, a router, a softplus or a tanh.

Written without the usual shift, each is exact until its argument passes 88, and then NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.probes.attention import is_projection
from parity.probes.values import activation_inputs, ranges_on, scaled, with_scaled
from parity.sides.torch.observers.ranges import SQUARE_FITS, ValueRanges

# exp overflows at 88.7 in float32, and in bfloat16.
_LEAST, _AIM, _MOST = 100.0, 160.0, 400.0
# Arguments grow with the first or the second power of a factor, so three corrections do.
_TRIES = 3


def _ways_to_enlarge(pair: Pair) -> Iterator[Callable[[float], Trial]]:
    """The inputs; then, since a norm undoes their size, the matrices that may be a head."""
    example, weights = pair.example, pair.reference.weights
    lone = [name for name in example.data if example.tensors()[name].is_floating_point()]
    # A function of one input has no other that says how large this one may be.
    if inputs := activation_inputs(pair) or (lone if len(lone) == 1 and not weights else []):
        yield lambda factor: Trial(example=with_scaled(example, inputs, factor))
    matrices = [name for name, t in weights.items() if name in pair.changeable and t.ndim == 2]
    for name in dict.fromkeys([*matrices[-1:], *matrices[:1]]):

        def enlarged(factor: float, name: str = name) -> Trial:
            return Trial(example=example, weights={name: scaled(weights[name], factor)})

        yield enlarged


def exp_range(pair: Pair) -> Iterator[Trial]:
    attends = pair.example.queries_and_keys or any(map(is_projection, pair.changeable))

    def peak(ranges: ValueRanges) -> float:
        return max(ranges.exponential, 0.0 if attends else ranges.softmax)

    original = ranges_on(pair, Trial(example=pair.example))
    if not peak(original):
        raise NotApplicable("no softmax or its like was seen, other than in attention")
    if peak(original) >= _LEAST:
        raise NotApplicable("its arguments are that large already")
    for enlarge in _ways_to_enlarge(pair):
        factor, step = 1.0, _AIM / peak(original)
        for _ in range(_TRIES):
            ranges = ranges_on(pair, trial := enlarge(factor := factor * step))
            if _LEAST <= peak(ranges) <= _MOST and _is_fair(pair, ranges, original):
                label = f"arguments of up to {peak(ranges):.0f} under exp"
                trial = replace(trial, label=label, trigger=f"with {label}")
                yield replace(trial, gradients=False, precision=False)
                return
            if not _MOST < peak(ranges) < torch.inf:
                break
            step = (_AIM / peak(ranges)) ** 0.5
    raise NotApplicable("no input or matrix is known to make its arguments that large")


def _is_fair(pair: Pair, ranges: ValueRanges, original: ValueRanges) -> bool:
    """In float16, sound code must not overflow on the way."""
    fits = ranges.fits_float16 and ranges.norm <= max(SQUARE_FITS, original.norm)
    return fits or pair.dtype != torch.float16
