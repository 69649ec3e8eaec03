"""fairseq's masks, in which True hides a key, and block layouts."""

import math

import torch
from torch import Tensor

from parity.core.errors import Refusal
from parity.models.fairseq_mha.settings import Config


def convert_mask(mask: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An attention mask for a fused kernel: additive, or flags in which True *keeps* a key.

    fairseq's `_mask_for_xformers` does the same, but takes only float32 and float16 as additive.
    As flags, any negative bias hides its key.
    """
    dtype = dtype or mask.dtype
    if mask.is_floating_point() and dtype.is_floating_point:
        return mask.to(dtype)
    hidden = mask < 0 if mask.is_floating_point() else mask != 0
    if dtype.is_floating_point:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(hidden, -math.inf)
    return (~hidden).to(dtype)


def block_layout(config: Config, queries: int, keys: int) -> Tensor:
    """Which blocks of scores exist, on the CPU. The last block of each axis may be short."""
    rows, columns = (math.ceil(length / config.block_size) for length in (queries, keys))
    if config.layout is None:
        return torch.ones(rows, columns, dtype=torch.bool)
    if isinstance(config.layout, str):
        row, column = torch.arange(rows)[:, None].clamp(max=columns - 1), torch.arange(columns)
        if config.layout == "local":
            return (row - column).abs() <= 1
        return (row == column) | (column % 4 == 0)
    grid = torch.tensor(config.layout, dtype=torch.bool)
    if rows > grid.shape[0] or columns > grid.shape[1]:
        covered = " x ".join(str(count * config.block_size) for count in grid.shape)
        raise Refusal(f"The layout covers {covered} positions, not {queries} x {keys}. Extend it.")
    return grid[:rows, :columns]


def outside_layout(config: Config, first: int, queries: int, keys: int) -> Tensor:
    """(queries, keys) flags that hide what the layout leaves out, for queries from `first` on."""
    rows = torch.arange(first, first + queries) // config.block_size
    columns = torch.arange(keys) // config.block_size
    return ~block_layout(config, first + queries, keys)[rows][:, columns]
