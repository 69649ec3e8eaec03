"""The probes of sizes. A kernel is often written for a block, and tried on sizes that fill it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from parity.comparison.padding import with_padding_of
from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Refused, Trial
from parity.core.errors import SideError
from parity.probes import redrawn
from parity.probes.sizes.cost import Measured, calls_as_given, is_affordable, python_calls
from parity.probes.sizes.free_axes import (
    STEPS,
    FreeAxis,
    free_axes,
    is_accepted,
    is_width,
    odd_multiple,
)
from parity.probes.sizes.resizing import Place, resized
from parity.probes.sizes.rules import LONG, MORE, PAST_A_BLOCK, rule_for
from parity.probes.validity import check_valid
from parity.sides.example import Example


def _title(place: Place, example: Example) -> str:
    tensor = example.tensors()[place.name]
    words = {1: ["length"], 2: ["number of rows", "width"], 3: ["first axis", "length", "width"]}
    named = words.get(tensor.ndim) if tensor.is_floating_point() else None
    if not tensor.is_floating_point() and tensor.ndim == 2 and place.name in example.data:
        named = ["batch size", "length"]
    if named or is_width(place, example):
        return f"the {named[place.axis] if named else 'width'} of {place.name}"
    return f"axis {place.axis} of {place.name}"


@dataclass
class _Search:
    """The sizes to try for one free axis."""

    pair: Pair
    axis: FreeAxis
    #: Those of all the free axes, this one included.
    others: list["_Search"]
    _calls: int = 0

    @property
    def title(self) -> str:
        return _title(self.axis.first, self.pair.example)

    @property
    def is_leading(self) -> bool:
        """In front of other axes, as a batch is."""
        tensor = self.pair.example.tensors()[self.axis.first.name]
        return self.axis.first.axis == 0 and tensor.ndim - 1 > tensor.is_floating_point()

    @cached_property
    def _cuts(self) -> list[tuple[FreeAxis, int]]:
        """The axes that are made small to pay for a large size of this one, and their sizes."""
        sizes = (
            (each.axis, each.step if each.is_leading else odd_multiple(each.step, 3, 0))
            for each in self.others
            if each is not self and not is_width(each.axis.first, self.pair.example)
            if each.is_leading or self.is_leading
        )
        return [(axis, size) for axis, size in sizes if size < axis.size]

    @cached_property
    def _least_step(self) -> int:
        shapes, tensors = self.pair.candidate.contract.shapes, self.pair.example.tensors()
        divisors = (
            math.ceil(divisor / share)
            for place, share in self.axis.places.items()
            for axis, divisor in (shapes if isinstance(shapes, dict) else {})
            .get(place.name, {})
            .items()
            if axis % tensors[place.name].ndim == place.axis
        )
        return math.lcm(self.axis.step, *divisors)

    @cached_property
    def refusals(self) -> dict[int, Refused]:
        """By step, what the candidate said of an odd multiple, up to the first that it takes."""
        pair, found = self.pair, {}
        for step in () if pair.costly else (self._least_step * each for each in STEPS):
            if self.axis.size % step and step > self._least_step:
                break
            size = odd_multiple(step, self.axis.tried, self.axis.size)
            try:
                calls = python_calls(pair, self._example(self.axis.at(size)))
                # As they would be at the size at which the reference was watched.
                growth = (self.axis.tried - self.axis.size) / (size - self.axis.size)
                self._calls = round(
                    pair.once(calls_as_given) + (calls - pair.once(calls_as_given)) * growth
                )
                break
            except SideError as error:
                found[step] = Refused(f"{self.title} at {size}", error)
        return found

    @property
    def step(self) -> int:
        """What both sides take multiples of. If the candidate took none, powers of two may do."""
        return min(2 * max(self.refusals), self.axis.size) if self.refusals else self._least_step

    def _example(self, places: Mapping[Place, int]) -> Example:
        return resized(self.pair.example, places, self.pair.usage, self.pair.seed)

    def _fitted(self, size: int) -> int:
        return math.ceil(size / self.step) * self.step

    def change(self, size: int, *, cheaply: bool = False, part: bool = False) -> Change:
        pair, title = self.pair, self.title
        places = dict.fromkeys(self.axis.part, size) if part else self.axis.at(size)
        cut = [axis.at(least) for axis, least in self._cuts] if cheaply else []
        # A smaller size has passed a block already, and shown any subtle fault there.
        gross = cheaply and (self.is_leading or size > 2 * PAST_A_BLOCK[0])

        def edit(trial: Trial) -> Trial:
            example = trial.example
            for each in [*cut, places]:
                example = resized(example, each, pair.usage, pair.seed)
            check_valid(pair, example)
            example = with_padding_of(example, trial.example, pair.reference, same_masks=True)
            return replace(trial, example=example, guarded=True, gross=gross)

        if part:
            title = _title(self.axis.part[0], pair.example)
            trigger = f"when {title} differs from that of the other inputs"
            return Change(label=f"{title} alone at {size}", trigger=trigger, edit=edit)
        return Change(
            label=f"{title} at {size}",
            trigger=f"when {title} is {size}",
            edit=edit,
            refine=partial(self._refined, size, cheaply),
        )

    def _refined(self, size: int, cheaply: bool, fails: Callable[[Change], bool]) -> str | None:
        def fails_at(other: int) -> bool:
            if other % self.step or not self._affordable(other, times=4):
                raise NotApplicable("it is not taken, or costs too much")
            return fails(self.change(other, cheaply=cheaply))

        rule = rule_for(fails_at, failing=size, given=self.axis.size)
        return rule and f"only when {self.title} {rule}"

    def _affordable(self, size: int, times: int = 1) -> bool:
        saved = times * math.prod(axis.size / least for axis, least in self._cuts)
        pair, axis = self.pair, self.axis
        given = Measured(axis.size, pair.usage, pair.once(calls_as_given))
        tried = Measured(axis.tried, axis.usage, max(self._calls, 0))
        return is_affordable(given, tried, size, pair.plan.effort, saved)

    def _large(self, sizes: Iterable[int], above: int) -> Iterator[int]:
        for size in dict.fromkeys(map(self._fitted, sizes)):
            if size > above and self._affordable(size):
                try:
                    example = self.change(size, cheaply=True).edit(Trial(example=self.pair.example))
                except (NotApplicable, SideError):
                    continue
                if is_accepted(self.pair, example.example):
                    yield size

    @cached_property
    def past_a_block(self) -> int | None:
        size = self.axis.size
        return next(self._large(PAST_A_BLOCK if size < PAST_A_BLOCK[0] else [size + 1], size), None)

    @property
    def _can_be_long(self) -> bool:
        """Heads, and their width, never run into thousands. The longest inner axis is no head's."""
        shape = self.pair.example.tensors()[self.axis.first.name].shape
        inner = range(1, len(shape) - 1)
        return len(shape) < 4 or (
            self.axis.first.axis in inner and self.axis.size == max(shape[1:-1])
        )

    def changes(self, order: int, effort: str) -> Iterator[Change]:
        pair, size = self.pair, self.axis.size
        # A norm over very few features is all rounding, so a width stays near what it was.
        least = self.axis.tried if is_width(self.axis.first, pair.example) else 3 + 2 * order
        odd = odd_multiple(self.step, self.axis.tried if pair.costly else least, size)
        if self.step == size:
            odd = 2 * size
        yield replace(self.change(odd), aspects=frozenset({self.title}))
        if effort == "quick" or (pair.costly and effort != "thorough"):
            return
        is_leading = self.is_leading
        if self.step not in (size, odd) and not (is_leading and pair.reference.is_large):
            yield self.change(self.step)
        for least in (self.axis.tried, size + 1) if self.axis.part else ():
            yield self.change(odd_multiple(self.step, least, size), part=True)
        large = [] if is_leading and pair.reference.is_large else [self.past_a_block]
        if not is_leading and self._can_be_long:
            large.append(next(self._large(LONG, self.past_a_block or size), None))
        if effort == "thorough":
            large += self._large(MORE, 0)
        for each in dict.fromkeys(large):
            yield from [self.change(each, cheaply=True)] if each and each != size else ()


def _searches(pair: Pair) -> list[_Search]:
    if pair.candidate.contract.shapes == "fixed":
        raise NotApplicable("its contract fixes the shapes")
    if pair.inputs:
        raise NotApplicable("the function that makes the inputs sets their sizes")
    return pair.once(_every_search)


def _every_search(pair: Pair) -> list[_Search]:
    searches: list[_Search] = []
    searches += [_Search(pair, axis, searches) for axis in free_axes(pair)]
    return searches


def _steps(pair: Pair, probe: str) -> Iterator[Change | Refused | str]:
    searches = [
        (order, search)
        for order, search in enumerate(_searches(pair))
        if is_width(search.axis.first, pair.example) == (probe == "widths")
    ]
    if not searches:
        raise NotApplicable("the reference takes no other size")
    for order, search in searches:
        if search.refusals:
            yield next(iter(search.refusals.values()))
            yield f"For {search.title}, after a refusal, it was given multiples of {search.step}."
        yield from search.changes(order, pair.plan.effort_of(probe))
    if probe == "lengths" and pair.plan.effort_of(probe) != "quick" and not pair.costly:
        yield from _past_one(pair)


def _past_one(pair: Pair) -> Iterator[Change]:
    """An inner axis of size 1 is one group of heads, or one step of decoding. If it is there to be
    broadcast, the reference takes no size for it that no other input has."""
    tensors = {n: t for n, t in pair.example.tensors().items() if n in pair.example.data}
    for axis in (1, 2):
        own = {n: t for n, t in tensors.items() if t.ndim > axis + 1 and t.is_floating_point()}
        sizes = {t.shape[axis] for t in pair.example.tensors().values() if t.ndim > axis}
        places = {Place(n, axis): 2 for n, t in own.items() if t.shape[axis] == 1}
        if places and 2 not in sizes:
            title = _title(next(iter(places)), pair.example)
            example = resized(pair.example, places, pair.usage, pair.seed)
            if is_accepted(pair, example):
                edit = partial(replace, example=example, guarded=True)
                yield Change(label=f"{title} at 2", trigger=f"when {title} is 2", edit=edit)


def lengths(pair: Pair) -> Iterator[Trial | Change | Refused | str]:
    model = pair.known_model
    return redrawn.lengths(pair, model) if model else _steps(pair, "lengths")


def widths(pair: Pair) -> Iterator[Change | Refused | str]:
    if pair.known_model:
        raise NotApplicable("the model's config fixes the width")
    return _steps(pair, "widths")


def past_a_block(pair: Pair, name: str) -> Change:
    """The last axis of this input, at a size that holds several of a kernel's blocks."""
    last = Place(name, pair.example.tensors()[name].ndim - 1)
    for search in () if pair.costly or pair.reference.is_large else _searches(pair):
        if last in search.axis.places and search.past_a_block:
            return search.change(search.past_a_block)
    raise NotApplicable(f"{name} takes no larger size")
