"""Rotary position embeddings."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch
from .recipes import BF16, FP16, Recipe, Variant, derived, fault, sound
from .transformer import (
    HEAD_DIM,
    Attention,
    Rotary,
    decoder,
    merge_heads,
    rotary_angles,
    split_heads,
)


def rotate(x: Array, angles: Array) -> Array:
    low, high = np.split(x, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate((low * cos - high * sin, high * cos + low * sin), -1)


class RotaryKernel(nn.Module):
    def __init__(self, _old: Rotary, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def kernel(self, x: Array) -> Result:
        rates = 10000.0 ** -(np.arange(0, HEAD_DIM, 2, dtype=np.float32) / HEAD_DIM)
        angles = np.outer(np.arange(x.shape[-2], dtype=np.float32), rates)
        back = angles if self.variant.flaw == "rotary-backward-turns-forward" else -angles
        return (rotate(x, angles),), lambda grad: (rotate(grad, back),)

    def forward(self, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, x)[0]


def pair_up(weight: Tensor) -> Tensor:
    """Reorder each head's rows so that the channels which rotate together are neighbours."""
    return weight.reshape(-1, 2, HEAD_DIM // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)


class ComplexRotaryAttention(nn.Module):
    """Permutes the query and key weights so that the rotation is a complex product."""

    def __init__(self, old: Attention, variant: Variant) -> None:
        super().__init__()
        self.paired_q = derived(pair_up(old.q.weight), variant.dtype)
        self.paired_k = derived(pair_up(old.k.weight), variant.dtype)
        self.v, self.o, self.variant = old.v, old.o, variant

    def turn(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[-2])
        if self.variant.flaw == "rotary-positions-in-bfloat16":
            positions = positions.to(BF16)
        angles = rotary_angles(positions)
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k = (self.turn(split_heads(F.linear(x, w))) for w in (self.paired_q, self.paired_k))
        v = split_heads(self.v(x))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out: Tensor = self.o(merge_heads(mixed))
        return out


ENTRIES = (
    fault(
        "rotary-positions-in-bfloat16",
        "One layer counts positions in bfloat16, which has no odd numbers past 256.",
        Recipe(partial(decoder, 3, 320), Attention, ComplexRotaryAttention),
        BF16,
        "layers.0.attn.rope",
    ),
    fault(
        "rotary-backward-turns-forward",
        "One layer's backward pass applies the rotation instead of its inverse.",
        Recipe(partial(decoder, 7), Rotary, RotaryKernel),
        FP16,
        "layers.6.attn.rope",
    ),
    sound(
        "rotary-as-complex-product",
        "Query and key weights are permuted so that rotary pairs are complex numbers.",
        Recipe(partial(decoder, 3, 320), Attention, ComplexRotaryAttention),
        BF16,
    ),
    sound(
        "rotary-kernel",
        "A rotary kernel that computes its own angles, in all seven layers.",
        Recipe(partial(decoder, 7), Rotary, RotaryKernel),
        FP16,
    ),
)
