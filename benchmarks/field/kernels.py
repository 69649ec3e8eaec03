"""Make a function of tensors behave like a compiled kernel.

A compiled kernel is built for one dtype, computes in float32, rounds once when it stores its
result, and is a black box to torch. It cannot be cast to float64 or traced to see what it does.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Kernel:
    """Call it as `function` would be called, with positional arguments only.

    Floating tensors reach `function` in float32. Other arguments reach it as they are.
    """

    function: Callable[..., Tensor]
    #: The function whose derivative the backward pass computes. Default: `function`.
    backward_of: Callable[..., Tensor] | None = None
    dtype: torch.dtype = torch.bfloat16

    def __call__(self, *args: Any) -> Tensor:
        for arg in args:
            if _is_floating(arg) and arg.dtype != self.dtype:
                raise TypeError(f"This kernel is built for {self.dtype}, but got {arg.dtype}.")
        output: Tensor = _Launch.apply(self, *args)  # type: ignore[no-untyped-call]
        return output


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *args: Any) -> Tensor:
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return _on_another_thread(_forward, kernel, args)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
        args = [constant if tensor is None else tensor for tensor, constant in saved]
        needed = ctx.needs_input_grad[1:]
        return None, *_on_another_thread(_backward, ctx.kernel, args, needed, upstream)


def _forward(kernel: Kernel, args: Sequence[Any]) -> Tensor:
    return kernel.function(*map(_to_float32, args)).to(kernel.dtype).contiguous()


def _backward(
    kernel: Kernel, args: Sequence[Any], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    inputs = [_to_float32(arg) for arg in args]
    leaves = {i: inputs[i].requires_grad_() for i, is_needed in enumerate(needed) if is_needed}
    output = (kernel.backward_of or kernel.function)(*inputs)
    gradients = torch.autograd.grad(
        output, list(leaves.values()), _to_float32(upstream), materialize_grads=True
    )
    by_position = {i: grad.to(kernel.dtype) for i, grad in zip(leaves, gradients, strict=True)}
    return [by_position.get(i) for i in range(len(args))]


def _on_another_thread(work: Callable[..., Result], *args: Any) -> Result:
    # Function modes, dispatch modes, autocast and grad mode all belong to the calling thread.
    # A thread for each call, unlike a shared pool, also works in a forked process.
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(work, *args).result()


def _is_floating(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.is_floating_point()


def _to_float32(arg: Any) -> Any:
    return arg.detach().to(torch.float32, copy=True) if _is_floating(arg) else arg
