"""The probe of integer inputs: their large and their degenerate values."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, islice

import torch
from torch import Tensor

from parity.comparison.padding import with_padding_of
from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError
from parity.judge.statistics import identical
from parity.probes.integer_kinds import (
    SIZE_NAMES,
    Kind,
    integer_kinds,
    must_not_repeat,
    with_every_third,
    with_integers,
)
from parity.probes.masks import with_empty_row
from parity.probes.validity import keep_order_of_lengths
from parity.probes.values import other_values
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.spread import is_unchanged
from parity.sides.torch.observers.usage import Usage, checked_outputs

# bfloat16 holds every integer up to 256, and float16 up to 2048. float16 and int16 end by 65536.
_POSITIONS, _EXACT_IN_BFLOAT16 = (4095, 70001), 256
_START = re.compile(r"(^|_)(pos|position|offset|start_pos|past_len(gth)?)$", re.IGNORECASE)
# A row of so few distinct indices is a router's choices for one token, which never repeat.
_MOST_CHOICES = 16
# No narrower format holds this.
_FILLS_INT8 = 64

#: A label, a trigger that follows "when", and the new values from the old.
Edit = tuple[str, str, Callable[[Tensor], Tensor]]


def _positions(name: str, tensor: Tensor, usage: Usage) -> Iterator[Edit]:
    if tensor.ndim and tensor.shape[-1] > 3 and name not in usage.overwriting:

        def restarted(t: Tensor) -> Tensor:
            cut = t.shape[-1] // 3
            return torch.cat([t[..., :cut], t[..., : t.shape[-1] - cut]], -1)

        yield "restarting", f"{name} starts again within a row, as in packed sequences", restarted
    elif tensor.ndim:
        yield "in reverse", f"{name} does not count up", lambda t: t.flip(-1)
    bound = usage.bounds.get(name, torch.inf)
    for last in dict.fromkeys(int(min(last, bound - 1)) for last in _POSITIONS):

        def moved(t: Tensor, last: int = last) -> Tensor:
            return t + max(last - int(t.max()), 0)

        yield f"up to {last}", f"{name} is large (up to {last:,})", moved


def _indices(name: str, tensor: Tensor, usage: Usage, *, tokens: bool) -> Iterator[Edit]:
    # A kernel that skips padding may skip 0 too. Where the bound is known, it is tried below.
    unbounded = name not in usage.bounds or must_not_repeat(name, tensor, usage)
    if (
        unbounded
        and not tokens
        and not SIZE_NAMES.search(name)
        and int(tensor.max()) > 1
        and tensor.all()
    ):
        yield "with a 0", f"{name} holds 0", lambda t: t.where(t != t[t > 0].min(), 0)
    if must_not_repeat(name, tensor, usage):
        return
    if unbounded and not tokens and not tensor.any():  # Such as zero points, which then do nothing.
        yield "not 0", f"{name} is not 0", lambda t: with_every_third(1, t) + 1
    bound, skipped = usage.bounds.get(name), usage.ignored.get(name)
    rows = tensor.sort().values if tensor.ndim > 1 and not tokens else None
    choices = rows is not None and 1 < rows.shape[-1] <= _MOST_CHOICES and bool(rows.diff().all())
    if choices and skipped is None:
        yield "all alike", f"every row of {name} is the same", _like_first_row
        return
    ordered = tensor.ndim == 1 and bool((tensor.diff() >= 0).all())
    if bound and not ordered:
        # A loss's targets are often the very tensor of the tokens, which cannot hold -100.
        special = [] if skipped is None or (tokens and skipped < 0) else [skipped]

        def at_the_ends(t: Tensor) -> Tensor:
            flat = t.flatten().clone()
            for start, value in enumerate([bound - 1, 0, *special], 1):
                flat[start::5] = flat[start::5].where(flat[start::5] < 0, value)
            return flat.view(t.shape)

        ends = " and ".join(map(str, [0, bound - 1, *special]))
        yield f"repeating {ends}", f"{name} holds {ends} many times", at_the_ends
        if bound > _EXACT_IN_BFLOAT16 and int(tensor.max()) < bound // 2:
            # A kernel that rounds the last index raises on it, and is silently wrong below it.
            yield f"plus {bound // 2}", f"{name} is large", lambda t: t.where(t < 0, t + bound // 2)
    if not tokens:
        yield "all alike", f"all of {name} are the same", lambda t: t.where(t < 0, t.max())
        if skipped is not None and skipped < 0:
            yield "all ignored", f"all of {name} are ignored", lambda t: torch.full_like(t, skipped)


def _like_first_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)[0].expand(tensor.shape).contiguous()


def _counts(name: str, tensor: Tensor) -> Iterator[Edit]:
    def one_empty(t: Tensor) -> Tensor:
        # In the middle, where a kernel that skips it must still step over it.
        at, t = (len(t) - 1) // 2, t.clone()
        t[at + 1], t[at] = t[at + 1] + t[at], 0
        return t

    def all_in_one(t: Tensor) -> Tensor:
        return (t.sum() * (torch.arange(len(t), device=t.device) == len(t) // 2)).to(t.dtype)

    def one_each(t: Tensor) -> Tensor:
        least = t.clamp(max=1)
        return torch.cat([least[:-1], (t.sum() - least[:-1].sum())[None].to(t.dtype)])

    if tensor.numel() > 1:
        yield "with an empty group", f"a group in {name} is empty", one_empty
        yield "with groups of one", f"a group in {name} has one element", one_each
        yield "all in one group", f"one group in {name} holds everything", all_in_one


def _offsets(name: str, tensor: Tensor) -> Iterator[Edit]:
    for label, trigger, edit in _counts(name, tensor.diff()):

        def summed(t: Tensor, edit: Callable[[Tensor], Tensor] = edit) -> Tensor:
            return torch.cat([t[:1], t[0] + edit(t.diff()).cumsum(0).to(t.dtype)])

        yield label, trigger, summed


def _lengths(name: str) -> Iterator[Edit]:
    def extremes(t: Tensor) -> Tensor:
        odd = torch.arange(t.numel(), device=t.device).view(t.shape) % 2 == 1
        return t.max().expand(t.shape).where(odd, 1)

    yield "of 1 and the most", f"one of {name} is 1", extremes


def _edits(name: str, kind: Kind, pair: Pair) -> Iterator[Edit]:
    tensor, tokens = pair.example.tensors()[name], name in pair.example.data
    if kind == "indices":
        return _indices(name, tensor, pair.usage, tokens=tokens and tensor.ndim > 1)
    if kind == "positions":
        return _positions(name, tensor, pair.usage)
    if kind == "lengths":
        return _lengths(name)
    return _offsets(name, tensor) if kind == "offsets" else _counts(name, tensor)


def _tensor_change(pair: Pair, name: str, kinds: dict[str, Kind], edit: Edit) -> Change:
    label, trigger, new = edit

    def apply(trial: Trial) -> Trial:
        old = trial.example.tensors()[name]
        if identical(values := new(old), old):
            raise NotApplicable(f"{name} is so already")
        # Self-attention is given the same offsets for queries and for keys.
        twins = [
            n
            for n, t in trial.example.tensors().items()
            if kinds.get(n) == "offsets" and identical(t, old)
        ]
        example = with_integers(trial.example, dict.fromkeys([name, *twins], values), kinds)
        keep_order_of_lengths(pair, example)
        if not pair.known_model and not pair.reference.is_large:
            checked_outputs(pair.reference, example)
        if kinds[name] == "lengths" or (example.real and name not in example.data):
            example = with_padding_of(example, trial.example, pair.reference)
        return replace(trial, example=example)

    return Change(
        label=f"{name} {label}", trigger=f"when {trigger}", edit=apply, aspects=frozenset({name})
    )


def _is_sentinel(pair: Pair, name: str) -> bool:
    """Whether the reference takes these integers as indices, and -1 otherwise than the last one."""
    tensors = pair.example.tensors()

    def result(value: int) -> dict[str, Tensor] | None:
        with suppress(SideError):
            example = pair.example.with_values({name: with_every_third(value, tensors[name])})
            checked_outputs(pair.reference, example)
            found = pair.reference.run(Request(example=example)).tensors
            return {str(key): tensor for key, tensor in found.items() if tensor is not None}
        return None

    shapes = [t.shape for t in (*tensors.values(), *pair.reference.weights.values()) if t.ndim]
    # The index of a slot runs over the pages of a cache and their rows.
    sizes = {
        math.prod(shape[a:b])
        for shape in shapes
        for a, b in combinations(range(len(shape) + 1), 2)
        if b - a < 3
    }
    if len(tensors[name].flatten()) < 2 or pair.reference.is_large or int(tensors[name].min()) < 0:
        return False
    if (special := result(-1)) is None or result(max(sizes)) is not None:
        return False
    bounds = [pair.usage.bounds[name]] if name in pair.usage.bounds else sorted(sizes)
    lasts = (result(size - 1) for size in bounds if size > int(tensors[name].max()))
    return not any(
        is_unchanged(pair.reference, pair.example, special, last) for last in lasts if last
    )


def _empty_sample(pair: Pair, name: str) -> Change:
    def apply(trial: Trial) -> Trial:
        lengths = trial.example.tensors()[name].clone()
        lengths[(-1,) * lengths.ndim] = 0
        keep_order_of_lengths(pair, example := trial.example.with_values({name: lengths}))
        return with_empty_row(pair, trial, example)

    return Change(label=f"{name} with a 0", trigger=f"when one of {name} is 0", edit=apply)


def _quantised(pair: Pair) -> Iterator[Change]:
    """Only where the values fill their dtype: 4-bit values are often held in 8 bits."""
    for name, tensor in pair.example.tensors().items():
        if tensor.dtype == torch.int8 and tensor.numel() > 2 and int(tensor.max()) >= _FILLS_INT8:

            def apply(trial: Trial, name: str = name) -> Trial:
                values = trial.example.tensors()[name].contiguous().clone()
                values.view(-1)[::5], values.view(-1)[1::5] = -128, 127
                return replace(trial, example=trial.example.with_values({name: values}))

            yield Change(
                label=f"{name} with -128 and 127",
                trigger=f"when {name} holds -128 and 127",
                edit=apply,
                aspects=frozenset({name}),
            )


def _start_change(name: str, start: int) -> Change:
    return Change(
        label=f"{name} {start}",
        trigger=f"when {name} is large ({start:,})",
        edit=lambda trial: replace(trial, example=trial.example.with_values({name: start})),
        aspects=frozenset({name}),
    )


def integers(pair: Pair) -> Iterator[Change]:
    if pair.inputs:
        raise NotApplicable("the function that makes the inputs sets their integers")
    example = pair.example
    starts = [] if pair.known_model else [n for n in example.integers() if _START.search(n)]
    has_tensors = any(t.dtype in (torch.int32, torch.int64) for t in example.tensors().values())
    kinds = integer_kinds(example, pair.usage) if has_tensors else {}
    tensors, seen = example.tensors(), set()
    for name, kind in kinds.items():
        # A built-in model's other integers are drawn to fit each other.
        if id(tensors[name]) not in seen and (name in example.data or not pair.known_model):
            seen.add(id(tensors[name]))
            yield from (_tensor_change(pair, name, kinds, e) for e in _edits(name, kind, pair))
            if (
                kind in ("indices", "positions")
                and not pair.known_model
                and _is_sentinel(pair, name)
            ):
                edit = ("with -1", f"{name} holds -1", partial(with_every_third, -1))
                yield _tensor_change(pair, name, kinds, edit)
            yield from [_empty_sample(pair, name)] if kind == "lengths" else ()
    yield from (quantised := list(_quantised(pair)))
    yield from (_start_change(name, start) for name in starts for start in _POSITIONS)
    if not (seen or starts or quantised):
        raise NotApplicable("no input holds integers")


def other_inputs(pair: Pair, example: Example, seed: int) -> Example:
    """With other data, and with the first change of integers. Raises `NotApplicable`."""
    trial = Trial(example=other_values(example, seed))
    with suppress(NotApplicable, SideError):
        for change in islice(() if pair.known_model else integers(pair), 1):
            trial = change.apply(trial)
    return trial.example
