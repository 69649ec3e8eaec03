"""A state-space model and its kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array
from .launching import Single, run
from .models import RMSNorm, wide
from .planting import Hosted, planted, rewritten

WIDTH = 32
TAPS = 4


class CausalConv(nn.Conv1d):
    def __init__(self) -> None:
        super().__init__(WIDTH, WIDTH, TAPS, groups=WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(wide(x).mT, (TAPS - 1, 0))
        return F.conv1d(padded, wide(self.weight), groups=WIDTH).mT.to(x).contiguous()


class Scan(nn.Module):
    def forward(self, decay: Tensor, drive: Tensor) -> Tensor:
        state = torch.zeros_like(wide(drive[:, 0]))
        states = []
        for a, u in zip(wide(decay).unbind(1), wide(drive).unbind(1), strict=True):
            state = a * state + u
            states.append(state)
        return torch.stack(states, 1).to(drive)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = RMSNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.conv = CausalConv()
        self.scan = Scan()
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        drive, decay, gate = self.project(self.norm(x)).chunk(3, -1)
        states = self.scan((decay + 2).sigmoid(), self.conv(drive))
        out: Tensor = x + self.out(states * F.silu(gate))
        return out


class StateSpace(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.layers(x)
        return out


def state_space(dtype: torch.dtype) -> Hosted:
    return StateSpace().to(dtype), (torch.randn(2, 16, WIDTH).to(dtype),)


def _later(x: Array, steps: int) -> Array:
    return np.pad(x, ((0, 0), (steps, 0), (0, 0)))[:, : x.shape[1]]


def _doubling_scan(decay: Array, drive: Array) -> Array:
    a, h = decay.copy(), drive.copy()
    step = 1
    while step < h.shape[1]:
        h[:, step:] += a[:, step:] * h[:, :-step]
        a[:, step:] = a[:, step:] * a[:, :-step]
        step *= 2
    return h


class FusedScan(Scan):
    def carried(self, length: int) -> Array:
        return np.ones(length, bool)

    def previous(self, states: Array) -> Array:
        return _later(states, 1)

    def kernel(self, decay: Array, drive: Array) -> Single:
        carried = self.carried(drive.shape[1])[:, None]
        states = _doubling_scan(decay * carried, drive)

        def backward(dy: Array) -> Sequence[Array]:
            dh = _doubling_scan(_later((decay * carried)[:, ::-1], 1), dy[:, ::-1])[:, ::-1]
            return dh * self.previous(states) * carried, dh

        return states, backward

    def forward(self, decay: Tensor, drive: Tensor) -> Tensor:
        return run(self.kernel, torch.float16, decay, drive)


class ChunkLocalScan(FusedScan):
    def carried(self, length: int) -> Array:
        inside: Array = np.arange(length) % 64 != 0
        return inside


class UnshiftedScan(FusedScan):
    def previous(self, states: Array) -> Array:
        return states


class FusedConv(CausalConv):
    lags = (3, 2, 1, 0)

    def kernel(self, x: Array, weight: Array) -> Single:
        def convolve(t: Array) -> Array:
            terms = [_later(t, lag) * weight[:, 0, tap] for tap, lag in enumerate(self.lags)]
            total: Array = np.sum(terms, 0)
            return total

        def backward(dy: Array) -> Sequence[Array]:
            taps = [(dy * _later(x, lag)).sum((0, 1)) for lag in self.lags]
            return convolve(dy[:, ::-1])[:, ::-1], np.stack(taps, -1)[:, None]

        return convolve(x), backward

    def forward(self, x: Tensor) -> Tensor:
        return run(self.kernel, torch.bfloat16, x, self.weight).mT.contiguous().mT


class FlippedConv(FusedConv):
    lags = (0, 1, 2, 3)


ENTRIES = (
    planted(
        "state-lost-between-chunks",
        "The scan restarts from a zero state at each chunk of 64 steps, so it is wrong for "
        "lengths above 64.",
        partial(state_space, torch.float16),
        "layers.1.scan",
        ChunkLocalScan,
        FusedScan,
    ),
    planted(
        "decay-gradient-off-by-one",
        "The scan's backward pass takes the decay's gradient from the current state instead of "
        "the previous one.",
        partial(state_space, torch.float16),
        "layers.0.scan",
        UnshiftedScan,
        FusedScan,
    ),
    planted(
        "taps-reversed",
        "The causal convolution applies its taps in reverse order.",
        partial(state_space, torch.bfloat16),
        "layers.1.conv",
        FlippedConv,
        FusedConv,
    ),
    rewritten(
        "scan-by-doubling",
        "The scan combines steps by recursive doubling instead of one after another.",
        partial(state_space, torch.float16),
        Scan,
        FusedScan,
    ),
    rewritten(
        "conv-returns-transposed",
        "The causal convolution sums shifted copies and returns a channel-major tensor.",
        partial(state_space, torch.bfloat16),
        CausalConv,
        FusedConv,
    ),
)
