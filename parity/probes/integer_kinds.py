"""Reads an unknown module's integer inputs: which are positions, indices, offsets or lengths."""

import re
from typing import Literal

import torch
from torch import Tensor

from parity.sides.example import Example
from parity.sides.torch.observers.usage import Usage

#: offsets: where each group starts, as in `cu_seqlens`. counts: the size of each group.
#: lengths: how much of each sample is not padding. indices: anything else, such as targets.
Kind = Literal["positions", "offsets", "counts", "lengths", "indices"]

_POSITIONS = re.compile(r"pos(ition)?s?(_|$)|timestep", re.IGNORECASE)
SIZE_NAMES = re.compile(r"len|size|count|split|num|per_", re.IGNORECASE)


def is_integer(name: str, tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
    # Bytes and 16-bit integers are quantised values.
    return plain and tensor.dtype in (torch.int32, torch.int64) and "mask" not in name.lower()


def _kind(name: str, tensor: Tensor, sizes: set[int], usage: Usage) -> Kind:
    values = torch.atleast_1d(tensor)
    if _POSITIONS.search(name):
        return "positions"
    if values.ndim == 1 and name not in usage.bounds and int(values.min()) >= 0:
        rising, named = bool((values.diff() >= 0).all()), bool(SIZE_NAMES.search(name))
        starts = len(values) > 1 and rising and int(values[0]) == 0
        if (starts and int(values[-1]) in sizes) or (rising and re.search("off|ptr|cu_", name)):
            return "offsets"
        if int(values.sum()) in sizes and (named or len(values) not in sizes):
            return "counts"
        if named and int(values.max()) <= max(sizes, default=0):
            return "lengths"
    counts_up = values.shape[-1] > 2 and bool((values.diff() == 1).all())
    return "positions" if counts_up and name not in usage.ignored else "indices"


def integer_kinds(example: Example, usage: Usage) -> dict[str, Kind]:
    tensors = example.tensors()
    sizes = {size for name in example.data for size in tensors[name].shape}
    return {n: _kind(n, t, sizes, usage) for n, t in tensors.items() if is_integer(n, t)}


def must_not_repeat(name: str, tensor: Tensor, usage: Usage) -> bool:
    """Indices that say where to write, or that are a permutation, which a kernel may invert."""
    rows = torch.atleast_1d(tensor).sort().values
    whole = torch.arange(rows.shape[-1], device=rows.device)
    return name in usage.overwriting or (rows.shape[-1] > 2 and bool((rows == whole).all()))


def with_every_third(value: int, tensor: Tensor) -> Tensor:
    """With `value` at every third element of its second half."""
    flat = tensor.flatten().clone()
    flat[len(flat) // 2 :: 3] = value
    return flat.view(tensor.shape)


def with_integers(example: Example, values: dict[str, Tensor], kinds: dict[str, Kind]) -> Example:
    """With these inputs replaced. An argument such as `max_seqlen` grows with the longest group."""
    tensors, numbers = example.tensors(), dict[str, int]()
    for name, new in values.items():
        if kinds.get(name) in ("offsets", "counts", "lengths") and new.numel() > 1:
            old, now = (t.diff() if kinds[name] == "offsets" else t for t in (tensors[name], new))
            numbers |= {
                key: max(int(now.max()), numbers.get(key, number))
                for key, number in example.integers().items()
                if "max" in key.lower() and old.numel() and number >= int(old.max())
            }
    return example.with_values({**values, **numbers})
