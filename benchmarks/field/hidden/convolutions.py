"""A convolutional network and its kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array
from .launching import Single, run
from .models import wide
from .planting import Hosted, planted, rewritten

CHANNELS = 32
Norm = Callable[[int], nn.Module]


class Squeeze(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class Block(nn.Module):
    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, CHANNELS, 3, padding=1, bias=False)
        self.norm = norm(CHANNELS)
        self.act = nn.SiLU()
        self.squeeze = Squeeze()
        self.excite = nn.Linear(CHANNELS, CHANNELS)
        self.pool = nn.AvgPool2d(3, 2, 1, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.norm(self.conv(x)))
        out: Tensor = self.pool(x * self.excite(self.squeeze(x)).sigmoid()[..., None, None])
        return out


class ConvNet(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.blocks = nn.Sequential(Block(4, norm), Block(CHANNELS, norm))

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.blocks(images)
        return features


def conv_net(dtype: torch.dtype = torch.float32, norm: Norm = nn.BatchNorm2d) -> Hosted:
    return ConvNet(norm).to(dtype), (torch.randn(2, 4, 8, 8).to(dtype),)


class SquareSqueeze(Squeeze):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum((2, 3)) / (x.shape[3] * x.shape[3])


class BoxPool(nn.AvgPool2d):
    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2)


class SampleGroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(len(x), self.num_groups, -1)
        variance, mean = torch.var_mean(groups, -1, keepdim=True)
        unit = ((groups - mean) * (variance + self.eps).rsqrt()).reshape(x.shape)
        return unit * self.weight[:, None, None] + self.bias[:, None, None]


class FoldedBatchNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(x)
        scale = self.weight * (wide(self.running_var) + self.eps).rsqrt()
        centred = wide(x).permute(0, 2, 3, 1) - self.running_mean
        return (centred * scale + self.bias).permute(0, 3, 1, 2).to(x)


class FusedBatchNorm(nn.BatchNorm2d):
    def shift(self, mean: Array, rstd: Array) -> Array:
        out: Array = mean * rstd
        return out

    def kernel(self, x: Array, *per_channel: Array) -> Single:
        weight, bias, mean, variance = (t[:, None, None] for t in per_channel)
        rstd = 1 / np.sqrt(variance + self.eps)
        unit = x * rstd - self.shift(mean, rstd)

        def backward(dy: Array) -> Sequence[Array]:
            axes, none = (0, 2, 3), np.zeros(len(weight))
            return dy * weight * rstd, (dy * unit).sum(axes), dy.sum(axes), none, none

        return unit * weight + bias, backward

    def forward(self, x: Tensor) -> Tensor:
        if self.training or self.running_mean is None or self.running_var is None:
            return super().forward(x)
        statistics = self.running_mean, self.running_var
        return run(self.kernel, torch.float16, x, self.weight, self.bias, *statistics)


class UnscaledShiftBatchNorm(FusedBatchNorm):
    def shift(self, mean: Array, rstd: Array) -> Array:
        return mean


class PatchConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        out = F.unfold(x, 3, padding=1).mT @ self.weight.flatten(1).T
        return out.reshape(len(x), *x.shape[2:], self.out_channels).permute(0, 3, 1, 2)


ENTRIES = (
    planted(
        "image-assumed-square",
        "The spatial mean divides by the width squared, which is wrong when height and width "
        "differ.",
        conv_net,
        "blocks.0.squeeze",
        SquareSqueeze,
    ),
    planted(
        "running-mean-not-scaled",
        "Batch norm in eval mode subtracts the running mean after dividing by the deviation, "
        "which shows only once the running mean has left 0 and the running variance has left 1.",
        partial(conv_net, torch.float16),
        "blocks.1.norm",
        UnscaledShiftBatchNorm,
        FusedBatchNorm,
    ),
    planted(
        "pool-counts-padding",
        "Average pooling counts the zero padding in its divisor, so border outputs are too small.",
        partial(conv_net, torch.bfloat16),
        "blocks.0.pool",
        BoxPool,
    ),
    planted(
        "unbiased-group-variance",
        "Group norm divides the sum of squares by n - 1 instead of n.",
        partial(conv_net, norm=partial(nn.GroupNorm, 8)),
        "blocks.1.norm",
        SampleGroupNorm,
    ),
    rewritten(
        "batch-norm-folded",
        "Batch norm folds its weight into the running deviation in eval mode only.",
        conv_net,
        nn.BatchNorm2d,
        FoldedBatchNorm,
    ),
    rewritten(
        "conv-as-matmul",
        "The convolution multiplies unfolded patches and returns a channels-last tensor.",
        conv_net,
        nn.Conv2d,
        PatchConv,
    ),
)
