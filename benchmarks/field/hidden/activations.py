"""Elementwise kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array, rows, sigmoid
from .launching import Single, call, refuse_second_derivative, run
from .models import SwiGLU, decoder, encoder, wide
from .planting import function, planted, rewritten

CAP = 5.0


class FusedSwiGLU(SwiGLU):
    def slope(self, gate: Array, s: Array) -> Array:
        out: Array = s * (1 + gate * (1 - s))
        return out

    def kernel(self, gate: Array, up: Array) -> Single:
        s = sigmoid(gate)
        return gate * s * up, lambda dy: (dy * up * self.slope(gate, s), dy * gate * s)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return run(self.kernel, torch.bfloat16, gate, up)


class MissignedSwiGLU(FusedSwiGLU):
    def slope(self, gate: Array, s: Array) -> Array:
        out: Array = s * (1 + gate * (s - 1))
        return out


class _SavedSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, first_order_only: bool) -> Tensor:
        s = wide(gate).sigmoid()
        ctx.first_order_only = first_order_only
        ctx.save_for_backward(gate, up, s)
        return (gate * s * up).to(gate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.first_order_only:
            refuse_second_derivative()
        gate, up, s = ctx.saved_tensors
        return (s * (1 + gate * (1 - s)) * up * dy).to(gate), (s * gate * dy).to(up), None


class SavingSwiGLU(SwiGLU):
    first_order_only = False

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return call(_SavedSigmoid, gate, up, self.first_order_only)


class FirstOrderSwiGLU(SavingSwiGLU):
    first_order_only = True


class FastGELU(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


def soft_cap(x: Tensor) -> Tensor:
    return CAP * (x / CAP).tanh()


class _CapSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dy: Tensor, inner: float) -> Tensor:
        ctx.inner = inner
        ctx.save_for_backward(x, dy)
        return dy * (1 - (x / CAP).tanh().square())

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        x, dy = ctx.saved_tensors
        t = (x / CAP).tanh()
        slope = 1 - t.square()
        return -2 * t * slope * ctx.inner * dy * g, slope * g, None


class _Cap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: float) -> Tensor:
        ctx.inner = inner
        ctx.save_for_backward(x)
        return soft_cap(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return call(_CapSlope, ctx.saved_tensors[0], dy, ctx.inner), None


def fused_soft_cap(x: Tensor) -> Tensor:
    return call(_Cap, x, 1 / CAP)


def unchained_soft_cap(x: Tensor) -> Tensor:
    return call(_Cap, x, 1.0)


def squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


class _ReusedUpstream(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return squared_relu(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        refuse_second_derivative()
        return dy.contiguous().data.mul_(2 * ctx.saved_tensors[0].relu())


def thrifty_squared_relu(x: Tensor) -> Tensor:
    return call(_ReusedUpstream, x)


def bias_tanh(x: Tensor, bias: Tensor) -> Tensor:
    return (wide(x) + bias).tanh().to(x)


def _ignore_strides(dy: Tensor) -> Tensor:
    # Zeros stand for whatever lies past the end of the storage.
    stored = dy.untyped_storage().nbytes() // dy.element_size() - int(dy.storage_offset())
    flat = dy.as_strided((min(stored, dy.numel()),), (1,))
    return F.pad(flat, (0, dy.numel() - len(flat))).view(dy.shape)


def fused_bias_tanh(x: Tensor, bias: Tensor) -> Tensor:
    def kernel(x: Array, bias: Array) -> Single:
        y = np.tanh(x + bias)

        def backward(dy: Array) -> Sequence[Array]:
            dx = dy * (1 - y * y)
            return dx, rows(dx).sum(0)

        return y, backward

    out = run(kernel, torch.float16, x, bias)
    if out.requires_grad:
        out.register_hook(_ignore_strides)
    return out


ENTRIES = (
    planted(
        "silu-slope-sign",
        "SwiGLU's backward pass has s - 1 for 1 - s in the derivative of SiLU, so the gate's "
        "gradient is wrong.",
        partial(decoder, torch.bfloat16),
        "layers.0.act",
        MissignedSwiGLU,
        FusedSwiGLU,
    ),
    planted(
        "sigmoid-saved-as-constant",
        "SwiGLU's backward pass uses the saved sigmoid as a constant, so first derivatives are "
        "right and second derivatives are silently wrong.",
        partial(decoder, depth=3),
        "layers.2.act",
        SavingSwiGLU,
    ),
    planted(
        "gelu-approximated",
        "The activation is the tanh approximation of GELU instead of the exact form.",
        partial(encoder, depth=3),
        "layers.1.act",
        FastGELU,
    ),
    function(
        "double-backward-misses-factor",
        "The soft cap's double backward omits the chain rule's 1 / cap, so only the second "
        "derivative is wrong, by a factor of 5.",
        soft_cap,
        unchained_soft_cap,
        lambda: (torch.randn(16, 64),),
        fault=True,
    ),
    function(
        "upstream-overwritten",
        "The backward pass writes its result into a contiguous upstream gradient, which corrupts "
        "any other user of that gradient.",
        squared_relu,
        thrifty_squared_relu,
        lambda: (torch.randn(4, 8, 64).bfloat16(),),
        fault=True,
    ),
    function(
        "upstream-strides-ignored",
        "The backward pass reads the upstream gradient as contiguous, which is wrong when it is "
        "transposed, sliced or expanded.",
        bias_tanh,
        fused_bias_tanh,
        lambda: (torch.randn(16, 32).half(), torch.randn(32).half()),
        fault=True,
    ),
    rewritten(
        "swiglu-first-order-only",
        "SwiGLU saves its sigmoid and raises when asked for a second derivative.",
        decoder,
        SwiGLU,
        FirstOrderSwiGLU,
    ),
    function(
        "double-backward-written-out",
        "The soft cap has explicit first and second derivatives that recompute the tanh.",
        soft_cap,
        fused_soft_cap,
        lambda: (torch.randn(16, 64),),
        fault=False,
    ),
)
