"""Causes in how integers and masks are read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.judge.thresholds import MASKED
from parity.probes.mask_reading import Mask, read_masks
from parity.sides.example import Example
from parity.sides.torch.alterations import DISCRETE_INPUT, INPUT, Op, at_boundary, named

_WRITES: dict[str, Any] = {"index_add": torch.index_copy, "scatter_add": torch.scatter}
# Tables and narrow integers end at a power of two.
_LIMITS = [2**power for power in range(5, 17)]


def _index_of(op: Op) -> Any:
    """The indices with which it picks rows of a table, or None."""
    position = {"embedding": 0, "getitem": 1, "index_select": 2}.get(op.name, len(op.args))
    index = op.args[position] if position < len(op.args) else None
    by_row = op.name != "index_select" or op.args[1] == 0
    picks = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) and by_row
    return index if picks and op.floats else None


def _picks_rows(op: Op) -> bool:
    return _index_of(op) is not None


def _one_gradient_each(keep: str, op: Op) -> Any:
    index, rows = _index_of(op), op.run()
    flat, order = index.flatten().long(), torch.arange(index.numel(), device=index.device)
    chosen = order.new_zeros(int(flat.max()) + 1)
    chosen = chosen.scatter_reduce(0, flat, order, keep, include_self=False)
    counts = (chosen[flat] == order).view(*index.shape, *[1] * (rows.ndim - index.ndim))
    return rows.where(counts, rows.detach())


def repeated(experiments: Experiments) -> Hypotheses:
    text = "{name}{where} overwrites where an index repeats, and does not add"
    yield from experiments.at_each_site(
        named(*_WRITES), {text: lambda op: _WRITES[op.name](*op.args, **op.kwargs)}
    )
    for site in experiments.sites(_picks_rows) if experiments.failure.backward else ():
        for keep, word in (("amax", "last"), ("amin", "first")):
            text = f"a repeated index{site.where} gets only its {word} gradient, not their sum"
            yield text, site.alter(_one_gradient_each, keep)


def _counted(from_first: bool, tensor: Tensor) -> Tensor:
    steps = torch.arange(tensor.shape[-1], device=tensor.device, dtype=tensor.dtype)
    return (steps + tensor[..., :1] * from_first).expand(tensor.shape)


def values(experiments: Experiments) -> Hypotheses:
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
        peaks = [int(t.max()) for t in tensors.values() if t.dtype == op.args[0].dtype]
        for limit in (limit for limit in _LIMITS if limit <= max(peaks, default=0)):
            changes[f"{name} wraps around at {limit}"] = partial(torch.fmod, other=limit)
            changes[f"{name} is capped at {limit - 1}"] = partial(torch.clamp, max=limit - 1)
        changes[f"{name} overflows a 16-bit integer"] = lambda t: t.short().to(t.dtype)
        yield from ((text, at_boundary(op.name, op.place, each)) for text, each in changes.items())


_MISREADINGS: dict[str, Callable[[Mask], Tensor]] = {
    "is ignored": lambda m: m.hiding(torch.zeros_like(m.hidden)),
    "is read as a length, as if padding were always on the right": (
        lambda m: m.hiding(m.hidden.byte().sort().values.bool())
    ),
    "is taken to be causal, whatever it holds": (
        lambda m: m.hiding(torch.ones_like(m.hidden).triu(1))
    ),
    "is read as on or off, so its bias is lost": lambda m: m.tensor.where(m.hidden, m.show),
    "of the first sample is used for all": lambda m: m.tensor[:1].expand(m.tensor.shape),
}


def _misread(name: str, change: Callable[[Mask], Tensor], known: Mask | None, t: Tensor) -> Tensor:
    if known and known.tensor.shape == t.shape and known.tensor.dtype == t.dtype:
        return change(replace(known, tensor=t, hidden=t == known.hide))
    mask = read_masks(Example(kwargs={name: t})).get(name)
    return change(mask) if mask else t


def masks(experiments: Experiments) -> Hypotheses:
    known = read_masks(experiments.failure.trial.example)
    for op in experiments.ops if experiments.failure.trial.precision else ():
        is_mask = op.place in known or "mask" in op.place
        if op.name in (INPUT, DISCRETE_INPUT) and (is_mask or op.args[0].dtype == torch.bool):
            for text, change in _MISREADINGS.items():
                misread = partial(_misread, op.place, change, known.get(op.place))
                yield f"{op.place} {text}", at_boundary(op.name, op.place, misread)


def _hides(op: Op) -> bool:
    value = op.argument(2, "value") if op.name == "masked_fill" and op.floats else None
    return isinstance(value, int | float) and value < MASKED


def zero_fill(experiments: Experiments) -> Hypotheses:
    text = "masked places{where} hold 0, where the reference puts them below all others"
    # A fill into zeros makes an additive mask. To change that one would be to drop the mask.
    return experiments.at_each_site(
        _hides,
        {text: lambda op: (op.with_argument(2, "value", 0) if op.args[0].any() else op).run()},
    )
