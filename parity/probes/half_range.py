"""The probe of float16's range: activations as large as a trained model's, on their way to a norm.

They are made just so large that the square of each still fits in float16. A norm written by hand
then works, and one that adds the squares up in float16 does not.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.execution.float64 import Watcher
from parity.judge import limits
from parity.probes.attention import is_projection
from parity.probes.values import is_activation, is_embedding, scaled, with_data

# The square of 256 overflows. This leaves room for a mean to be taken off first.
_LEAST, _AIM, _MOST = 160.0, 192.0, 224.0
# Sound code may apply a scale after a product and not before it: 16 for heads of width 256.
_LARGEST_PRODUCT = torch.finfo(torch.float16).max / 16
# Activations grow about in proportion to the inputs, so two or three corrections reach the aim.
_TRIES = 5
_NORMS = ("native_layer_norm", "native_group_norm", "_fused_rms_norm", "var", "var_mean")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


class _Sizes(Watcher):
    """The largest value that enters a norm, and the largest that leaves a matrix product."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = self.product = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        squares = name == "pow" and isinstance(args[1], int | float) and args[1] == 2
        if (name in _NORMS or squares) and args[0].numel():
            self.norm = max(self.norm, float(args[0].abs().max()))
        elif name in _PRODUCTS and result.numel():
            self.product = max(self.product, float(result.max()))  # The least may be a mask.
        return result


def _sizes(pair: Pair, trial: Trial) -> tuple[_Sizes, float]:
    """With the widest spread of attention scores, from the reference in float32."""
    instance, sizes = pair.reference.instance(torch.float32, trial.weights), _Sizes()
    with sizes.active():
        return sizes, max(instance.run(trial.example).spreads, default=0.0)


def _enlarged(pair: Pair, factor: float, calm: float) -> Trial:
    """Inputs or embeddings times `factor`, and query and key weights divided by `calm`."""
    tensors, example = pair.example.tensors(), pair.example
    inputs = [name for name in example.data if is_activation(pair, tensors[name])]
    weights: dict[str, Tensor] = {}
    for name, tensor in pair.reference.weights.items():
        if name in pair.movable and not inputs and is_embedding(pair, name):
            weights[name] = scaled(tensor, factor)
        elif name in pair.movable and calm > 1 and is_projection(name) and tensor.ndim > 1:
            weights[name] = scaled(tensor, 1 / calm)
    if inputs:
        example = with_data(example, lambda name, t: scaled(t, factor) if name in inputs else t)
    elif not any(is_embedding(pair, name) for name in weights):
        raise NotApplicable("no input or embedding is known to take larger values")
    return Trial(example=example, weights=weights, gradients=False, enlarged=True)


def half_range(pair: Pair) -> Iterator[Trial]:
    if pair.dtype != torch.float16:
        raise NotApplicable("only float16 has so small a range")
    sizes, given_spread = _sizes(pair, Trial(example=pair.example))
    if not sizes.norm:
        raise NotApplicable("no norm was seen in the reference")
    if sizes.norm >= _LEAST:
        raise NotApplicable("the activations are that large already")
    # One-hot attention would turn any rounding into a gross difference.
    widest, factor, calm = 2 * max(given_spread, limits.SHARP_SPREAD), 1.0, 1.0
    for _ in range(_TRIES):
        factor *= _AIM / sizes.norm
        sizes, spread = _sizes(pair, trial := _enlarged(pair, factor, calm))
        if spread > widest:
            calm *= 2.0 ** math.ceil(math.log2(2 * spread / widest) / 2)
        elif _LEAST <= sizes.norm <= _MOST and sizes.product <= _LARGEST_PRODUCT:
            yield replace(trial, label=f"activations of up to {sizes.norm:.0f} before a norm")
            return
        if not 0 < sizes.norm < math.inf:
            break
    raise NotApplicable("sound code could overflow elsewhere before the norms get such values")
