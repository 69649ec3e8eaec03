"""Recognises mask fill: the large negative number that marks a hidden attention score."""

import torch
from torch import Tensor

#: At or below this, a score is masked. The mildest fill in use is -1000, to which a score is added.
MASKED = -900.0
# Fill is one number, to within what it was added to, and is far larger than the real values.
_SAME_WITHIN, _TIMES_LARGER = 0.02, 64.0


def mask_fill(values: Tensor) -> Tensor:
    """Where a tensor of unknown meaning holds finite mask fill. Activations can be below `MASKED`
    too, but they are not all one number that stands far apart from the rest."""
    finite = values.nan_to_num(0, 0, 0)
    lowest = float(finite.min())
    if lowest <= MASKED:
        fill = finite <= lowest * (1 - _SAME_WITHIN)
        if float(finite.masked_fill(fill, 0).abs().max()) * _TIMES_LARGER <= -lowest:
            return fill
    return torch.zeros_like(values, dtype=torch.bool)
