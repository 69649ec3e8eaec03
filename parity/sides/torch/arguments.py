"""Reads an unknown module's arguments: what they are called, and which of them hold data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parity.judge.dtypes import dtype_name
from parity.judge.masks import mask_fill
from parity.sides.example import Example
from parity.sides.narrow_floats import is_narrow
from parity.sides.torch.signatures import parameter_names

_TOKEN_NAME = re.compile(r"(^|[._])(input_ids|tokens?|ids|idx|token_ids|x|input|src)$")
_SAMPLE = 4096


def example_of(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
    example = Example(
        args=tuple(args), kwargs=dict(kwargs), names=positional_names(module, len(args), kwargs)
    )
    narrow = {n: dtype_name(t.dtype) for n, t in example.tensors().items() if is_narrow(t.dtype)}
    if narrow:
        example = example.map(lambda n, t: t.detach().view(torch.uint8) if n in narrow else t)
    tensors = example.tensors()
    data = [
        name
        for position, (name, tensor) in enumerate(tensors.items())
        if (name in narrow or _is_data(name, tensor.detach(), first=position == 0))
        and not (position and _is_sine(tensor.detach(), tensors.values()))
    ]
    ready_made = [n for n in data if re.fullmatch(r"[qk]|query|key|queries|keys", n, re.IGNORECASE)]
    has_weights = next(module.parameters(), None) is not None
    return replace(
        example,
        data=tuple(data),
        stored_as=narrow,
        queries_and_keys=() if has_weights else tuple(ready_made),
    )


def positional_names(module: nn.Module, count: int, kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    positional = parameter_names(module)
    return () if kwargs.keys() & positional[:count] else tuple(positional[:count])


def _is_data(name: str, tensor: Tensor, *, first: bool) -> bool:
    """Whether any other values like these would be as valid an input."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    if not tensor.numel():
        return False
    if tensor.is_complex():
        return first
    if not tensor.is_floating_point():
        # Other integers are lengths, offsets and indices, whose order matters.
        return (
            tensor.dtype != torch.bool
            and (first or bool(_TOKEN_NAME.search(name)))
            and not ("mask" in name.lower() and int(tensor.max()) <= 1)
            and (tensor.ndim > 0 and not _is_sorted(tensor))
        )
    return (first and "mask" not in name.lower()) or not _is_structured(tensor)


def is_mask(name: str, tensor: Tensor) -> bool:
    """It holds mask fill; or it is called a mask, and has no more values than one has."""
    if not tensor.numel() or not tensor.isfinite().all() or mask_fill(tensor.detach()).any():
        return True
    return "mask" in name.lower() and len(tensor.detach().flatten()[:_SAMPLE].unique()) <= 2


def _is_sine(tensor: Tensor, inputs: Iterable[Tensor]) -> bool:
    """Whether another input is its cosine, or the other way round."""
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return False
    alike = (t for t in inputs if (t.shape, t.dtype) == (tensor.shape, tensor.dtype))
    for other in alike:
        radii = tensor.flatten()[:_SAMPLE].float().hypot(other.detach().flatten()[:_SAMPLE].float())
        # Two roundings to bfloat16 move a radius by under 1%.
        if 0 < float(radii.max()) < 1.02 * float(radii.min()) and not torch.equal(tensor, other):
            return True
    return False


def _is_progression(tensor: Tensor) -> bool:
    """Angles by position, frequencies or slopes: never negative, and in order along an axis."""
    # Random values are in order by chance once in 20,000 times from this many on.
    axes = (axis for axis, size in enumerate(tensor.shape) if tensor.numel() >= 8 and size > 1)
    steps = (tensor.diff(dim=axis) for axis in axes)
    return any(
        step.any() and ((step >= 0).all() or (step <= 0).all()) and step.numel() >= 7
        for step in steps
    )


def _is_sorted(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and bool((tensor[1:] >= tensor[:-1]).all())


def _is_structured(tensor: Tensor) -> bool:
    """A mask, a table of sines, a bias by distance, or rows of probabilities."""
    if tensor.numel() < 2:
        return False
    values = tensor.flatten()[:_SAMPLE].float()
    low, high = float(tensor.min()), float(tensor.max())
    if is_mask("", tensor) or ((low >= 0 or high <= 0) and _is_progression(tensor)):
        return True
    distinct = len(values.unique())
    if low < high and 2 * distinct <= min(len(values), 128) and (low == 0 or high == 0):
        return True
    if distinct == 1:
        return low in (0, 1) and tensor.ndim > 1
    if high == 1 and low >= -1 and int((values == 1).sum()) > max(1, len(values) // 100):
        return True
    rows = tensor.reshape(-1, tensor.shape[-1])[:64].float()
    return low >= 0 and tensor.shape[-1] > 1 and bool(((rows.sum(-1) - 1).abs() < 0.02).all())
