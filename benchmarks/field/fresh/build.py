"""Builders of entries, and stand-ins for what compiled kernels do."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from ..entries import Entry, Sides

BF16, FP16 = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Case:
    """How to make the two sides, and which module of the reference is replaced."""

    make: Callable[[], Sides]
    module: str = ""


def fault(name, summary, case):
    return Entry(
        name=f"fresh/{name}", summary=summary, make=case.make, fault=True, module=case.module
    )


def sound(name, summary, case):
    return Entry(
        name=f"fresh/{name}", summary=summary, make=case.make, fault=False, module=case.module
    )


def _sides(reference, candidate, args, dtype):
    if dtype is None:
        return Sides(reference, candidate, args)
    args = tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)
    return Sides(reference, candidate, args, options={"dtype": dtype})


def functions(reference, candidate, inputs, dtype=None):
    """Compare two plain functions on the tensors that `inputs()` returns."""
    return Case(lambda: _sides(reference, candidate, inputs(), dtype))


def swapped(setup, module, replacement, dtype=None):
    """Compare the model from `setup()` with a copy in which `module` is a `replacement`.

    The replacement is a subclass with no constructor of its own, so it keeps the weights.
    """

    def make():
        reference, args = setup()
        if dtype is not None:
            reference.to(dtype)
        candidate = copy.deepcopy(reference)
        candidate.get_submodule(module).__class__ = replacement
        return _sides(reference, candidate, args, dtype)

    return Case(make, module)


def linear(inputs, outputs):
    """A projection without bias that preserves the variance of its input."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def gain(width):
    return 1 + 0.2 * torch.randn(width)


def load(*tensors):
    """Widen a kernel's operands to float32, refusing all but the 16-bit types."""
    for tensor in tensors:
        if tensor.dtype not in (BF16, FP16):
            raise TypeError(f"the kernel takes float16 or bfloat16, not {tensor.dtype}")
    return [tensor.float() for tensor in tensors]


def by_pointer(x):
    """What a kernel sees when it is given the data pointer and the shape but no strides."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, *tensors):
        ctx.body = body
        ctx.save_for_backward(*tensors)
        return body(*load(*tensors)).to(tensors[0].dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        with torch.enable_grad():
            leaves = [tensor.detach().float().requires_grad_() for tensor in ctx.saved_tensors]
            out = ctx.body(*leaves)
        return None, *torch.autograd.grad(out, leaves, grad.float())


def fused(body, *tensors):
    """Run `body` as a 16-bit kernel: float32 inside, and recomputed for the backward pass."""
    return _Fused.apply(body, *tensors)
