"""Launches kernels. Opaque ones refuse a second derivative instead of giving a wrong one."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..unseen.opaque import Array, launch

#: A kernel's one output and its backward pass.
Single = tuple[Array, Callable[[Array], Sequence[Array]]]


def call(kernel: type[torch.autograd.Function], *args: object) -> Tensor:
    """`kernel.apply`, which torch leaves untyped."""
    apply: Callable[..., Tensor] = kernel.apply
    return apply(*args)


def refuse_second_derivative(_: object = None) -> None:
    # Unlike `once_differentiable`, this also raises under `torch.autograd.grad`.
    if torch.is_grad_enabled():
        raise NotImplementedError("this kernel has no second derivative")


def run(
    kernel: Callable[..., Single],
    dtype: torch.dtype,
    *inputs: Tensor,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    # A compiled kernel does not warn about overflow.
    quiet = np.errstate(all="ignore")

    def wrapped(*arrays: Array) -> tuple[Sequence[Array], Callable[..., Sequence[Array]]]:
        out, backward = quiet(kernel)(*arrays)
        return [out], quiet(backward)

    (result,) = launch(wrapped, dtype, *inputs, out_dtype=out_dtype)
    if result.requires_grad:
        result.register_hook(refuse_second_derivative)
    return result


def pad_to(array: Array, block: int, axis: int, value: float = 0) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % block)
    return np.pad(array, widths, constant_values=value)
