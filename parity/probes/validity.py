"""Whether changed inputs are still a valid call. A lenient reference raises on few that are not."""

from contextlib import suppress
from itertools import permutations

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable
from parity.core.errors import SideError
from parity.probes.integer_kinds import integer_kinds
from parity.sides.example import Example
from parity.sides.torch.observers.reading import elements_read

# The twins of the inputs take eight bytes for each element, in each operator that moves them.
_MOST_ELEMENTS = 2**24


def read_as_given(pair: Pair) -> dict[str, Tensor]:
    """Where the reference reads each of the original inputs; empty if that cannot be seen."""
    tensors = pair.example.tensors().values()
    floats = sum(t.numel() for t in tensors if t.is_floating_point() or t.itemsize == 1)
    if pair.reference.abilities.modules and not pair.known_model and 0 < floats <= _MOST_ELEMENTS:
        with suppress(SideError):
            return elements_read(pair.reference, pair.example)
    return {}


def _covered(read: Tensor, axis: int) -> bool:
    return bool(read.movedim(axis, 0).reshape(read.shape[axis], -1).any(1).all())


def _group_sizes(example: Example, kinds: dict[str, str]) -> dict[str, Tensor]:
    tensors = example.tensors()
    return {
        name: (tensors[name].diff() if kind == "offsets" else tensors[name]).cpu()
        for name, kind in kinds.items()
        if kind in ("offsets", "counts", "lengths") and name in tensors
    }


def keep_order_of_lengths(pair: Pair, example: Example) -> None:
    """Where no sequence has more queries than keys, a kernel may rely on that."""
    kinds = dict[str, str](integer_kinds(pair.example, pair.usage))
    before, after = (_group_sizes(each, kinds) for each in (pair.example, example))
    for first, second in permutations(before.keys() & after.keys(), 2):
        was = (
            before[first].shape == before[second].shape and (before[first] <= before[second]).all()
        )
        if was and (
            after[first].shape != after[second].shape or (after[first] > after[second]).any()
        ):
            raise NotApplicable(f"a length in {first} would exceed that in {second}")


def check_valid(pair: Pair, example: Example) -> None:
    """Raises `NotApplicable` if the reference stops reading part of an axis that it read whole.
    That axis is then tied to a table, to offsets, or to a constant."""
    if not any(t.dtype in (torch.int32, torch.int64) for t in pair.example.tensors().values()):
        return
    if not (before := pair.once(read_as_given)):
        return
    keep_order_of_lengths(pair, example)
    # Indices need not name every row of a table, though these did.
    tables = set(pair.usage.bounds.values())
    for name, read in elements_read(pair.reference, example).items():
        for axis in range(read.ndim) if name in before and before[name].ndim == read.ndim else ():
            is_table = (
                before[name].shape[axis] in tables and axis == 0 and name != next(iter(before))
            )
            if (
                read.numel()
                and not is_table
                and _covered(before[name], axis)
                and not _covered(read, axis)
            ):
                raise NotApplicable(f"the reference would not read all of axis {axis} of {name}")
