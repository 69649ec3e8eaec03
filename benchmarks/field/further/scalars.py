"""How a kernel reads single numbers: a scalar operand, and the ends of an integer range."""

import torch
from torch import Tensor

from ..entries import Sides
from .kernels import require
from .reports import report


def _scalar_offset(faulty: bool) -> Sides:
    def reference(x: Tensor, update: Tensor, step: Tensor) -> Tensor:
        return x + step * update

    def candidate(x: Tensor, update: Tensor, step: Tensor) -> Tensor:
        if step.dim() == 0:
            # A scalar is passed to the kernel by value, read straight from its storage.
            step = step.as_strided((), (), 0 if faulty else step.storage_offset())
        return torch.addcmul(x, update, step)

    return Sides(reference, candidate, (torch.randn(8, 32), torch.randn(8, 32), torch.tensor(0.5)))


def _sign_transfer(faulty: bool) -> Sides:
    def reference(codes: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return (codes.long() @ weight.long().T) * scale

    def candidate(codes: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        if not codes.dtype == weight.dtype == torch.int8:
            raise TypeError("this kernel is built for int8")
        require(weight.dim() == 2 and codes.shape[-1:] == weight.shape[1:], "matching widths")
        # The instruction wants one operand unsigned, so the weight's sign moves to the other.
        lane = torch.int8 if faulty else torch.int16
        signed = codes[..., None, :].to(lane) * weight.sign().to(lane)
        return (signed.int() * weight.int().abs()).sum(-1) * scale

    def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().to(torch.int8), scale

    (codes, row_scale), (weight, column_scale) = (quantise(torch.randn(n, 32)) for n in (8, 16))
    return Sides(reference, candidate, (codes, weight, row_scale * column_scale.T))


ENTRIES = (
    *report(
        "scalar-storage-offset",
        _scalar_offset,
        source="pytorch/pytorch#187117",
        fault="a zero-dimensional operand is read from the start of its storage, so a view such "
        "as `table[4]` acts as `table[0]`.",
        repair="a zero-dimensional operand is read at its storage offset.",
    ),
    *report(
        "int8-negation-wraps",
        _sign_transfer,
        source="ggml-org/ggml#1393",
        fault="an int8 product moves each weight's sign onto the activation in 8 bits, so an "
        "activation of -128 keeps its sign against a negative weight.",
        repair="the int8 product moves each weight's sign in 16 bits.",
    ),
)
