"""Runs NumPy code as a compiled kernel runs: in one dtype, and out of torch's sight."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
#: Takes a gradient for each output; returns one for each floating-point input.
Backward = Callable[..., Sequence[Array]]
#: A kernel's outputs and its backward pass.
Result = tuple[Sequence[Array], Backward]


def _load(tensor: Tensor) -> Array:
    tensor = tensor.detach()
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy(), order="C")


def _store(array: Array, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=np.float32, order="C")).to(dtype)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernel: Callable[..., Result],
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.dtype = dtype
        ctx.floating = [x.is_floating_point() for x in inputs]
        outputs, ctx.kernel_backward = kernel(*map(_load, inputs))
        return tuple(_store(out, out_dtype) for out in outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = iter(ctx.kernel_backward(*map(_load, upstream)))
        stored = [_store(next(grads), ctx.dtype) if floating else None for floating in ctx.floating]
        return (None, None, None, *stored)


def launch(
    kernel: Callable[..., Result],
    dtype: torch.dtype,
    *inputs: Tensor,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Run `kernel` in float32 on inputs of `dtype`, and round what it returns."""
    for x in inputs:
        if x.is_floating_point() and x.dtype != dtype:
            raise TypeError(f"this kernel is built for {dtype}, not {x.dtype}")
    apply: Callable[..., tuple[Tensor, ...]] = _Launch.apply
    return apply(kernel, dtype, out_dtype or dtype, *inputs)


def rounded(array: Array, dtype: torch.dtype) -> Array:
    """Round to `dtype`, as a kernel does to the operands of a matrix unit."""
    return _load(_store(array, dtype))


def rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    out: Array = np.where(x >= 0, 1 / (1 + decay), decay / (1 + decay))
    return out
