"""Activations and gated feed-forward layers."""

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ..entries import Sides
from .build import BF16, FP16, Case, by_pointer, fault, functions, fused, load, sound, swapped
from .decoder import MLP, SwiGLU, plain


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, product_rule):
        ctx.save_for_backward(gate, up)
        ctx.product_rule = product_rule
        wide_gate, wide_up = load(gate, up)
        return (functional.silu(wide_gate) * wide_up).to(gate.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, up, grad = load(*ctx.saved_tensors, grad)
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid)) if ctx.product_rule else sigmoid
        return grad * (up * slope), grad * (gate * sigmoid), None


class Kernel(SwiGLU):
    def forward(self, gate, up):
        return Gated.apply(gate, up, True)


class SigmoidSlope(SwiGLU):
    def forward(self, gate, up):
        return Gated.apply(gate, up, False)


class Merged(MLP):
    def forward(self, x):
        both = functional.linear(x, torch.cat([self.gate.weight, self.up.weight]))
        return self.down(self.act(*both.chunk(2, -1)))


def softplus(x):
    return functional.softplus(x)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stable):
        ctx.save_for_backward(x)
        (wide,) = load(x)
        out = wide.relu() + (-wide.abs()).exp().log1p() if stable else wide.exp().log1p()
        return out.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, grad = load(*ctx.saved_tensors, grad)
        return grad * x.sigmoid(), None


def geglu(gate, up):
    return functional.gelu(gate) * up


def geglu_by_pointer(gate, up):
    return fused(geglu, by_pointer(gate), by_pointer(up))


def softmax(x):
    return x.softmax(-1)


class SoftmaxInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, workspace):
        (wide,) = load(x)
        weights = wide.softmax(-1)
        ctx.save_for_backward(weights)
        key = (x.shape, x.dtype)
        if key not in workspace:
            workspace[key] = torch.empty(x.shape, dtype=x.dtype)
        return workspace[key].data.copy_(weights)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (weights,), (grad,) = ctx.saved_tensors, load(grad)
        return weights * (grad - (grad * weights).sum(-1, keepdim=True)), None


def softmax_with_workspace() -> Sides:
    workspace = {}
    return functions(softmax, lambda x: SoftmaxInto.apply(x, workspace), one, FP16).make()


def one():
    return (torch.randn(16, 48),)


def two():
    return torch.randn(16, 48), torch.randn(16, 48)


ENTRIES = [
    fault(
        "swiglu-backward-sigmoid-slope",
        "The backward pass takes the slope of SiLU to be the sigmoid, dropping its second term.",
        swapped(plain, "layers.0.mlp.act", SigmoidSlope, BF16),
    ),
    fault(
        "softplus-without-threshold",
        "The exponential has no threshold and overflows for inputs above 88.",
        functions(softplus, lambda x: Softplus.apply(x, False), one, BF16),
    ),
    fault(
        "geglu-ignores-strides",
        "The kernel reads its operands as contiguous whatever their strides.",
        functions(geglu, geglu_by_pointer, two, FP16),
    ),
    fault(
        "softmax-returns-workspace",
        "The output is a reused workspace, so the next call overwrites the previous result.",
        Case(softmax_with_workspace),
    ),
    sound(
        "swiglu-kernel",
        "A fused SwiGLU that recomputes the sigmoid in its backward pass.",
        swapped(plain, "layers.1.mlp.act", Kernel, FP16),
    ),
    sound(
        "softplus-kernel",
        "Softplus in a form whose exponential cannot overflow.",
        functions(softplus, lambda x: Softplus.apply(x, True), one, BF16),
    ),
    sound(
        "merged-gate-and-up",
        "The gate and up projections are one matrix product.",
        swapped(plain, "layers.0.mlp", Merged),
    ),
]
