"""Nested tensors and plain values as JSON data, which is safe to read where pickle is not."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import Refusal


def pack(value: Any, tensors: dict[str, Tensor], names: dict[int, str]) -> Any:
    """`value` as JSON data, with each tensor stored once in `tensors`."""
    if isinstance(value, Tensor):
        if id(value) not in names:
            names[id(value)] = name = str(len(names))
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        strides = None if value.is_contiguous() or 0 in value.stride() else list(value.stride())
        return {"tensor": names[id(value)], "strides": strides, "grad": value.requires_grad}
    if isinstance(value, Mapping):
        return {"mapping": [[key, pack(item, tensors, names)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [pack(item, tensors, names) for item in value]}
    if isinstance(value, list):
        return [pack(item, tensors, names) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise Refusal(
        f"A {type(value).__name__} cannot be stored or sent; pass tensors and plain values."
    )


def unpack(data: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(data, list):
        return [unpack(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "tuple" in data:
        return tuple(unpack(data["tuple"], tensors))
    if "mapping" in data:
        return {
            tuple(k) if isinstance(k, list) else k: unpack(v, tensors) for k, v in data["mapping"]
        }
    tensor = tensors[data["tensor"]]
    if data["strides"] and list(tensor.stride()) != data["strides"]:
        tensor = tensor.new_empty_strided(tensor.shape, data["strides"]).copy_(tensor.detach())
    tensors[data["tensor"]] = tensor.requires_grad_(data["grad"])
    return tensor
