"""Fused norms, and norms folded into their neighbours."""

from functools import partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch, rows
from .recipes import BF16, FP32, Recipe, Variant, derived, fault, sound
from .transformer import WIDTH, Block, Decoder, GatedMLP, RMSNorm, decoder, encoder

ROW_BLOCK = 32


def rms_norm(x: Array, weight: Array, *, eps: float, flaw: str = "") -> Result:
    inverse = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    unit = x * inverse

    def backward(grad: Array) -> tuple[Array, Array]:
        scaled = grad * weight
        dx = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdims=True))
        terms = rows(grad * unit)
        if flaw == "rms-weight-gradient-drops-last-rows":
            terms = terms[: len(terms) // ROW_BLOCK * ROW_BLOCK]
        return dx, terms.sum(0)

    return (unit * weight,), backward


def add_rms_norm(branch: Array, residual: Array, weight: Array, *, eps: float) -> Result:
    total = branch + residual
    (normed,), norm_backward = rms_norm(total, weight, eps=eps)

    def backward(grad: Array, residual_grad: Array) -> tuple[Array, ...]:
        dx, dweight = norm_backward(grad)
        dx = dx + residual_grad
        return dx, dx, dweight

    return (normed, total), backward


class RMSNormKernel(nn.Module):
    def __init__(self, old: RMSNorm, variant: Variant) -> None:
        super().__init__()
        self.weight, self.variant = old.weight, variant
        self.eps = 1e-5 if variant.flaw == "rms-kernel-default-epsilon" else old.eps

    def forward(self, x: Tensor) -> Tensor:
        kernel = partial(rms_norm, eps=self.eps, flaw=self.variant.flaw)
        return launch(kernel, self.variant.dtype, x, self.weight)[0]


class LayerNormKernel(nn.Module):
    def __init__(self, old: nn.LayerNorm, variant: Variant) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.variant = old.weight, old.bias, old.eps, variant

    def kernel(self, x: Array, weight: Array, bias: Array) -> Result:
        flaw = self.variant.flaw
        count = x.shape[-1] - (flaw == "layer-norm-unbiased-variance")
        centred = x - x.mean(-1, keepdims=True)
        inverse = 1 / np.sqrt((centred * centred).sum(-1, keepdims=True) / count + self.eps)
        unit = centred * inverse

        def backward(grad: Array) -> tuple[Array, ...]:
            scaled = grad * weight
            dx = scaled - unit * (scaled * unit).sum(-1, keepdims=True) / count
            if flaw != "layer-norm-backward-skips-centring":
                dx -= scaled.mean(-1, keepdims=True)
            dbias = scaled if flaw == "gpt2-norm-bias-gradient-scaled-by-gain" else grad
            return dx * inverse, rows(grad * unit).sum(0), rows(dbias).sum(0)

        return (unit * weight + bias,), backward

    def forward(self, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, x, self.weight, self.bias)[0]


class AddNormKernel(nn.Module):
    """Returns the norm of `branch + residual`, and that sum."""

    def __init__(self, old: nn.Module, variant: Variant) -> None:
        super().__init__()
        norm = cast("RMSNorm", old)
        self.weight, self.eps, self.variant = norm.weight, norm.eps, variant

    def forward(self, branch: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        kernel = partial(add_rms_norm, eps=self.eps)
        return launch(kernel, self.variant.dtype, branch, residual, self.weight)


class DeferredAddBlock(nn.Module):
    """Leaves its last residual addition to the next block's norm."""

    def __init__(self, old: Block, variant: Variant) -> None:
        super().__init__()
        self.norm1, self.attn = AddNormKernel(old.norm1, variant), old.attn
        self.norm2, self.mlp = AddNormKernel(old.norm2, variant), old.mlp

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.norm1(x, residual)
        x, residual = self.norm2(self.attn(x), residual)
        return self.mlp(x), residual


class DeferredAddDecoder(nn.Module):
    def __init__(self, old: Decoder, variant: Variant) -> None:
        super().__init__()
        self.embed = old.embed
        self.layers = nn.ModuleList(DeferredAddBlock(cast("Block", b), variant) for b in old.layers)
        self.norm, self.head = AddNormKernel(old.norm, variant), old.head

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual)
        logits: Tensor = self.head(self.norm(x, residual)[0])
        return logits


class FoldedGainMLP(nn.Module):
    def __init__(self, old: GatedMLP, gain: Tensor, variant: Variant) -> None:
        super().__init__()
        gate, up = old.gate.weight.float() * gain, old.up.weight.float()
        if variant.flaw != "norm-gain-folded-into-gate-only":
            up = up * gain
        self.gate_up = derived(torch.cat((gate, up)), variant.dtype)
        self.down = old.down

    def forward(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        out: Tensor = self.down(F.silu(gate) * up)
        return out


def fold_gain(block: Block, variant: Variant) -> Block:
    norm = cast("RMSNorm", block.norm2)
    block.mlp = FoldedGainMLP(cast("GatedMLP", block.mlp), norm.weight.float(), variant)
    block.norm2 = nn.RMSNorm(WIDTH, norm.eps, elementwise_affine=False)
    return block


ENTRIES = (
    fault(
        "rms-kernel-default-epsilon",
        "The norm after embeddings of scale 0.01 uses an epsilon of 1e-5 instead of 1e-6.",
        Recipe(partial(decoder, 4, std=0.01), RMSNorm, RMSNormKernel),
        BF16,
        "layers.0.norm1",
    ),
    fault(
        "rms-weight-gradient-drops-last-rows",
        "One norm sums its weight gradient over whole blocks only: 96 rows of 100.",
        Recipe(partial(decoder, 6), RMSNorm, RMSNormKernel),
        BF16,
        "layers.3.norm2",
    ),
    fault(
        "layer-norm-unbiased-variance",
        "One norm divides its variance by 127 instead of 128.",
        Recipe(partial(encoder, 9), nn.LayerNorm, LayerNormKernel),
        FP32,
        "layers.6.norm1",
    ),
    fault(
        "layer-norm-backward-skips-centring",
        "One norm's input gradient lacks the term that comes from subtracting the mean.",
        Recipe(partial(encoder, 4), nn.LayerNorm, LayerNormKernel, only="layers.1.norm2"),
        BF16,
        "layers.1.norm2",
    ),
    fault(
        "norm-gain-folded-into-gate-only",
        "One block moves its norm's gain into the gate projection but not the up projection.",
        Recipe(partial(decoder, 8), Block, fold_gain),
        BF16,
        "layers.5",
    ),
    sound(
        "rms-norm-kernel",
        "A fused RMS norm that rounds once, everywhere in a model with small embeddings.",
        Recipe(partial(decoder, 6, std=0.01), RMSNorm, RMSNormKernel),
        BF16,
    ),
    sound(
        "layer-norm-kernel",
        "A fused layer norm everywhere in nine layers.",
        Recipe(partial(encoder, 9), nn.LayerNorm, LayerNormKernel),
        FP32,
    ),
    sound(
        "residual-added-in-next-norm",
        "Each residual addition moves into the next norm's kernel, across block boundaries.",
        Recipe(partial(decoder, 5), Decoder, DeferredAddDecoder),
        BF16,
    ),
    sound(
        "norm-gain-folded-into-mlp",
        "Each block's second norm hands its gain to a packed gate and up projection.",
        Recipe(partial(decoder, 8), Block, fold_gain),
        BF16,
    ),
)
