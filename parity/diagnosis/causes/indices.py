"""Causes in how integers and masks are read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.operations import DISCRETE_INPUT, INPUT, Alteration, Op
from parity.judge.thresholds import MASKED
from parity.probes.mask_reading import Mask, read_masks
from parity.sides.example import Example

_WRITES: dict[str, Callable[..., Tensor]] = {
    "index_add": torch.index_copy,
    "scatter_add": torch.scatter,
}
# Tables and narrow integers end at a power of two.
_LIMITS = [2**power for power in range(5, 17)]


def _adds_at(op: Op) -> bool:
    return op.name in _WRITES


def _overwrites(op: Op) -> Any:
    return replace(op, function=_WRITES[op.name]).run()


def _index_of(op: Op) -> Tensor | None:
    """The indices with which it picks rows of a table."""
    position = {"embedding": 0, "getitem": 1, "index_select": 2}.get(op.name, len(op.args))
    index = op.args[position] if position < len(op.args) else None
    by_row = op.name != "index_select" or op.args[1] == 0
    picks = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) and by_row
    return index if picks and op.floats else None


def _picks_rows(op: Op) -> bool:
    return _index_of(op) is not None


def _one_gradient_each(keep: str, op: Op) -> Tensor:
    index, rows = _index_of(op), op.run()
    assert index is not None
    flat, order = index.flatten().long(), torch.arange(index.numel(), device=index.device)
    chosen = order.new_zeros(int(flat.max()) + 1).scatter_reduce(
        0, flat, order, keep, include_self=False
    )
    counts = (chosen[flat] == order).view(*index.shape, *[1] * (rows.ndim - index.ndim))
    kept: Tensor = rows.where(counts, rows.detach())
    return kept


def repeated(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_adds_at):
        text = f"{site.op.name}{site.where} overwrites where an index repeats, and does not add"
        yield Hypothesis(text, Alteration(_adds_at, _overwrites, site.numbers))
    for site in experiments.sites(_picks_rows) if experiments.failure.backward else ():
        for keep, word in (("amax", "last"), ("amin", "first")):
            text = f"a repeated index{site.where} gets only its {word} gradient, not their sum"
            apply = partial(_one_gradient_each, keep)
            yield Hypothesis(text, Alteration(_picks_rows, apply, site.numbers))


def _argument(name: str, change: Callable[[Tensor], Tensor]) -> Alteration:
    return Alteration(
        lambda op: op.name in (INPUT, DISCRETE_INPUT) and op.place == name,
        lambda op: change(op.args[0]),
    )


def _counted(start: bool, tensor: Tensor) -> Tensor:
    steps = torch.arange(tensor.shape[-1], device=tensor.device, dtype=tensor.dtype)
    return (steps + tensor[..., :1] * start).expand(tensor.shape)


def values(experiments: Experiments) -> Iterator[Hypothesis]:
    for op in experiments.ops:
        if op.name != DISCRETE_INPUT or op.args[0].dtype == torch.bool or not op.args[0].ndim:
            continue
        name, tensors = op.place or "its input", experiments.failure.trial.example.tensors()
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            # Where rows start at 0 the two fit alike, and the first claims less.
            f"it takes {name} to count up by one along each row": partial(_counted, True),
            f"it ignores {name}, and counts from 0": partial(_counted, False),
            f"it uses the first row of {name} for all": lambda t: t[:1].expand(t.shape),
            f"it adds 1 to {name}": lambda t: t + 1,
        }
        largest = max(
            (int(t.max()) for t in tensors.values() if t.dtype == op.args[0].dtype), default=0
        )
        for limit in (limit for limit in _LIMITS if limit <= largest):
            changes[f"{name} wraps around at {limit}"] = partial(torch.fmod, other=limit)
            changes[f"{name} is capped at {limit - 1}"] = partial(torch.clamp, max=limit - 1)
        changes[f"{name} overflows a 16-bit integer"] = lambda t: t.short().to(t.dtype)
        yield from (Hypothesis(text, _argument(op.place, each)) for text, each in changes.items())


def _as_lengths(mask: Mask) -> Tensor:
    return mask.hiding(mask.hidden.byte().sort().values.bool())


def _as_causal(mask: Mask) -> Tensor:
    return mask.hiding(torch.ones_like(mask.hidden).triu(1))


_MISREADINGS: dict[str, Callable[[Mask], Tensor]] = {
    "is ignored": lambda mask: mask.hiding(torch.zeros_like(mask.hidden)),
    "is read as a length, as if padding were always on the right": _as_lengths,
    "is taken to be causal, whatever it holds": _as_causal,
    "is read as on or off, so its bias is lost": lambda m: m.tensor.where(m.hidden, m.show),
    "of the first sample is used for all": lambda mask: mask.tensor[:1].expand(mask.tensor.shape),
}


def _misread(name: str, change: Callable[[Mask], Tensor], known: Mask | None, t: Tensor) -> Tensor:
    if known and known.tensor.shape == t.shape and known.tensor.dtype == t.dtype:
        return change(replace(known, tensor=t, hidden=t == known.hide))
    mask = read_masks(Example(kwargs={name: t})).get(name)
    return change(mask) if mask else t


def masks(experiments: Experiments) -> Iterator[Hypothesis]:
    known = read_masks(experiments.failure.trial.example)
    for op in experiments.ops if experiments.failure.trial.precision else ():
        name = op.place
        is_mask = name in known or "mask" in name
        if op.name in (INPUT, DISCRETE_INPUT) and (is_mask or op.args[0].dtype == torch.bool):
            for text, change in _MISREADINGS.items():
                alteration = _argument(name, partial(_misread, name, change, known.get(name)))
                yield Hypothesis(f"{name} {text}", alteration)


def _hides(op: Op) -> bool:
    value = op.argument(2, "value") if op.name == "masked_fill" and op.floats else None
    return isinstance(value, int | float) and value < MASKED


def _filled_with_zero(op: Op) -> Any:
    """Zeros that are filled become an additive mask, and without the fill it would be absent."""
    return (op.with_argument(2, "value", 0) if op.args[0].any() else op).run()


def zero_fill(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_hides):
        text = f"masked places{site.where} hold 0, where the reference puts them below all others"
        yield Hypothesis(text, Alteration(_hides, _filled_with_zero, site.numbers))
