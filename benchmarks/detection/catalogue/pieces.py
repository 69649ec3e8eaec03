"""Small operations that entries of several families use."""

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def stored_in(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """After a trip through a buffer of a fixed dtype."""
    return tensor.to(dtype).to(tensor.dtype)


def read_as_dense(tensor: Tensor) -> Tensor:
    """What a kernel sees that takes the data pointer and ignores the strides."""
    return tensor.as_strided(tensor.shape, tensor.contiguous().stride())


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, factor):
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.factor, None


def with_scaled_gradient(tensor: Tensor, factor: float) -> Tensor:
    return _ScaledGradient.apply(tensor, factor)
