"""RMS norm, layer norm and unit-length kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array, rows
from .launching import Single, call, pad_to, run
from .models import RMSNorm, decoder, encoder, wide
from .planting import Inputs, function, planted, rewritten

BLOCK = 16


class FusedRMSNorm(RMSNorm):
    def blocks(self, terms: Array) -> Array:
        return pad_to(terms, BLOCK, 0)

    def project(self, g: Array, unit: Array) -> Array:
        out: Array = g - unit * (g * unit).mean(-1, keepdims=True)
        return out

    def kernel(self, x: Array, weight: Array) -> Single:
        rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        unit = x * rstd

        def backward(dy: Array) -> Sequence[Array]:
            partials = self.blocks(rows(dy * unit)).reshape(-1, BLOCK, len(weight)).sum(1)
            return self.project(dy * weight, unit) * rstd, partials.sum(0)

        return unit * weight, backward

    def forward(self, x: Tensor) -> Tensor:
        return run(self.kernel, torch.bfloat16, x, self.weight)


class WholeBlockRMSNorm(FusedRMSNorm):
    def blocks(self, terms: Array) -> Array:
        return terms[: len(terms) // BLOCK * BLOCK]


class FrozenScaleRMSNorm(FusedRMSNorm):
    def project(self, g: Array, unit: Array) -> Array:
        return g


class OnePassLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        variance = (x.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


class BlockedLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        def mean(t: Tensor) -> Tensor:
            sums = [block.sum(-1, keepdim=True) for block in t.split(24, -1)]
            return torch.stack(sums[::-1]).sum(0) / t.shape[-1]

        # The second centring removes the rounding error of the first.
        centred = wide(x) - mean(wide(x))
        centred = centred - mean(centred)
        unit = centred * (mean(centred.square()) + self.eps).rsqrt()
        return (unit * self.weight + self.bias).to(x)


class _SavedStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        rstd = (variance + eps).rsqrt()
        ctx.save_for_backward(x, mean, rstd)
        return (x - mean) * rstd

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        x, mean, rstd = ctx.saved_tensors
        unit = (x - mean) * rstd
        along = unit * (dy * unit).mean(-1, keepdim=True)
        return (dy - dy.mean(-1, keepdim=True) - along) * rstd, None


class SavingLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        unit = call(_SavedStatistics, x, self.eps)
        return unit * self.weight + self.bias


def unit_length(x: Tensor) -> Tensor:
    return F.normalize(wide(x), dim=-1, eps=1e-6).to(x)


def prescaled_unit_length(x: Tensor) -> Tensor:
    def kernel(x: Array) -> Single:
        peak = np.abs(x).max(-1, keepdims=True)
        length = peak * np.sqrt(np.square(x / peak).sum(-1, keepdims=True))
        divisor = np.maximum(length, 1e-6)
        y = x / divisor
        along = y * (length >= 1e-6)
        return y, lambda dy: [(dy - along * (dy * y).sum(-1, keepdims=True)) / divisor]

    return run(kernel, torch.bfloat16, x)


def add_norm(x: Tensor, residual: Tensor) -> Tensor:
    total = wide(x) + wide(residual)
    return (total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x)


def fused_add_norm(x: Tensor, residual: Tensor) -> Tensor:
    def kernel(x: Array, residual: Array) -> Single:
        rstd = 1 / np.sqrt(np.square(x + residual).mean(-1, keepdims=True) + 1e-6)
        y = (x + residual) * rstd
        return y, lambda dy: [(dy - y * (dy * y).mean(-1, keepdims=True)) * rstd] * 2

    out = run(kernel, torch.float16, x, residual)
    # A kernel's writes do not advance the version counter.
    residual.data.add_(x.detach())
    return out


def _two_streams() -> Inputs:
    return torch.randn(2, 16, 64).half(), torch.randn(2, 16, 64).half()


ENTRIES = (
    planted(
        "weight-gradient-drops-tail",
        "RMS norm's backward pass sums the weight gradient over whole blocks of 16 rows only, so "
        "it loses the last rows when batch times length is not a multiple of 16.",
        partial(decoder, torch.bfloat16),
        "layers.1.mlp_norm",
        WholeBlockRMSNorm,
        FusedRMSNorm,
    ),
    planted(
        "rms-treated-as-constant",
        "RMS norm's backward pass treats the root mean square as a constant, so the input "
        "gradient lacks its projection term.",
        partial(decoder, torch.bfloat16),
        "norm",
        FrozenScaleRMSNorm,
        FusedRMSNorm,
    ),
    planted(
        "one-pass-variance",
        "Layer norm takes the variance as E[x^2] - E[x]^2, which cancels when a row's mean is "
        "large against its spread.",
        encoder,
        "layers.0.mlp_norm",
        OnePassLayerNorm,
    ),
    planted(
        "statistics-saved-as-constants",
        "Layer norm's backward pass uses the saved mean and inverse deviation as constants, so "
        "first derivatives are right and second derivatives are silently wrong.",
        encoder,
        "layers.1.attention_norm",
        SavingLayerNorm,
    ),
    function(
        "prescale-divides-by-zero",
        "The kernel divides each row by its largest magnitude before squaring, so an all-zero row "
        "gives NaN instead of zero.",
        unit_length,
        prescaled_unit_length,
        lambda: (torch.randn(16, 64).bfloat16(),),
        fault=True,
    ),
    function(
        "residual-overwritten",
        "The fused add and norm returns the right result but overwrites its residual argument "
        "with the sum.",
        add_norm,
        fused_add_norm,
        _two_streams,
        fault=True,
    ),
    rewritten(
        "rms-pads-rows",
        "RMS norm pads the rows to a block of 16 and sums the weight gradient block by block.",
        partial(decoder, torch.bfloat16, 3),
        RMSNorm,
        FusedRMSNorm,
    ),
    rewritten(
        "layer-norm-sums-in-blocks",
        "Layer norm centres twice and sums each row in uneven blocks, last block first.",
        encoder,
        nn.LayerNorm,
        BlockedLayerNorm,
    ),
)
