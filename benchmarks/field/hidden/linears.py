"""Projection kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array, rows
from .launching import Single, call, run
from .models import Head, decoder, wide
from .planting import Hosted, function, planted, rewritten

WIDTH = 64


class SmoothedLinear(nn.Linear):
    """Scales each input channel by a factor that calibration sets."""

    smoothing: Tensor

    def __init__(self) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        self.register_buffer("smoothing", torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(wide(x) * self.smoothing, wide(self.weight)).to(x)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = SmoothedLinear()
        self.act = nn.GELU()
        self.down = SmoothedLinear()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.down(self.act(self.up(x)))
        return out


class Stack(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer(), Layer())

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.layers(x)
        return out


def stack() -> Hosted:
    return Stack().bfloat16(), (torch.randn(16, WIDTH).bfloat16(),)


class FusedLinear(SmoothedLinear):
    def saved(self, x: Array, smoothed: Array) -> Array:
        return smoothed

    def kernel(self, x: Array, weight: Array, smoothing: Array) -> Single:
        smoothed = x * smoothing

        def backward(dy: Array) -> Sequence[Array]:
            dw = rows(dy).T @ rows(self.saved(x, smoothed))
            return dy @ weight * smoothing, dw, np.zeros_like(smoothing)

        return smoothed @ weight.T, backward

    def forward(self, x: Tensor) -> Tensor:
        return run(self.kernel, torch.bfloat16, x, self.weight, self.smoothing)


class RawInputLinear(FusedLinear):
    def saved(self, x: Array, smoothed: Array) -> Array:
        return x


class _WriteInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, workspace: Tensor) -> Tensor:
        return workspace.data.copy_(value)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


class StaticHead(Head):
    workspace: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        held = self.workspace
        wanted = logits.shape, logits.dtype, logits.device
        if held is None or (held.shape, held.dtype, held.device) != wanted:
            # An inference tensor could not be written to by a later call outside that mode.
            with torch.inference_mode(False):
                self.workspace = torch.zeros(logits.shape, dtype=logits.dtype, device=x.device)
        return call(_WriteInto, logits, self.workspace)


class CopyingHead(StaticHead):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).clone()


def project(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def split_project(x: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim != 2 or x.shape[-1] != weight.shape[1] or not x.is_floating_point():
        raise ValueError("expected floating-point rows and a matrix of the same width")
    left, right = (F.pad(wide(t), (0, -t.shape[-1] % 24)).split(24, -1) for t in (x, weight))
    partials = torch.stack([a @ b.T for a, b in zip(left, right, strict=True)])
    return partials.sum(0).to(x)


ENTRIES = (
    planted(
        "smoothing-missing-from-gradient",
        "The linear kernel computes its weight gradient from the unscaled input, which shows only "
        "once the smoothing buffer has left 1.",
        stack,
        "layers.1.down",
        RawInputLinear,
        FusedLinear,
    ),
    planted(
        "output-is-workspace",
        "The head returns its internal buffer, so the next call of the same shape overwrites the "
        "logits that an earlier call returned.",
        decoder,
        "head",
        StaticHead,
    ),
    rewritten(
        "workspace-copied-out",
        "The head writes into an internal buffer and returns a copy.",
        decoder,
        Head,
        CopyingHead,
    ),
    function(
        "split-k-padded",
        "The matmul pads its inner axis to blocks of 24 and adds the partial products in float32.",
        project,
        split_project,
        lambda: (torch.randn(16, 64).bfloat16(), torch.randn(32, 64).bfloat16()),
        fault=False,
    ),
)
