"""Gives axes of the inputs another size, and keeps the inputs valid and consistent."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from parity.comparison.trial import NotApplicable
from parity.probes.integer_kinds import Kind, integer_kinds, must_not_repeat, with_integers
from parity.probes.mask_reading import Mask, read_masks
from parity.probes.structure import with_structure_of
from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.torch.observers.usage import Usage

# A smaller Python integer that equals a size is more likely to name an axis, or to be a top-k.
_LEAST_SIZE_ARGUMENT = 8
# Of a tensor's values, to draw new ones from.
_SAMPLE = 2**16


class Place(NamedTuple):
    """One axis of one input."""

    name: str
    axis: int


def _cycled(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def _stretched(tensor: Tensor, axis: int, size: int) -> Tensor:
    index = torch.arange(size, device=tensor.device) * tensor.shape[axis] // size
    return tensor.index_select(axis, index)


def _data(tensor: Tensor, axis: int, size: int, source: torch.Generator) -> Tensor:
    """New elements are drawn from the old ones' distribution: copies would hide a wrong index."""
    if size <= tensor.shape[axis] or tensor.is_complex():
        return _cycled(tensor, axis, size)
    shape = [*tensor.shape[:axis], size - tensor.shape[axis], *tensor.shape[axis + 1 :]]
    ordered = tensor.flatten()[:: 1 + tensor.numel() // _SAMPLE].cpu().sort().values
    at = torch.rand(shape, generator=source, dtype=torch.float64, device="cpu") * (len(ordered) - 1)
    if tensor.is_floating_point():
        low, wide = at.long(), ordered.double()
        drawn = wide.take(low).lerp_(wide.roll(-1).take(low), at.frac_())
    else:
        drawn = ordered[at.round().long()]
    return torch.cat([tensor, drawn.to(tensor)], axis)


def _table(tensor: Tensor, axis: int, size: int) -> Tensor:
    """A rotary table holds each angle twice, and a kernel may read only one of the two."""
    even_width = axis == tensor.ndim - 1 and tensor.shape[-1] % 2 == 0 == size % 2
    if even_width and torch.equal(*(halves := tensor.chunk(2, -1))):
        return torch.cat([_cycled(halves[0], axis, size // 2)] * 2, -1)
    return _cycled(tensor, axis, size)


def _mask(mask: Mask, sizes: Mapping[int, int]) -> Tensor:
    """Padding keeps its share, a causal mask stays causal, and no query loses its last key."""
    tensor, hidden = mask.tensor, mask.hidden
    for axis, size in sizes.items():
        tensor, hidden = _stretched(tensor, axis, size), _stretched(hidden, axis, size)
    resized = replace(mask, tensor=tensor, hidden=hidden)
    keys = torch.arange(hidden.shape[-1], device=hidden.device)
    if mask.is_square and resized.is_square:
        future = torch.ones_like(mask.hidden).triu(1)
        hidden = hidden | (keys[:, None] < keys) if mask.hidden[future].all() else hidden
    if not mask.hidden.all(-1).any():
        hidden = hidden & ~(hidden.all(-1, keepdim=True) & (keys == 0))
    return resized.hiding(hidden)


def _positions(tensor: Tensor, axis: int, size: int) -> Tensor:
    if axis < tensor.ndim - 1 or size <= tensor.shape[-1]:
        return _cycled(tensor, axis, size)
    further = torch.arange(1, size - tensor.shape[-1] + 1).to(tensor)
    return torch.cat([tensor, tensor[..., -1:] + further], -1)


def _rescaled(tensor: Tensor, kind: Kind, bound: int | None, old: int, new: int) -> Tensor:
    """Integers that count or point along an axis whose size goes from `old` to `new`."""
    if kind == "offsets" and int(tensor[-1]) <= old:
        return tensor * new // old
    if kind == "counts" and int(tensor.sum()) == old:
        return (tensor.cumsum(0) * new // old).diff(prepend=tensor.new_zeros(1)).to(tensor.dtype)
    if kind == "lengths" and int(tensor.max()) <= old:
        return -(-tensor * new // old)
    if kind == "indices" and bound == old:
        return tensor.where(tensor < 0, ((tensor.long() + 1) * new - 1) // old).to(tensor.dtype)
    return tensor


def _integers(
    example: Example,
    values: dict[str, Tensor],
    places: Mapping[Place, int],
    usage: Usage,
    seed: int,
) -> None:
    """Bring the `values` of the integer inputs in line with the first place's new size."""
    tensors, (first, new) = example.tensors(), next(iter(places.items()))
    old, carrier = tensors[first.name].shape[first.axis], tensors[first.name]
    is_width = carrier.is_floating_point() and first.axis == carrier.ndim - 1 > 0
    for name, kind in integer_kinds(example, usage).items():
        tensor, bound = values.get(name, tensors[name]), usage.bounds.get(name)
        own = any(place.name == name for place in places)
        if kind in ("offsets", "counts") and own:
            raise NotApplicable(f"{name} would have to be drawn again")
        # With queries and keys of other lengths, each has offsets of its own.
        others = {size for each in example.data for size in tensors[each].shape} - {old}
        elsewhere = kind == "offsets" and int(tensor[-1]) in others
        if kind == "indices" or not (own or is_width or elsewhere):
            tensor = _rescaled(tensor, kind, bound, old, new)
        if kind == "indices" and must_not_repeat(name, tensors[name], usage):
            changed = own or bound == old
            bound = new if bound in (old, None) else bound
            if changed and (tensor.ndim != 1 or len(tensor) > bound):
                raise NotApplicable(f"{name} would repeat an index")
            if changed:
                order = torch.randperm(
                    bound, generator=generator(seed, "order", name), device="cpu"
                )
                tensor = order[: len(tensor)].to(tensor)
        values[name] = tensor


def resized(example: Example, places: Mapping[Place, int], usage: Usage, seed: int) -> Example:
    """`example` with each place at its size. Its `real` is stale. Raises `NotApplicable`."""
    tensors, masks, kinds = example.tensors(), read_masks(example), integer_kinds(example, usage)
    values = {}
    for name in dict.fromkeys(place.name for place in places):
        sizes = {place.axis: size for place, size in places.items() if place.name == name}
        tensor = tensors[name].detach()
        for axis, size in () if name in masks else sizes.items():
            if kinds.get(name) == "positions":
                tensor = _positions(tensor, axis, size)
            elif name in example.data:
                tensor = _data(tensor, axis, size, generator(seed, "resized", name, axis))
                if usage.ignored.get(name, -1) >= 0 and size > tensors[name].shape[axis]:
                    # A kernel for long inputs may forget an embedding's padding index.
                    tensor.select(axis, size - 1).fill_(usage.ignored[name])
            elif name in kinds and tensor.ndim == 1 and bool((tensor.diff() >= 0).all()):
                tensor = _stretched(tensor, axis, size)
            else:
                tensor = _table(tensor, axis, size)
        values[name] = (
            _mask(masks[name], sizes) if name in masks else with_structure_of(tensors[name], tensor)
        )
    _integers(example, values, places, usage, seed)
    changes = {tensors[p.name].shape[p.axis]: size for p, size in places.items()}
    numbers = {
        name: changes[number]
        for name, number in example.integers().items()
        if number in changes and number >= _LEAST_SIZE_ARGUMENT
    }
    return replace(with_integers(example, values, kinds).with_values(numbers), upstream={})
