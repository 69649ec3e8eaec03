"""torch's own fusions, memory formats, compiler and export."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.field.entries import Sides
from benchmarks.field.libraries.building import (
    BFLOAT16,
    FLOAT32,
    FORWARD_ONLY,
    entries,
    prepared,
    randn,
    with_weights_of,
)


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)
    )


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _conv_norm(channels, channels)
        self.second = _conv_norm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv_norm(3, 16)
        self.stages = nn.Sequential(
            ResidualBlock(16), _conv_norm(16, 32, stride=2), nn.ReLU(), ResidualBlock(32)
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.stages(F.max_pool2d(F.relu(self.stem(x)), 2))
        logits: Tensor = self.head(features.mean((2, 3)))
        return logits


def _fuse_conv_bn(dtype: torch.dtype) -> Sides:
    reference = prepared(_conv_norm(16, 32), dtype)
    candidate = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference)).eval()
    return Sides(reference, candidate, (randn(2, 16, 16, 16, dtype=dtype),))


def _fx_fusion(dtype: torch.dtype) -> Sides:
    from torch.fx.experimental.optimization import fuse

    reference = prepared(ResNet(), dtype)
    return Sides(reference, fuse(reference).eval(), (randn(4, 3, 32, 32, dtype=dtype),))


def _channels_last(dtype: torch.dtype, mode: str = "eval") -> Sides:
    reference = prepared(ResNet(), dtype)
    candidate = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    args = (randn(4, 3, 32, 32, dtype=dtype),)
    return Sides(reference, candidate, args, options={"mode": mode})


class SplitConv(nn.Conv2d):
    """Adds up the convolutions of two halves of the input channels, as two devices would."""

    def forward(self, input: Tensor) -> Tensor:
        inputs, weights = input.chunk(2, dim=1), self.weight.chunk(2, dim=1)
        first = F.conv2d(inputs[0], weights[0], self.bias, padding=self.padding)
        return first + F.conv2d(inputs[1], weights[1], padding=self.padding)


def _split_convolution(dtype: torch.dtype) -> Sides:
    """Of six million activations, rounding can put one on the other side of a kink of ReLU6."""

    def block(convolution: type[nn.Conv2d]) -> nn.Module:
        return nn.Sequential(convolution(24, 192, 3, padding=1), nn.ReLU6(), nn.Conv2d(192, 24, 1))

    reference = prepared(block(nn.Conv2d), dtype)
    candidate = with_weights_of(reference, block(SplitConv))
    return Sides(reference, candidate, (6 * randn(8, 24, 64, 64, dtype=dtype),))


def _encoder_layer(dtype: torch.dtype) -> Any:
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, activation="gelu", batch_first=True)
    return prepared(layer, dtype)


class GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(64, 352)
        self.down = nn.Linear(176, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        output: Tensor = self.norm(x + self.down(F.silu(gate) * value))
        return output


def _compile(dtype: torch.dtype) -> Sides:
    reference = prepared(GatedBlock(), dtype)
    candidate = torch.compile(copy.deepcopy(reference))
    return Sides(reference, candidate, (randn(2, 24, 64, dtype=dtype),))


class MiscompiledBlock(GatedBlock):
    """Stands for a wrong compiler rewrite: it is right whenever it runs uncompiled."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        gate = gate * torch.sigmoid(gate * (1.1 if torch.compiler.is_compiling() else 1.0))
        output: Tensor = self.norm(x + self.down(gate * value))
        return output


def _miscompile(dtype: torch.dtype) -> Sides:
    sides, candidate = _compile(dtype), prepared(MiscompiledBlock(), dtype)
    assert isinstance(sides.reference, nn.Module)
    candidate.load_state_dict(sides.reference.state_dict())
    return Sides(sides.reference, torch.compile(candidate), sides.args)


def _export(dtype: torch.dtype) -> Sides:
    reference = _encoder_layer(dtype)
    args = (randn(2, 24, 64, dtype=dtype),)
    program = torch.export.export(copy.deepcopy(reference), args).run_decompositions()
    return Sides(reference, program.module(), args)


class EncoderPath(nn.Module):
    """Runs an encoder layer with torch's fused inference path on or off."""

    def __init__(self, layer: nn.Module, *, fast: bool) -> None:
        super().__init__()
        self.layer = layer
        self.fast = fast

    def forward(self, x: Tensor) -> Tensor:
        previous = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(self.fast)
        try:
            # The fused path is taken only when no gradient is wanted.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.fast):
                output: Tensor = self.layer(x)
        finally:
            torch.backends.mha.set_fastpath_enabled(previous)
        return output


def _encoder_fast_path(dtype: torch.dtype) -> Sides:
    layer = _encoder_layer(dtype)
    reference = EncoderPath(layer, fast=False).eval()
    candidate = EncoderPath(copy.deepcopy(layer), fast=True).eval()
    return Sides(reference, candidate, (randn(2, 24, 64, dtype=dtype),), options=FORWARD_ONLY)


ENTRIES = (
    *entries("fuse-conv-bn", "Batch norm folded in.", _fuse_conv_bn, FLOAT32, BFLOAT16),
    *entries("fx-fusion", "A ResNet's batch norms folded by torch.fx.", _fx_fusion, FLOAT32),
    *entries("channels-last", "A ResNet in channels_last.", _channels_last, FLOAT32),
    *entries(
        "channels-last-train",
        "A ResNet in channels_last, with batch statistics.",
        partial(_channels_last, mode="train"),
        FLOAT32,
    ),
    *entries("split-convolution", "Split by channels, before ReLU6.", _split_convolution, FLOAT32),
    *entries("compile", "A gated MLP and its norm under Inductor.", _compile, FLOAT32, BFLOAT16),
    *entries(
        "miscompiled",
        "Its gate is too steep, only when compiled.",
        _miscompile,
        FLOAT32,
        BFLOAT16,
        fault=True,
    ),
    *entries("export", "An encoder layer, exported and decomposed.", _export, FLOAT32),
    *entries("encoder-fast-path", "torch's fused encoder layer.", _encoder_fast_path, FLOAT32),
)
