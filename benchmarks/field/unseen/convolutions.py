"""Folded batch norms and a depthwise causal convolution."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch, rows
from .recipes import BF16, FP16, Recipe, Variant, Workload, derived, fault, sound
from .scans import CausalConv, recurrent

CHANNELS = 24
TILE = 32


class ConvBlock(nn.Module):
    """A residual branch of norm, convolution, norm, SiLU and convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(CHANNELS, eps=1e-3)
        self.conv1 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(CHANNELS, eps=1e-3)
        self.conv2 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        nn.init.normal_(self.conv1.weight, std=0.02)
        for norm in (self.norm1, self.norm2):
            nn.init.normal_(norm.weight, mean=1.0, std=0.15)
            nn.init.normal_(norm.bias, std=0.2)
            norm.momentum = None

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv2(F.silu(self.norm2(self.conv1(self.norm1(x)))))
        return x + branch


def conv_net(depth: int) -> Workload:
    stem = nn.Conv2d(3, CHANNELS, 3, stride=2, padding=1)
    model = nn.Sequential(stem, *(ConvBlock() for _ in range(depth)), nn.Conv2d(CHANNELS, 10, 1))
    with torch.no_grad():
        # One batch in training mode gives the norms statistics that fit their inputs.
        model(torch.randn(8, 3, 32, 32))
    return Workload(model, (torch.randn(2, 3, 32, 32),))


def scale_and_shift(norm: nn.BatchNorm2d, eps: float) -> tuple[Tensor, Tensor]:
    state = {name: value.float() for name, value in norm.state_dict().items()}
    scale = state["weight"] * torch.rsqrt(state["running_var"] + eps)
    return scale, state["bias"] - state["running_mean"] * scale


class FoldedBlock(nn.Module):
    """Folds the second norm into the convolution before it."""

    def __init__(self, old: ConvBlock, variant: Variant) -> None:
        super().__init__()
        eps = 1e-5 if variant.flaw == "batch-norm-folded-with-default-epsilon" else old.norm2.eps
        scale, bias = scale_and_shift(old.norm2, eps)
        weight = old.conv1.weight.float() * scale[:, None, None, None]
        self.norm1: nn.Module = old.norm1
        if variant.flaw == "batch-norm-folded-through-zero-padding":
            scale, shift = scale_and_shift(old.norm1, old.norm1.eps)
            bias = bias + weight.sum((2, 3)) @ shift
            weight = weight * scale[:, None, None]
            self.norm1 = nn.Identity()
        self.folded_weight = derived(weight, variant.dtype)
        self.folded_bias = derived(bias, variant.dtype)
        self.conv2 = old.conv2

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.conv2d(self.norm1(x), self.folded_weight, self.folded_bias, padding=1)
        branch: Tensor = self.conv2(F.silu(hidden))
        return x + branch


class CausalConvKernel(nn.Module):
    """Works on channels-last input, a tile of time steps at a time."""

    def __init__(self, old: CausalConv, variant: Variant) -> None:
        super().__init__()
        self.weight, self.bias, self.variant = old.weight, old.bias, variant

    def kernel(self, x: Array, weight: Array, bias: Array) -> Result:
        length, halo = x.shape[1], weight.shape[-1] - 1
        padded = np.pad(x, ((0, 0), (halo, 0), (0, 0)))
        out = np.zeros_like(x) + bias
        for start in range(0, length, TILE):
            steps = min(TILE, length - start)
            tile = padded[:, start : start + steps + halo].copy()
            if self.variant.flaw == "causal-conv-halo-one-step-short":
                tile[:, 0] = 0
            for tap in range(halo + 1):
                out[:, start : start + steps] += tile[:, tap : tap + steps] * weight[:, 0, tap]

        def backward(grad: Array) -> tuple[Array, ...]:
            dpadded, dweight = np.zeros_like(padded), np.zeros_like(weight)
            for tap in range(halo + 1):
                dpadded[:, tap : tap + length] += grad * weight[:, 0, tap]
                dweight[:, 0, tap] = rows(grad * padded[:, tap : tap + length]).sum(0)
            return dpadded[:, halo:], dweight, rows(grad).sum(0)

        return (out,), backward

    def forward(self, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, x, self.weight, self.bias)[0]


ENTRIES = (
    fault(
        "batch-norm-folded-with-default-epsilon",
        "One batch norm is folded with an epsilon of 1e-5 instead of its own 1e-3.",
        Recipe(partial(conv_net, 4), ConvBlock, FoldedBlock),
        FP16,
        "2.norm2",
    ),
    fault(
        "batch-norm-folded-through-zero-padding",
        "One norm is folded into the padded convolution after it, which shifts the border.",
        Recipe(partial(conv_net, 6), ConvBlock, FoldedBlock),
        BF16,
        "4",
    ),
    fault(
        "causal-conv-halo-one-step-short",
        "One layer's tiles load two earlier steps where its four taps need three.",
        Recipe(partial(recurrent, 4), CausalConv, CausalConvKernel),
        BF16,
        "layers.1.conv",
    ),
    sound(
        "batch-norm-folded-into-convolution",
        "Each batch norm that follows a convolution is folded into it.",
        Recipe(partial(conv_net, 6), ConvBlock, FoldedBlock),
        BF16,
    ),
    sound(
        "causal-conv-kernel",
        "A tiled, channels-last depthwise convolution in all four layers.",
        Recipe(partial(recurrent, 4), CausalConv, CausalConvKernel),
        FP16,
    ),
)
