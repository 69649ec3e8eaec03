"""The case runs in 16 bits, so the rounded weights and inputs are widened again here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from parity.candidates.building import put_tensors, take_tensors, wrap_forward
from parity.sides.torch.context import Context


def build(module: nn.Module, context: Context) -> nn.Module:
    if context.dtype == torch.float64:
        return module
    dtype = getattr(torch, context.options.dtype)
    return wrap_forward(module.float(), partial(_mixed, context.device.type, dtype))


def _mixed(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    outline, tensors = take_tensors((args, kwargs))
    args, kwargs = put_tensors(outline, [t.float() if t.dtype == dtype else t for t in tensors])
    with torch.profiler.record_function("autocast"), torch.autocast(device, dtype):
        return forward(*args, **kwargs)
