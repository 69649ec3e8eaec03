"""Normalisation layers."""

from functools import partial

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .build import BF16, FP16, fault, functions, fused, gain, load, sound, swapped
from .decoder import RMSNorm, plain

EPS, GROUPS = 1e-5, 4


class RMS(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, weigh_projection):
        wide, scale = load(x, weight)
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.weigh_projection = weigh_projection
        return (wide * rstd * scale).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        x, weight, grad = load(x, weight, grad)
        unit, weighted = x * rstd, grad * weight
        projection = ((weighted if ctx.weigh_projection else grad) * unit).mean(-1, keepdim=True)
        d_weight = (grad * unit).sum_to_size(weight.shape)
        return rstd * (weighted - unit * projection), d_weight, None, None


class Kernel(RMSNorm):
    def forward(self, x):
        return RMS.apply(x, self.weight, self.eps, True)


class UnweightedProjection(RMSNorm):
    def forward(self, x):
        return RMS.apply(x, self.weight, self.eps, False)


class DefaultEpsilon(RMSNorm):
    def forward(self, x):
        return RMS.apply(x, self.weight, 1e-5, True)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def blocked_layer_norm(x, weight, bias, mask_lanes):
    width = x.shape[-1]
    lanes = 1 << (width - 1).bit_length()
    block = functional.pad(x, (0, lanes - width))
    centred = block - block.sum(-1, keepdim=True) / width
    if mask_lanes:
        centred = centred.masked_fill(torch.arange(lanes) >= width, 0)
    variance = centred.square().sum(-1, keepdim=True) / width
    return centred[..., :width] * torch.rsqrt(variance + EPS) * weight + bias


def layer_norm_kernel(mask_lanes):
    def kernel(x, weight, bias):
        return fused(partial(blocked_layer_norm, mask_lanes=mask_lanes), x, weight, bias)

    return kernel


def rows():
    return torch.randn(12, 64) + 0.5, gain(64), torch.randn(64)


def group_norm(x, weight, bias):
    return functional.group_norm(x, GROUPS, weight, bias, EPS)


def _groups(x):
    return x.unflatten(1, (GROUPS, -1)).flatten(2)


def _affine(x, weight, bias):
    shape = (-1,) + (1,) * (x.ndim - 2)
    return x * weight.reshape(shape) + bias.reshape(shape)


def one_pass_group_norm(x, weight, bias):
    groups = _groups(x)
    mean = groups.mean(-1, keepdim=True)
    variance = (groups.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
    return _affine(((groups - mean) * torch.rsqrt(variance + EPS)).reshape(x.shape), weight, bias)


def group_norm_by_rows(x, weight, bias):
    groups = _groups(x)
    unit = functional.layer_norm(groups, groups.shape[-1:], eps=EPS)
    return _affine(unit.reshape(x.shape), weight, bias)


def maps():
    return torch.randn(2, 8, 6, 6), gain(8), torch.randn(8)


def add_norm(x, residual, weight):
    return functional.rms_norm(x + residual, x.shape[-1:], weight, EPS)


class AddNormInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight):
        wide, skip, scale = load(x, residual, weight)
        total = wide + skip
        rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + EPS)
        residual.data.copy_(total)
        ctx.save_for_backward(total * rstd, rstd, weight)
        return (total * rstd * scale).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        unit, rstd, weight = ctx.saved_tensors
        grad, weight = load(grad, weight)
        weighted = grad * weight
        d_total = rstd * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return d_total, d_total, (grad * unit).sum_to_size(weight.shape)


def add_norm_kernel(x, residual, weight):
    return AddNormInPlace.apply(x, residual, weight)


def residual_rows():
    return torch.randn(12, 64), torch.randn(12, 64), gain(64)


ENTRIES = [
    fault(
        "rmsnorm-backward-unweighted-projection",
        "The projection term of the input gradient leaves out the weight.",
        swapped(plain, "layers.1.mlp_norm", UnweightedProjection, FP16),
    ),
    fault(
        "rmsnorm-default-epsilon",
        "The kernel uses an epsilon of 1e-5 rather than the layer's 1e-6, so small rows shrink.",
        swapped(plain, "layers.0.attn_norm", DefaultEpsilon, BF16),
    ),
    fault(
        "layernorm-padding-lanes-in-variance",
        "Padding lanes enter the variance when the width is not a power of two.",
        functions(layer_norm, layer_norm_kernel(False), rows, FP16),
    ),
    fault(
        "groupnorm-one-pass-variance",
        "The variance is E[x^2] - E[x]^2, which cancels when the mean dwarfs the spread.",
        functions(group_norm, one_pass_group_norm, maps),
    ),
    fault(
        "add-norm-overwrites-residual",
        "The kernel stores the sum in the caller's residual tensor.",
        functions(add_norm, add_norm_kernel, residual_rows, BF16),
    ),
    sound(
        "rmsnorm-kernel",
        "A fused RMS norm with a hand-written backward pass.",
        swapped(plain, "layers.0.mlp_norm", Kernel, BF16),
    ),
    sound(
        "layernorm-masked-lanes",
        "Rows are padded to a power of two and the padding is masked.",
        functions(layer_norm, layer_norm_kernel(True), rows, FP16),
    ),
    sound(
        "groupnorm-by-rows",
        "Each group is normalised as one row of a layer norm.",
        functions(group_norm, group_norm_by_rows, maps),
    ),
]
