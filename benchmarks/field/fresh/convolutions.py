"""Convolutions, pooling and the other layers of an image classifier."""

from collections import OrderedDict

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .build import BF16, FP16, by_pointer, fault, fused, linear, load, sound, swapped


class GlobalPool(nn.Module):
    def forward(self, x):
        return x.mean((-2, -1))


def _stage(inputs, outputs, pool):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect", bias=False)
    return nn.Sequential(
        OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), act=nn.GELU(), pool=pool)
    )


def classifier():
    layers = OrderedDict(
        stem=_stage(3, 8, nn.MaxPool2d(3, 2, 1)),
        body=_stage(8, 16, nn.AvgPool2d(2, ceil_mode=True)),
        pool=GlobalPool(),
        head=linear(16, 10),
    )
    return nn.Sequential(layers), (torch.randn(2, 3, 16, 16),)


class ZeroPadded(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class Im2Col(nn.Conv2d):
    def forward(self, x):
        columns = functional.unfold(functional.pad(x, (1, 1, 1, 1), "reflect"), 3)
        return (self.weight.flatten(1) @ columns).unflatten(-1, x.shape[-2:])


class BiasedRunningVariance(nn.BatchNorm2d):
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        with torch.no_grad():
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance, self.momentum)
            self.num_batches_tracked += 1
        return functional.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)


class QuickGELU(nn.GELU):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class FixedDivisor(nn.AvgPool2d):
    def forward(self, x):
        x = functional.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2))
        rows = x[..., 0::2, :] + x[..., 1::2, :]
        return (rows[..., 0::2] + rows[..., 1::2]) / 4


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, atomic):
        out, index = functional.max_pool2d(*load(x), 3, 2, 1, return_indices=True)
        ctx.save_for_backward(index)
        ctx.shape, ctx.atomic = x.shape, atomic
        return out.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (index,), (grad,) = ctx.saved_tensors, load(grad)
        planes = grad.new_zeros(ctx.shape).flatten(-2)
        store = planes.scatter_add if ctx.atomic else planes.scatter
        return store(-1, index.flatten(-2), grad.flatten(-2)).reshape(ctx.shape), None


class AtomicMaxPool(nn.MaxPool2d):
    def forward(self, x):
        return MaxPool.apply(x, True)


class StoringMaxPool(nn.MaxPool2d):
    def forward(self, x):
        return MaxPool.apply(x, False)


class PlanarPool(GlobalPool):
    def forward(self, x):
        return fused(super().forward, by_pointer(x))


ENTRIES = [
    fault(
        "conv-drops-padding-mode",
        "The convolution pads with zeros where the layer asks for reflection.",
        swapped(classifier, "body.conv", ZeroPadded),
    ),
    fault(
        "batchnorm-biased-running-variance",
        "The running variance is updated with the biased estimate.",
        swapped(classifier, "body.norm", BiasedRunningVariance),
    ),
    fault(
        "quick-gelu-for-gelu",
        "The sigmoid approximation stands in for the exact GELU.",
        swapped(classifier, "stem.act", QuickGELU),
    ),
    fault(
        "avgpool-fixed-divisor",
        "The partial windows at the edge of an odd-sized map are still divided by four.",
        swapped(classifier, "body.pool", FixedDivisor),
    ),
    fault(
        "maxpool-backward-overwrites",
        "Overlapping windows that share a maximum overwrite its gradient rather than add to it.",
        swapped(classifier, "stem.pool", StoringMaxPool, FP16),
    ),
    fault(
        "global-pool-ignores-channels-last",
        "The kernel reads a channels-last map as if it were stored plane by plane.",
        swapped(classifier, "pool", PlanarPool, BF16),
    ),
    sound(
        "conv-as-im2col",
        "The convolution is a matrix product with unfolded patches.",
        swapped(classifier, "stem.conv", Im2Col),
    ),
    sound(
        "maxpool-kernel",
        "Max pooling that keeps its indices and adds gradients at them.",
        swapped(classifier, "stem.pool", AtomicMaxPool, FP16),
    ),
]
