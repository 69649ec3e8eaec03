"""The probe of exp's range outside attention: in a loss, a router, a softplus or a tanh.

Written without the usual shift, each is exact until its argument passes 88, and then NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.probes.attention import is_projection
from parity.probes.ranges import SQUARE_FITS, Reach, reach_on
from parity.probes.values import activation_inputs, scaled, with_scaled

# exp overflows at 88.7 in float32, and in bfloat16.
_LEAST, _AIM, _MOST = 100.0, 160.0, 400.0
# Arguments grow with the first or the second power of a factor, so three corrections do.
_TRIES = 3


def _levers(pair: Pair) -> Iterator[Callable[[float], Trial]]:
    """The inputs; then, since a norm undoes their size, the matrices that may be a head."""
    example, weights = pair.example, pair.reference.weights
    if inputs := activation_inputs(pair):
        yield lambda factor: Trial(example=with_scaled(example, inputs, factor))
    matrices = [name for name, t in weights.items() if name in pair.movable and t.ndim == 2]
    for name in dict.fromkeys([*matrices[-1:], *matrices[:1]]):

        def enlarged(factor: float, name: str = name) -> Trial:
            return Trial(example=example, weights={name: scaled(weights[name], factor)})

        yield enlarged


def exp_range(pair: Pair) -> Iterator[Trial]:
    attends = pair.example.queries_and_keys or any(map(is_projection, pair.movable))

    def peak(reach: Reach) -> float:
        return max(reach.exponential, 0.0 if attends else reach.softmax)

    given = reach_on(pair, Trial(example=pair.example))
    if not peak(given):
        raise NotApplicable("no softmax or its like was seen, other than in attention")
    if peak(given) >= _LEAST:
        raise NotApplicable("its arguments are that large already")
    for lever in _levers(pair):
        factor, step = 1.0, _AIM / peak(given)
        for _ in range(_TRIES):
            reach = reach_on(pair, trial := lever(factor := factor * step))
            if _LEAST <= peak(reach) <= _MOST and _is_fair(pair, reach, given):
                label = f"arguments of up to {peak(reach):.0f} under exp"
                yield replace(trial, label=label, gradients=False, precision=False, enlarged=True)
                return
            if not _MOST < peak(reach) < torch.inf:
                break
            step = (_AIM / peak(reach)) ** 0.5
    raise NotApplicable("no input or matrix is known to make its arguments that large")


def _is_fair(pair: Pair, reach: Reach, given: Reach) -> bool:
    """In float16, sound code must not overflow on the way."""
    fits = reach.fits_float16 and reach.norm <= max(SQUARE_FITS, given.norm)
    return fits or pair.dtype != torch.float16
