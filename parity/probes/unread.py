"""The probe of memory that the reference never reads. In use it holds whatever was there before."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.probes.behaviour import outputs_of
from parity.probes.validity import read_as_given
from parity.sides.spread import is_unchanged

_CACHE = re.compile(r"cache|buffer|pool|pages|blocks", re.IGNORECASE)
# In each format of one byte that has a NaN, but for the `fnuz` ones, which have it at 128.
_NAN_BYTE = 255


def _spare(name: str, read: Tensor) -> Tensor | None:
    """Whole rows that are not read. The rows of a table, and the matrices of experts, hold real
    values even where no index names them, so a sound kernel may multiply them by 0."""
    if not read.ndim or not read.any():
        return ~read
    rows = ~read.any(-1, keepdim=True).expand(read.shape)
    if read.ndim < 3:
        return None
    in_use = read.flatten(1).any(1).view(-1, *[1] * (read.ndim - 1))
    return rows if _CACHE.search(name) or (rows & in_use).any() else None


def unread(pair: Pair) -> Iterator[Trial]:
    example, values = pair.example, dict[str, Tensor]()
    before = pair.original.reference.result(False).outputs
    for name, read in pair.once(read_as_given).items():
        if (spare := _spare(name, read)) is None or not spare.any():
            continue
        tensor, stored = example.tensors()[name].detach(), example.stored_as.get(name, "")
        fill = torch.nan if not stored else 128 if "fnuz" in stored else _NAN_BYTE
        filled = {name: tensor.clone().masked_fill_(spare.to(tensor.device), fill)}
        # NumPy and kernels read without an operator.
        after = outputs_of(pair.reference, example.with_values(filled))
        if is_unchanged(pair.reference, example, before, after):
            values |= filled
    if not values:
        raise NotApplicable("the reference reads all of its inputs")
    label = f"NaN in the part of {' and '.join(values)} that the reference does not read"
    yield Trial(
        example=example.with_values(values), label=label, trigger=f"with {label}", gradients=False
    )
