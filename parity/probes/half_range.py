"""The probe of float16's range: activations as large as a trained model's, on their way to a norm.

First they are made just so large that the square of each still fits in float16. A norm written by
hand then works, and one that adds the squares up in float16 does not. Where the reference spells
its norms out, they are also made larger than that: its cast to float32 is then there for a reason.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.probes.attention import is_projection
from parity.probes.values import activation_inputs, is_embedding, ranges_on, scaled, with_scaled
from parity.sides.torch.observers.ranges import SQUARE_FITS, ValueRanges

# Most rows then hold a value whose square overflows. Trained models reach thousands.
_SQUARE_OVERFLOWS = 4 * SQUARE_FITS
# Shares of the largest value wanted: the one aimed at, and the least that will do.
_AIM, _LEAST = 6 / 7, 5 / 7
# Activations grow about in proportion to the inputs, so two or three corrections reach the aim.
_TRIES = 5
# With scores of this standard deviation, the top one of 12 keys holds about half of the weight.
_SHARP_SPREAD = 2.0


def _enlarged(pair: Pair, factor: float, query_divisor: float) -> Trial:
    """Inputs or embeddings times `factor`, and query and key weights divided by `query_divisor`."""
    example, inputs = pair.example, activation_inputs(pair)
    weights: dict[str, Tensor] = {}
    for name, tensor in pair.reference.weights.items():
        if name in pair.changeable and not inputs and is_embedding(pair, name):
            weights[name] = scaled(tensor, factor)
        elif (
            name in pair.changeable
            and query_divisor > 1
            and is_projection(name)
            and tensor.ndim > 1
        ):
            weights[name] = scaled(tensor, 1 / query_divisor)
    if inputs:
        example = with_scaled(example, inputs, factor)
    elif not any(is_embedding(pair, name) for name in weights):
        raise NotApplicable("no input or embedding is known to take larger values")
    return Trial(example=example, weights=weights, gradients=False)


def _reaching(pair: Pair, original: ValueRanges, most: float) -> Trial | None:
    # One-hot attention would turn any rounding into a gross difference.
    widest, factor, query_divisor = 2 * max(original.spread, _SHARP_SPREAD), 1.0, 1.0
    ranges = original
    for _ in range(_TRIES):
        factor *= _AIM * most / ranges.norm
        ranges = ranges_on(pair, trial := _enlarged(pair, factor, query_divisor))
        if ranges.spread > widest:
            query_divisor *= 2.0 ** math.ceil(math.log2(2 * ranges.spread / widest) / 2)
        elif _LEAST * most <= ranges.norm <= most and ranges.fits_float16:
            label = f"activations of up to {ranges.norm:.0f} before a norm"
            return replace(trial, label=label, trigger=f"with {label}")
        if not 0 < ranges.norm < math.inf:
            break
    return None


def half_range(pair: Pair) -> Iterator[Trial]:
    if pair.dtype != torch.float16:
        raise NotApplicable("only float16 has so small a range")
    original = ranges_on(pair, Trial(example=pair.example))
    if not original.norm:
        raise NotApplicable("no norm was seen in the reference")
    sizes = [SQUARE_FITS] if original.fused_norm else [SQUARE_FITS, _SQUARE_OVERFLOWS]
    if original.norm >= _LEAST * sizes[-1]:
        raise NotApplicable("the activations are that large already")
    for most in (size for size in sizes if original.norm < _LEAST * size):
        if (trial := _reaching(pair, original, most)) is None:
            raise NotApplicable("sound code could overflow elsewhere before the norms do")
        yield trial
