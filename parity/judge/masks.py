"""Recognises mask fill: the large negative number that marks a hidden attention score."""

import torch
from torch import Tensor

from parity.judge.thresholds import FILL_SAME_WITHIN, FILL_TIMES_LARGER, MASKED


def mask_fill(values: Tensor) -> Tensor:
    """Where a tensor of unknown meaning holds finite mask fill. Activations can be below `MASKED`
    too, but they are not all one number that stands far apart from the rest."""
    finite = values.nan_to_num(0, 0, 0)
    lowest = float(finite.min())
    if lowest <= MASKED:
        fill = finite <= lowest * (1 - FILL_SAME_WITHIN)
        if float(finite.masked_fill(fill, 0).abs().max()) * FILL_TIMES_LARGER <= -lowest:
            return fill
    return torch.zeros_like(values, dtype=torch.bool)
