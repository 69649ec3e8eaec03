"""Small models whose modules can be swapped for kernels that take one dtype and hide their work."""

import copy
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.field.kernels import Kernel
from parity.sides.torch.internals import without_modes


@contextmanager
def native_code():
    """No dispatch mode sees inside, as with a Triton or CUDA kernel."""
    with without_modes():
        yield


def rms_norm(x, weight, count=None):
    squares = x.square().sum(-1, keepdim=True) / (count or x.shape[-1])
    return x * torch.rsqrt(squares + 1e-6) * weight


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 4)

    def forward(self, x):
        return rms_norm(x.float(), 1).to(x.dtype) * self.weight


class NormKernel(nn.Module):
    def __init__(self, norm, function=rms_norm, backward_of=None):
        super().__init__()
        self.weight, self.kernel = norm.weight, Kernel(function, backward_of)

    def forward(self, x):
        return self.kernel(x, self.weight)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = Norm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


def deep(layers=12, width=64, dtype=torch.bfloat16, seed=0):
    """A reference, a copy of it, and an input."""
    torch.manual_seed(seed)
    reference = nn.Sequential(*(Block(width) for _ in range(layers))).to(dtype)
    return reference, copy.deepcopy(reference), torch.randn(2, 24, width).to(dtype)


def only(dtype, module):
    """`module`, of which no part takes any other dtype."""

    def refuse(_, args):
        if args[0].is_floating_point() and args[0].dtype != dtype:
            raise TypeError(f"{dtype} only")

    for part in module.modules():
        part.register_forward_pre_hook(refuse)
    return module


def resnet():
    def unit(given):
        return nn.Sequential(nn.Conv2d(given, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16))

    net = nn.Sequential(
        unit(3), nn.ReLU(), nn.MaxPool2d(2), unit(16), nn.ReLU(), unit(16), nn.ReLU()
    )
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)])
    for _ in range(20):
        net(torch.randn(4, 3, 16, 16) + 0.5)
    return net.eval()
