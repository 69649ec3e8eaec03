"""Rotary position kernels."""

from functools import partial

import torch
from torch import Tensor

from .models import Rotary, decoder, wide
from .planting import planted, rewritten

LARGEST_TABLE = 4096


class OffsetRotary(Rotary):
    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        steps = torch.arange(x.shape[2], device=x.device)
        return super().forward(x, positions[..., :1] + steps)


class GrowingRotary(Rotary):
    largest = 0.0

    def base(self, positions: Tensor) -> float:
        self.largest = max(self.largest, super().base(positions))
        return self.largest


class PairedRotary(Rotary):
    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        a, b = wide(x)[..., 0::2], wide(x)[..., 1::2]
        cos, sin = self.phases(positions.unsqueeze(-2), a.dtype)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x)


class TabledRotary(Rotary):
    table: tuple[Tensor, Tensor] | None = None

    def phases(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if (
            self.trained_length is not None
            or positions.is_floating_point()
            or not positions.numel()
            or int(positions.min()) < 0
            or int(positions.max()) >= LARGEST_TABLE
        ):
            return super().phases(positions, dtype)
        needed = int(positions.max()) + 1
        if (
            self.table is None
            or len(self.table[0]) < needed
            or (self.table[0].dtype, self.table[0].device) != (dtype, positions.device)
        ):
            self.table = super().phases(torch.arange(2 * needed, device=positions.device), dtype)
        cos, sin = self.table
        return cos[positions.long()], sin[positions.long()]


ENTRIES = (
    planted(
        "positions-assumed-consecutive",
        "The rotary kernel reads each row's first position and counts up from it, which is wrong "
        "when positions restart, repeat or skip.",
        decoder,
        "layers.1.attention.rotary",
        OffsetRotary,
    ),
    planted(
        "rotary-base-never-resets",
        "The rotary kernel keeps the largest dynamically scaled base it has used, so after one "
        "call with a position of 32 or more, shorter calls get the stretched frequencies.",
        partial(decoder, trained_length=32),
        "layers.0.attention.rotary",
        GrowingRotary,
    ),
    planted(
        "rotary-interleaved",
        "The rotary kernel rotates adjacent channel pairs instead of the first half of the head "
        "against the second.",
        partial(decoder, torch.bfloat16),
        "layers.0.attention.rotary",
        PairedRotary,
    ),
    rewritten(
        "rotary-table-grows",
        "The rotary kernel caches a table, grows it on demand, and computes positions outside its "
        "range directly.",
        decoder,
        Rotary,
        TabledRotary,
    ),
)
