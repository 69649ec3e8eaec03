"""Reads the format of a weight that states its own, as torchao's and quanto's do."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import DERIVED_WEIGHT_UNITS
from parity.sides.runner import Runner
from parity.sides.torch.copying import is_plain, stored_tensors
from parity.sides.torch.weights.mapping import weights_of

_FORMATS = ("nvfp4", "int4", "int8", "float8_e4m3fn", "float8_e5m2")


def _format_name(*descriptions: object) -> str | None:
    """From the first of these that names one: a dtype, quanto's qtype, or a class."""
    texts = (str(each).lower().replace("float4_e2m1", "mxfp4") for each in descriptions)
    return next((name for text in texts for name in (*_FORMATS, "mxfp4") if name in text), None)


def _weight_format(weight: Any, transposed: bool) -> dict[str, Any] | None:
    qtype, kind = getattr(weight, "qtype", None), type(weight).__name__
    name = _format_name(
        getattr(qtype, "name", None),
        getattr(weight, "target_dtype", None) or getattr(weight, "elem_dtype", None) or kind,
        getattr(getattr(weight, "qdata", None), "dtype", None) if "Float8" in kind else None,
    )
    if name is None or (hasattr(weight, "target_dtype") and name not in str(weight.target_dtype)):
        return None
    width = weight.shape[1:].numel() if weight.ndim == 4 else weight.shape[-1]
    block = getattr(weight, "block_size", None) or getattr(weight, "_group_size", None) or width
    rows, columns = block[-2:] if isinstance(block, list | tuple) else (1, block)
    if qtype is not None and weight.axis is None:
        rows = len(weight)
    offsets = (getattr(weight, each, None) for each in ("zero_point", "_shift", "scale_and_zero"))
    return {
        "format": name,
        "group": (columns, rows) if transposed else (rows, width if weight.ndim == 4 else columns),
        "zero_point": any(each is not None and bool(each.any()) for each in offsets),
    }


def _input_format(weight: Any) -> dict[str, Any] | None:
    """That of the layer's input, if the weight has it quantised on each call."""
    options = getattr(weight, "act_quant_kwargs", None)
    if options is None and not getattr(weight, "activation_quantization", None):
        return None
    dtypes = (getattr(options, each, None) for each in ("float8_dtype", "elem_dtype"))
    granularity = getattr(options, "granularity", None)
    block = getattr(granularity, "block_size", None)
    return {
        "format": _format_name(*dtypes, type(options).__name__) or "int8",
        "group": "tensor" if "PerTensor" in str(granularity) else block and tuple(block[-2:]),
    }


def _distance(weight: Tensor, original: Tensor) -> float:
    if weight.shape != original.shape:
        return torch.inf
    original = original.detach().float().cpu()
    return float((weight.detach().float().cpu() - original).norm() / original.norm())


def stated_formats(side: Runner) -> dict[str, dict[str, Any] | None]:
    """By the name of the plain module's weight, or of a `layer.input`. It is None where the plain
    module has the dequantised values already, and so differs only by their rounding."""
    stored = stored_tensors(side.instance().module)
    special = {n: t for n, t in stored.items() if t.is_floating_point() and not is_plain(t)}
    weights, found = weights_of(side.plain) if special else {}, dict[str, dict[str, Any] | None]()
    for own, weight in special.items():
        # The candidate may sit inside wrappers that the reference lacks.
        name = next((n for n in weights if f".{own}".endswith(f".{n}")), None)
        if name is None or weight.ndim < 2 or _weight_format(weight, False) is None:
            continue
        original, distances = weights[name], [torch.inf, torch.inf]
        with suppress(NotImplementedError, RuntimeError):  # Some packed layouts have no way back.
            values = weight.dequantize()
            distances = [_distance(values, original), _distance(values.transpose(0, 1), original)]
        exact = min(distances) <= DERIVED_WEIGHT_UNITS * rounding_unit(side.dtype)
        found[name] = None if exact else _weight_format(weight, distances[1] < distances[0])
        if of_input := _input_format(weight):
            found[".".join([*name.split(".")[:-1], "input"])] = of_input
    return found
