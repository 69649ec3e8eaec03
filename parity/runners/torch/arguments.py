"""Reads an unknown module's arguments: what they are called, and which of them hold data."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parity.judge.masks import mask_fill
from parity.runners.example import Example
from parity.runners.torch.copying import Function
from parity.runners.torch.internals import before_compiling

_CONSTANT_NAME = re.compile(r"mask|(^|[._])(cos|sin|freqs?|slopes?|alibi)($|[._])", re.IGNORECASE)
_TOKEN_NAME = re.compile(r"(^|[._])(input_ids|tokens?|ids|idx|token_ids|x|input|src)$")
_SAMPLE = 4096


def example_of(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
    example = Example(
        args=tuple(args), kwargs=dict(kwargs), names=positional_names(module, len(args), kwargs)
    )
    tensors = example.tensors()
    data = [
        name
        for position, (name, tensor) in enumerate(tensors.items())
        if _is_data(name, tensor.detach(), first=position == 0)
    ]
    ready_made = [n for n in data if re.fullmatch(r"[qk]|query|key|queries|keys", n, re.IGNORECASE)]
    has_weights = next(module.parameters(), None) is not None
    return replace(
        example, data=tuple(data), queries_and_keys=() if has_weights else tuple(ready_made)
    )


def positional_names(module: nn.Module, count: int, kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    inner: Any = before_compiling(module)
    function: Callable[..., Any] = inner.function if isinstance(inner, Function) else inner.forward
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A function written in C.
        return ()
    positional = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    return () if kwargs.keys() & positional[:count] else tuple(positional[:count])


def _is_data(name: str, tensor: Tensor, *, first: bool) -> bool:
    """Whether any other values like these would be as valid an input."""
    if tensor.layout != torch.strided or tensor.is_nested or _CONSTANT_NAME.search(name):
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
            and (tensor.ndim > 0 and not _is_sorted(tensor))
        )
    return first or not _is_structured(tensor)


def is_mask(name: str, tensor: Tensor) -> bool:
    if "mask" in name.lower() or not tensor.numel() or not tensor.isfinite().all():
        return True
    return bool(mask_fill(tensor.detach()).any())


def _is_sorted(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and bool((tensor[1:] >= tensor[:-1]).all())


def _is_structured(tensor: Tensor) -> bool:
    """A mask, a table of sines, a bias by distance, or rows of probabilities."""
    if tensor.numel() < 2:
        return False
    values = tensor.flatten()[:_SAMPLE].float()
    low, high = float(tensor.min()), float(tensor.max())
    if is_mask("", tensor):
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
