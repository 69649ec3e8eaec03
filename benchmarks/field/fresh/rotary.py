"""Rotary position embeddings."""

import torch
from torch.autograd.function import once_differentiable

from .build import BF16, FP16, fault, load, sound, swapped
from .decoder import Rotary, plain, positioned, rotate_half


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin, backward_sign):
        ctx.save_for_backward(cos, sin)
        ctx.sign = backward_sign
        (wide,) = load(x)
        return (wide * cos + rotate_half(wide) * sin).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        cos, sin = ctx.saved_tensors
        (grad,) = load(grad)
        return grad * cos + ctx.sign * rotate_half(grad) * sin, None, None, None


class Kernel(Rotary):
    backward_sign = -1

    def forward(self, x, positions):
        return Rotate.apply(x, *self.tables(positions), self.backward_sign)


class SameDirection(Kernel):
    backward_sign = 1


class NarrowPositions(Kernel):
    def forward(self, x, positions):
        return super().forward(x, positions.to(x.dtype))


class Interleaved(Rotary):
    def forward(self, x, positions):
        angles = self.angles(positions)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


class Cached(Rotary):
    shape = None

    def tables(self, positions):
        if self.shape != positions.shape:
            self.shape, self.cache = positions.shape, super().tables(positions)
        return self.cache


class Complex(Rotary):
    def forward(self, x, positions):
        angles = self.angles(positions)
        turn = torch.complex(angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        turned = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1)


ENTRIES = [
    fault(
        "rotary-interleaved-pairs",
        "Adjacent channels are rotated together where the reference pairs the two halves.",
        swapped(plain, "layers.0.attn.rotary", Interleaved),
    ),
    fault(
        "rotary-backward-same-direction",
        "The backward pass rotates by the forward angle rather than by its inverse.",
        swapped(plain, "layers.1.attn.rotary", SameDirection, FP16),
    ),
    fault(
        "rotary-positions-in-bfloat16",
        "Positions are cast to bfloat16, which rounds those above 256.",
        swapped(positioned, "layers.0.attn.rotary", NarrowPositions, BF16),
    ),
    fault(
        "rotary-cache-keyed-by-shape",
        "The tables are cached by shape, so a later call with other positions gets stale angles.",
        swapped(positioned, "layers.1.attn.rotary", Cached),
    ),
    sound(
        "rotary-kernel",
        "A fused rotation whose backward pass is the inverse rotation.",
        swapped(positioned, "layers.0.attn.rotary", Kernel, BF16),
    ),
    sound(
        "rotary-as-complex-product",
        "The rotation is a product of complex numbers.",
        swapped(positioned, "layers.1.attn.rotary", Complex),
    ),
]
