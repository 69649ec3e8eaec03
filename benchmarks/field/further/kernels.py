"""Opaque kernels that take 16-bit floats only and have no second derivative."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..unseen.opaque import Array, Result, launch


def wide(x: Tensor) -> Tensor:
    """What a reference computes in: float32, or the input's dtype if that is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"this kernel needs {what}")


def _refuse_second_order(_: object) -> None:
    # `once_differentiable` stays silent where other layers keep the gradient in the graph.
    if torch.is_grad_enabled():
        raise NotImplementedError("this kernel has no second derivative")


def run(kernel: Callable[..., Result], *inputs: Tensor) -> Tensor:
    """Launch a kernel with one output, in the dtype of its first input."""
    dtype = inputs[0].dtype
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"this kernel is built for bfloat16 and float16, not {dtype}")

    # A device overflows without a warning.
    def quiet(*arrays: Array) -> Result:
        with np.errstate(all="ignore"):
            outputs, backward = kernel(*arrays)

        def quiet_backward(*upstream: Array) -> Sequence[Array]:
            with np.errstate(all="ignore"):
                return backward(*upstream)

        return outputs, quiet_backward

    (out,) = launch(quiet, dtype, *inputs)
    if out.grad_fn is not None:
        out.grad_fn.register_prehook(_refuse_second_order)
    return out
