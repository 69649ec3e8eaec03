"""Kernels with their own backward passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .build import functions, normal, one_dtype, report, wide
from .operators import plain_group_norm


def _apply(function: Any, *args: Any) -> Tensor:
    out: Tensor = function.apply(*args)
    return out


def plain_cross_entropy(logits: Tensor, labels: Tensor, scale: float = 1.0) -> Tensor:
    return F.cross_entropy(logits * scale, labels)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, logits: Tensor, labels: Tensor, scale: float) -> Tensor:
        kept = (labels != -100)[:, None]
        index, scaled = labels[:, None] * kept, logits * scale
        top = scaled.amax(1, keepdim=True)
        powers = (scaled - top).exp()
        total = powers.sum(1, keepdim=True)
        losses = total.log() - ((logits if fault else scaled).gather(1, index) - top)
        hot = torch.zeros_like(logits).scatter(1, index, 1.0)
        slopes = powers / total * scale - hot * (1 if fault else scale)
        ctx.save_for_backward(slopes * kept / kept.sum().clamp(min=1))
        return torch.where(kept, losses, 0).sum() / kept.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad * ctx.saved_tensors[0], None, None


def cross_entropy(fault: bool, logits: Tensor, labels: Tensor, scale: float = 1.0) -> Tensor:
    assert logits.ndim == 2 and labels.shape == logits.shape[:1] and labels.dtype == torch.int64
    return _apply(_CrossEntropy, fault, wide(logits), labels, scale).to(logits.dtype)


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, x: Tensor, weight: Tensor) -> Tensor:
        inverse = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.fault = fault
        ctx.save_for_backward(x * inverse, inverse, weight)
        return x * inverse * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, inverse, weight = ctx.saved_tensors
        g = grad * weight
        dx = (g - normed * (g * normed).mean(-1, keepdim=True)) * inverse
        return None, dx, None if ctx.fault else (grad * normed).sum_to_size(weight.shape)


def rms_norm(fault: bool, x: Tensor, weight: Tensor) -> Tensor:
    return _apply(_RMSNorm, fault, wide(x), wide(weight)).to(one_dtype(x, weight))


def frozen_weight() -> tuple[Tensor, ...]:
    """As when only adapters are trained."""
    return torch.randn(2, 7, 32, requires_grad=True), 1 + 0.1 * torch.randn(32)


class _GroupNorm(torch.autograd.Function):
    """On (batch, channels, positions)."""

    @staticmethod
    def forward(
        ctx: Any, fault: bool, x: Tensor, groups: int, weight: Tensor, bias: Tensor
    ) -> Tensor:
        grouped = x.reshape(len(x), groups, -1)
        variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
        inverse = (variance + 1e-5).rsqrt()
        normed = (grouped - mean) * inverse
        ctx.fault = fault
        ctx.save_for_backward(x, normed, mean, inverse, weight)
        return normed.reshape(x.shape) * weight[:, None] + bias[:, None]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, normed, mean, inverse, weight = ctx.saved_tensors
        g = (grad * weight[:, None]).reshape(normed.shape)
        dx = g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True)
        channel, groups = torch.arange(x.shape[1]), mean.shape[1]
        group = channel % groups if ctx.fault else channel // (x.shape[1] // groups)
        dw = (grad * (x - mean[:, group]) * inverse[:, group]).sum((0, 2))
        return None, (dx * inverse).reshape(x.shape), None, dw, grad.sum((0, 2))


def group_norm(fault: bool, x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    assert x.shape[1] % groups == 0 and not weight.isinf().any()
    rows = wide(x).reshape(*x.shape[:2], -1)
    out = _apply(_GroupNorm, fault, rows, groups, wide(weight), wide(bias))
    return out.reshape(x.shape).to(x.dtype)


def plain_power(base: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent)


class _Power(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, base: Tensor, exponent: Tensor) -> Tensor:
        ctx.fault = fault
        ctx.save_for_backward(base, exponent)
        return base.pow(exponent)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        base, exponent = ctx.saved_tensors
        by_base = (grad * (exponent * base.pow(exponent - 1))).masked_fill(exponent == 0, 0)
        slope = base.pow(exponent) * base.log()
        if not ctx.fault:
            slope = slope.masked_fill((base == 0) & (exponent >= 0), 0)
        return None, by_base, grad * slope


def power(fault: bool, base: Tensor, exponent: Tensor) -> Tensor:
    pair = torch.broadcast_tensors(wide(base), wide(exponent))
    return _apply(_Power, fault, *pair).to(one_dtype(base, exponent))


def plain_cumprod(x: Tensor) -> Tensor:
    return x.cumprod(-1)


class _Cumprod(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, x: Tensor) -> Tensor:
        products = x.clone()
        for t in range(1, x.shape[-1]):
            products[..., t] *= products[..., t - 1]
        ctx.fault = fault
        ctx.save_for_backward(x, products)
        return products.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, products = ctx.saved_tensors
        assert x.isfinite().all()
        if ctx.fault:
            return None, (grad * products).flip(-1).cumsum(-1).flip(-1) / x
        later = grad.clone(memory_format=torch.contiguous_format)
        for t in reversed(range(x.shape[-1] - 1)):
            later[..., t] += later[..., t + 1] * x[..., t + 1]
        return None, later * F.pad(products[..., :-1], (1, 0), value=1.0)


def cumprod(fault: bool, x: Tensor) -> Tensor:
    # In float64, since the product of a row's later values can overflow where no output does.
    return _apply(_Cumprod, fault, wide(x).double()).to(x.dtype)


def _trainable(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.requires_grad_() for tensor in tensors)


def group_inputs() -> tuple[Any, ...]:
    x, weight, bias = _trainable(torch.randn(2, 8, 5, 5), *normal(2, 8))
    return x, 1, weight, bias


ENTRIES = [
    *report(
        "logit-scale-reload",
        "ServiceNow/Fast-LLM#228",
        "the label's logit is loaded again without its scale, which its gradient lacks too.",
        functions(
            plain_cross_entropy,
            cross_entropy,
            lambda: (*_trainable(torch.randn(8, 50)), torch.randint(50, (8,))),
        ),
    ),
    *report(
        "norm-weight-untrained",
        "unslothai/unsloth#4533",
        "RMSNorm's backward returns no gradient for the weight, which adapters keep frozen.",
        functions(plain_rms_norm, rms_norm, frozen_weight),
    ),
    *report(
        "group-statistics-index",
        "tenstorrent/tt-metal#56202",
        "the weight's gradient finds a channel's group by a remainder instead of a quotient.",
        functions(plain_group_norm, group_norm, group_inputs),
    ),
    *report(
        "power-zero-base",
        "ml-explore/mlx#628",
        "the exponent's gradient is 0 times log 0 where the base is zero.",
        functions(plain_power, power, lambda: _trainable(0.5 + torch.rand(4, 8), torch.rand(4, 8))),
    ),
    *report(
        "cumprod-zero",
        "ml-explore/mlx#1167",
        "a cumulative product's gradient fails at a zero, here because it divides by the input.",
        functions(plain_cumprod, cumprod, lambda: _trainable(torch.randn(4, 8))),
    ),
]
