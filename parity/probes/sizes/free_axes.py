"""Finds the axes whose size is free, and the inputs that share each, by asking the reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import combinations

import torch

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.judge.statistics import size_of
from parity.probes.integer_kinds import integer_kinds
from parity.probes.sizes.resizing import Place, resized
from parity.probes.validity import check_valid
from parity.sides.example import Example
from parity.sides.torch.copying import distinct
from parity.sides.torch.observers.usage import Usage, call_with_constants, checked_outputs, watch

#: What a size may have to be a multiple of: for pairs, heads, patches, and a kernel's blocks.
STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
# With more axes of one size than this, only the likely ways to split them are tried.
_ALL_SUBSETS = 4


@dataclass(frozen=True)
class FreeAxis:
    #: The axes that change together, each with its size as a multiple of the first's.
    places: Mapping[Place, Fraction]
    size: int
    #: The least of `STEPS` whose odd multiples are taken.
    step: int
    #: Another size that the reference took, and what it did there.
    tried: int
    usage: Usage
    #: Axes among `places` that may also change alone, as keys may without their queries.
    part: tuple[Place, ...] = ()

    @property
    def first(self) -> Place:
        return next(iter(self.places))

    def at(self, size: int) -> dict[Place, int]:
        return {place: int(size * share) for place, share in self.places.items()}


def odd_multiple(step: int, least: int, other_than: int) -> int:
    """The first from `least` on. It is a multiple of no larger power of two."""
    size = (math.ceil(least / step) | 1) * step
    return size + 2 * step if size == other_than else size


def _accepted(pair: Pair, example: Example) -> Usage | None:
    """What the reference does with `example`; None if it raises, or reads it as another kind."""
    with suppress(SideError, NotApplicable):
        usage = watch(pair.reference, example, grad=pair.plan.grad)
        check_valid(pair, example)
        return usage if usage.ranks == pair.usage.ranks else None
    return None


def is_accepted(pair: Pair, example: Example) -> bool:
    """The same, at less cost."""
    with suppress(SideError, NotApplicable):
        outputs = checked_outputs(pair.reference, example)
        check_valid(pair, example)
        return {name: tensor.ndim for name, tensor in outputs.items()} == pair.usage.ranks
    return False


def _free(pair: Pair, places: Mapping[Place, Fraction], size: int) -> FreeAxis | None:
    # Code that splits an axis in halves may take an odd size, and mean nothing by it.
    wide = any(is_width(place, pair.example) for place in places)
    halved = wide and size > 4 and size / 2 in pair.usage.constants
    least = math.lcm(1 + halved, *(share.denominator for share in places.values()))
    for step in (
        step for step in STEPS if (step % least == 0 and size % step == 0) or step == least
    ):
        # From 7 on, few other sizes in the model are a multiple of it by chance.
        tried = odd_multiple(step, max(size * 3 // 4, 7), size)
        axis = FreeAxis(places, size, step, tried, pair.usage)
        with suppress(NotApplicable):
            smaller = resized(pair.example, axis.at(tried), pair.usage, pair.seed)
            if usage := _accepted(pair, smaller):
                if tried < size:  # A slice past the end reads all of a smaller input.
                    with suppress(SideError):
                        larger = axis.at(odd_multiple(step, size + 1, size))
                        check_valid(pair, resized(pair.example, larger, pair.usage, pair.seed))
                return replace(axis, usage=usage)
    return None


def _subsets(group: list[Place], pair: Pair) -> Iterator[tuple[Place, ...]]:
    """Proper ones with an axis of data in them, the largest first."""
    tensors, found = pair.example.tensors(), []
    if len(group) <= _ALL_SUBSETS:
        found = [each for count in range(1, len(group)) for each in combinations(group, count)]
    for from_end in () if found else (False, True):
        keys = [place.axis - from_end * tensors[place.name].ndim for place in group]
        for key in dict.fromkeys(keys):
            found.append(tuple(p for p, own in zip(group, keys, strict=True) if own == key))
            found.append(tuple(p for p, own in zip(group, keys, strict=True) if own != key))
    if len(group) > _ALL_SUBSETS:  # Queries, or all but the features, against the rest.
        found += [(group[0],), tuple(p for p in group if not is_width(p, pair.example))]
    usable = (s for s in dict.fromkeys(found) if 0 < len(s) < len(group) and _has_data(s, pair))
    return iter(sorted(usable, key=len, reverse=True))


def _has_data(places: tuple[Place, ...] | list[Place], pair: Pair) -> bool:
    kinds = integer_kinds(pair.example, pair.usage)
    return any(p.name in pair.example.data or kinds.get(p.name) == "indices" for p in places)


def is_width(place: Place, example: Example) -> bool:
    tensor = example.tensors()[place.name]
    floating = place.name in example.data and tensor.is_floating_point()
    return floating and place.axis == tensor.ndim - 1


def _together(places: tuple[Place, ...] | list[Place]) -> dict[Place, Fraction]:
    return dict.fromkeys(places, Fraction(1))


def _axes_of(pair: Pair, group: list[Place], size: int) -> Iterator[FreeAxis]:
    """The free axes among some that are equally long, which may be by chance."""
    whole = _free(pair, _together(group), size)
    for subset in _subsets(group, pair):
        rest = [place for place in group if place not in subset]
        if whole and not _has_data(rest, pair):
            continue
        if not (part := _free(pair, _together(subset), size)):
            continue
        # A loop over one input's axis takes a longer second input too, but not a shorter one.
        other = _free(pair, _together(rest), size) if whole else None
        if whole and not (other and (other.tried < size) == (part.tried < size)):
            continue
        data = [{p.name for p in each if p.name in pair.example.data} for each in (subset, rest)]
        if whole and not data[0] & data[1]:
            # Beside a size of 1, the reference takes a part's other size only by broadcasting.
            # Inputs that never meet, as a rotary embedding's do not, may still share a batch.
            # What is written into an output in place leaves no trace, so both must be seen.
            seen = [[bool(each & own) for each in pair.usage.sources] for own in data]
            meet = not all(map(any, seen)) or any(map(all, zip(*seen, strict=True)))
            yield replace(whole, part=subset if size > 1 and meet else ())
            return
        yield from _axes_of(pair, list(subset), size) if whole else [part]
        yield from _axes_of(pair, rest, size) if _has_data(rest, pair) else ()
        return
    yield from [whole] if whole else ()


def _in_proportion(pair: Pair, size: int, groups: Mapping[int, list[Place]]) -> FreeAxis | None:
    """With axes of half or twice the size: a rotary table, or a gate fused with its input."""
    for other in (size / 2, size * 2):
        if others := groups.get(int(other)) if other % 1 == 0 and min(size, other) > 2 else None:
            places = _together(groups[size]) | dict.fromkeys(others, Fraction(int(other), size))
            if axis := _free(pair, places, size):
                return axis
    return None


def _is_built_for_size(pair: Pair, axis: FreeAxis) -> bool:
    """Whether the reference holds the size as a constant, as in a softmax's scale, which the
    candidate takes from the shape. At twice the size they differ until that constant follows."""
    kept = pair.usage.constants & axis.usage.constants
    doubled = {
        constant: constant * 2**power
        for power in ((1, -1, 0.5, -0.5) if axis.size > 4 else ())
        for constant in kept
        if math.isclose(constant, axis.size**power, rel_tol=1e-6)
    }
    if not doubled:
        return False
    with suppress(SideError, NotApplicable):
        example = resized(pair.example, axis.at(2 * axis.size), pair.usage, pair.seed)
        # Large values saturate a softmax, which then hides its scale.
        tame = example.map(
            lambda n, t: (
                t / max(size_of(t), 1) if n in example.data and t.is_floating_point() else t
            )
        )
        trial = Trial(example=tame, probe="", gradients=False)
        if not pair.compare(trial).failed:
            return False
        for changes in (doubled, *({old: new} for old, new in doubled.items() if len(doubled) > 1)):
            calls = {"reference": partial(call_with_constants, changes)}
            with suppress(SideError):
                if not pair.compare(replace(trial, calls=calls)).failed:
                    return True
    return False


def free_axes(pair: Pair) -> list[FreeAxis]:
    example, groups = pair.example, dict[int, list[Place]]()
    tensors = distinct(example.tensors())
    for name in sorted(tensors, key=lambda name: name not in example.data):
        tensor = tensors[name]
        if tensor.layout == torch.strided and not tensor.is_nested and name in pair.usage.read:
            for axis, size in enumerate(tensor.shape):
                # Elsewhere than in front, an axis of size 1 is there to be broadcast.
                if size > 1 or (size == 1 and axis == 0 and tensor.ndim > 1):
                    groups.setdefault(size, []).append(Place(name, axis))
    found: list[FreeAxis] = []
    for size, group in groups.items():
        if _has_data(group, pair) and not any(group[0] in axis.places for axis in found):
            axes = list(_axes_of(pair, group, size))
            found += axes or filter(None, [_in_proportion(pair, size, groups)])
    return [axis for axis in found if not _is_built_for_size(pair, axis)]
