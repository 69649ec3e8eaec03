"""Quantises layers where they stand, so that each can be compared with the reference's."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from parity.candidates.building import require
from parity.core.errors import Refusal, SpecError, unknown_name
from parity.sides.torch.context import Context


def build(module: nn.Module, context: Context) -> nn.Module:
    require("int8", "optimum.quanto")
    from optimum.quanto import freeze, qint8, quantize

    # Layers are replaced in their parent, which the model itself must then have.
    holder = nn.ModuleDict({"model": module})
    layers = {name: layer for name, layer in module.named_modules() if _is_quantisable(layer)}
    for pattern in context.options.exclude:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise SpecError.at("candidate.exclude", unknown_name("layer", pattern, layers))
    chosen = {
        f"model.{name}".rstrip("."): layer
        for name, layer in layers.items()
        if not any(fnmatchcase(name, pattern) for pattern in context.options.exclude)
    }
    if not chosen:
        raise Refusal("the model has no Linear or Conv2d layer left to quantise")
    for name, layer in chosen.items():
        if _is_transposed_linear(layer):
            holder.set_submodule(name, _as_linear(layer))
    quantize(holder, weights=qint8, include=list(chosen))
    freeze(holder)
    return holder["model"]


def _is_quantisable(layer: nn.Module) -> bool:
    # Not subclasses: they compute something else, or their owner reads their weight directly.
    return type(layer) in (nn.Linear, nn.Conv2d) or _is_transposed_linear(layer)


def _is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's projections, which a quantiser would pass over."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _as_linear(layer: Any) -> nn.Linear:
    inputs, outputs = layer.weight.shape
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
    return linear
