"""Convolutions and pooling."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..entries import Sides
from ..unseen.opaque import Array, Result, rows
from .kernels import require, run, wide
from .reports import report, twins

CHANNELS = 8
DILATION = 2
BLOCKS = (16, 32)


class _Dilated(nn.Module):
    """Three taps a channel, on (batch, position, channel)."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, CHANNELS) / 3**0.5)

    def forward(self, x: Tensor) -> Tensor:
        taps = wide(self.weight).T[:, None]
        out = F.conv1d(wide(x).mT, taps, padding=DILATION, dilation=DILATION, groups=CHANNELS)
        return out.mT.to(x.dtype).contiguous()


class _TunedDilated(_Dilated):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty
        self.tuned: dict[int, int] = {}

    def _kernel(self, x: Array, weight: Array) -> Result:
        length = x.shape[1]
        padded = np.pad(x, [(0, 0), (DILATION, DILATION), (0, 0)])
        a, b, c = (padded[:, tap * DILATION :][:, :length] for tap in range(3))

        def backward(dy: Array) -> Sequence[Array]:
            def add_into(buffer: Array, block: int) -> None:
                for start in range(0, length, block):
                    part = dy[:, start : start + block]
                    for tap in range(3):
                        buffer[:, start + tap * DILATION :][:, : part.shape[1]] += (
                            part * weight[tap]
                        )

            dx = np.zeros_like(padded)
            if length not in self.tuned:
                for block in BLOCKS:
                    add_into(dx if self.faulty else np.zeros_like(dx), block)
                # The least waste stands in for the best timing, which would not repeat.
                self.tuned[length] = min(BLOCKS, key=lambda size: -length % size)
            add_into(dx, self.tuned[length])
            dweight = np.stack([rows(dy * tap).sum(0, dtype=np.float64) for tap in (a, b, c)])
            return dx[:, DILATION:-DILATION], dweight

        return [b * weight[1] + (a * weight[0] + c * weight[2])], backward

    def forward(self, x: Tensor) -> Tensor:
        require(x.dim() == 3 and x.shape[2] == CHANNELS, "a batch with channels last")
        return run(self._kernel, x, self.weight)


def _autotune_residue(faulty: bool) -> Sides:
    def model(conv: nn.Module) -> nn.Module:
        layers = OrderedDict(first=nn.Linear(16, CHANNELS), conv=conv, last=nn.Linear(CHANNELS, 16))
        return nn.Sequential(layers).bfloat16()

    return twins(model(_Dilated()), model(_TunedDilated(faulty)), torch.randn(2, 32, 16).bfloat16())


class _ConvNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)
        self.norm = nn.BatchNorm2d(CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(self.conv(x))
        return out


class _FoldedConvNorm(_ConvNorm):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def forward(self, x: Tensor) -> Tensor:
        bias, mean, var = self.conv.bias, self.norm.running_mean, self.norm.running_var
        if self.norm.training or bias is None or mean is None or var is None:
            return super().forward(x)
        scale = self.norm.weight / (wide(var) + self.norm.eps).sqrt()
        shift = bias - mean * scale if self.faulty else (wide(bias) - mean) * scale
        weight = (self.conv.weight * scale[:, None, None, None]).to(x.dtype)
        return F.conv2d(x, weight, (shift + self.norm.bias).to(x.dtype), padding=1, groups=CHANNELS)


def _folded_bias(faulty: bool) -> Sides:
    def model(block: nn.Module) -> nn.Module:
        layers = OrderedDict(block=block, act=nn.SiLU(), mix=nn.Conv2d(CHANNELS, CHANNELS, 1))
        return nn.Sequential(layers).eval()

    return twins(model(_ConvNorm()), model(_FoldedConvNorm(faulty)), torch.randn(2, CHANNELS, 8, 8))


class _PaddedPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2)


class _SeparablePool(nn.Module):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def forward(self, x: Tensor) -> Tensor:
        pad = int(self.faulty)
        if not self.faulty:
            x = F.pad(x, (1, 1, 1, 1))
        # Rows first, so that a tie goes to the same element as in a square window.
        across = F.max_pool2d(x, (1, 3), (1, 2), (0, pad))
        return F.max_pool2d(across, (3, 1), (2, 1), (pad, 0))


def _pad_into_pool(faulty: bool) -> Sides:
    def model(pool: nn.Module) -> nn.Module:
        stem, mix = nn.Conv2d(4, CHANNELS, 3, padding=1), nn.Conv2d(CHANNELS, CHANNELS, 1)
        return nn.Sequential(OrderedDict(stem=stem, pool=pool, mix=mix))

    return twins(model(_PaddedPool()), model(_SeparablePool(faulty)), torch.randn(2, 4, 8, 8))


ENTRIES = (
    *report(
        "autotune-residue",
        _autotune_residue,
        source="jmschrei/cherimoya#50",
        fault="the autotuner's trial launches add into the input gradient's buffer, so only the "
        "first backward pass at each sequence length is wrong.",
        repair="the autotuner's trial launches add into scratch buffers.",
        module="conv",
    ),
    *report(
        "folded-bias-unscaled",
        _folded_bias,
        source="Tencent/ncnn#1339",
        fault="folding a batch norm into a convolution leaves the convolution's bias unscaled, "
        "which changes the gradient of the norm's weight, and the output once that weight or the "
        "running variance is not 1.",
        repair="folding the batch norm scales the convolution's bias too.",
        module="block",
    ),
    *report(
        "pad-folded-into-pool",
        _pad_into_pool,
        source="onnx/optimizer#318",
        fault="zero padding is folded into a max pool, which pads with -inf, so a window on the "
        "border is wrong when all its real values are negative.",
        repair="the separable max pool keeps the explicit zero padding.",
        module="pool",
    ),
)
