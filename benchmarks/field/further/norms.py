"""Normalisation layers."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..entries import Sides
from ..unseen.opaque import Array, Result, rows
from .kernels import require, run, wide
from .reports import report, twins

WIDTH = 32
EPS = 1e-5


def _between_linears(norm: nn.Module) -> nn.Module:
    first = nn.Linear(WIDTH, WIDTH, bias=False)
    return nn.Sequential(OrderedDict(first=first, norm=norm, last=nn.Linear(WIDTH, 16)))


class _Rms(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        h = wide(x)
        return (h * (h.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weight).to(x.dtype)


class _BlockedRms(_Rms):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def _kernel(self, x: Array, weight: Array) -> Result:
        root = np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + EPS)
        unit = x / root

        def backward(dy: Array) -> Sequence[Array]:
            g, terms = dy * weight, rows(dy * unit)
            # Many narrow rows share a program.
            block = min(128, 1 << max(0, len(terms) // 1024 - 1).bit_length())
            partial_sums = np.add.reduceat(terms, np.arange(0, len(terms), block))
            if self.faulty:
                partial_sums = partial_sums[: len(terms) // block]
            dx = (g - unit * (g * unit).mean(-1, keepdims=True)) / root
            return dx, partial_sums.sum(0, dtype=np.float64)

        return [unit * weight], backward

    def forward(self, x: Tensor) -> Tensor:
        require(x.shape[-1:] == self.weight.shape, "one weight a feature")
        return run(self._kernel, x, self.weight)


def _last_block(faulty: bool) -> Sides:
    reference, candidate = _between_linears(_Rms()), _between_linears(_BlockedRms(faulty))
    return twins(reference.half(), candidate.half(), torch.randn(4, 16, WIDTH).half())


class _FusedBatchNorm(nn.BatchNorm1d):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, faulty: bool) -> None:
        super().__init__(WIDTH)
        self.faulty = faulty

    @torch.no_grad()
    def _track(self, mean: Tensor, var: Tensor, count: int) -> None:
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        estimate = var if self.faulty else var * (count / (count - 1))
        for running, value in ((self.running_mean, mean), (self.running_var, estimate)):
            running.copy_((1 - rate) * wide(running) + rate * value)

    def forward(self, input: Tensor) -> Tensor:
        require(input.dim() in (2, 3) and input.shape[1] == WIDTH, "channels on the second axis")
        h = wide(input).movedim(1, -1)
        if self.training:
            samples = h.reshape(-1, WIDTH)
            require(len(samples) > 1, "more than one value a channel")
            var, mean = torch.var_mean(samples, 0, correction=0)
            self._track(mean, var, len(samples))
        else:
            var, mean = wide(self.running_var), wide(self.running_mean)
        out = torch.addcmul(wide(self.bias), h - mean, self.weight / (var + self.eps).sqrt())
        return out.movedim(-1, 1).to(input.dtype)


def _running_variance(faulty: bool) -> Sides:
    reference = _between_linears(nn.BatchNorm1d(WIDTH))
    candidate = _between_linears(_FusedBatchNorm(faulty))
    return twins(reference, candidate, torch.randn(32, WIDTH), mode="train")


ENTRIES = (
    *report(
        "norm-drops-last-block",
        _last_block,
        source="BobMcDear/attorch#18",
        fault="an RMSNorm sizes its partial weight gradients by floor division, so it loses the "
        "last rows when there are over 2048 and their block (2 or more) does not divide them.",
        repair="the RMSNorm sums a partial weight gradient for every block of rows.",
        module="norm",
    ),
    *report(
        "running-variance-biased",
        _running_variance,
        source="tenstorrent/tt-metal#55438",
        fault="a batch norm tracks the biased variance, so training outputs agree while its "
        "running variance, and so evaluation after training on small batches, does not.",
        repair="the batch norm tracks the unbiased variance.",
        module="norm",
    ),
)
