"""Probes of what must not influence what. They need no float64 run, and no setting.

Part of the input is changed by a lot. Whatever the reference leaves exactly as it was, the
candidate may move by no more than rounding. The large change makes a faint leak visible.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable
from parity.probes.behaviour import finding, movement, outputs_of
from parity.probes.values import is_unbounded, other_values, scaled, with_data
from parity.report.schema import Finding
from parity.sides.spread import changed_elements

# Larger, and an algorithm that is sound but spreads its rounding error, such as a convolution by
# FFT, would move the other outputs past the precision limit.
_AMPLIFIED = 4.0

#: From an input's name and value, where to change it; None to leave it alone.
Region = Callable[[str, Tensor], Tensor | None]


def _lines_up(disturbed: Tensor, same: Tensor) -> bool:
    """Whether the output has the input's rows, and those that were not disturbed stayed the same.
    Otherwise its axes are no batch and no positions, as a cache's are not."""
    for axes in range(min(disturbed.ndim, same.ndim - 1), 0, -1):
        rows = [t.cpu().reshape(*t.shape[:axes], -1) for t in (disturbed, same)]
        kept = ~rows[0].any(-1)
        if disturbed.shape[:axes] == same.shape[:axes] and kept.any() and not kept.all():
            return bool(rows[1][kept].all())
    return False


def _leak(pair: Pair, region: Region) -> tuple[float, str]:
    for name, how in pair.original.evidence.quantised.items():
        if how and not isinstance(how.group, int | None) and not name.endswith("weight"):
            raise NotApplicable(f"the rows of {name} share a scale")
    others = other_values(pair.example, pair.seed).tensors()

    def disturb(name: str, tensor: Tensor) -> Tensor:
        where = region(name, tensor)
        if where is None:
            return tensor
        new = others[name].detach()
        if not new.is_floating_point():
            new = new.where(new != tensor, tensor.flatten().roll(3).view(tensor.shape))
        new = scaled(new, _AMPLIFIED) if is_unbounded(new) else new
        return new.where(where.to(tensor.device), tensor)

    example = with_data(pair.example, disturb)
    before, after = (
        pair.original.reference.result(False).outputs,
        outputs_of(pair.reference, example),
    )
    disturbed = [
        w for n in pair.example.data if (w := region(n, pair.example.tensors()[n])) is not None
    ]
    still = {}
    for name, first in before.items():
        second = after.get(name)
        if second is not None and second.shape == first.shape and first.ndim > 1:
            # Whole rows only: single elements stay the same by chance in 16 bits.
            moved = changed_elements(pair.reference, pair.example, first, second)
            same = ~moved.any(-1, keepdim=True).expand(first.shape)
            if same.any() and (pair.example.axes or any(_lines_up(w, same) for w in disturbed)):
                still[name] = same
    if not still:
        raise NotApplicable("in the reference too, that change moves every output")
    first_run = pair.original.candidate.result(False).outputs
    changed = outputs_of(pair.candidate, example)
    leak = movement(pair, first_run, changed, still)
    # State left by earlier calls would move these outputs too, and is no leak.
    if leak[0] > 1 and movement(pair, first_run, outputs_of(pair.candidate, pair.example))[0] > 1:
        raise NotApplicable("the candidate's outputs move with no change of the input")
    return leak


def _tail(pair: Pair, word: str, guess: Callable[[Tensor], int | None], share: int) -> Region:
    """The last 1/`share` of the axis called `word`, or of the one guessed in an unknown input."""

    def region(name: str, tensor: Tensor) -> Tensor | None:
        axes = pair.example.axes.get(name)
        axis = (axes.index(word) if word in axes else None) if axes else guess(tensor)
        if axis is None or axis >= tensor.ndim or tensor.shape[axis] < 2:
            return None
        where = torch.zeros_like(tensor, dtype=torch.bool)
        count = max(1, tensor.shape[axis] // share)
        where.narrow(axis, tensor.shape[axis] - count, count).fill_(True)
        return where

    return region


def causality(pair: Pair) -> Iterator[Finding]:
    def guess(tensor: Tensor) -> int | None:
        # (batch, position) for tokens, and (..., position, feature) for activations.
        if tensor.is_floating_point():
            return tensor.ndim - 2 if tensor.ndim > 2 else None
        return tensor.ndim - 1 if tensor.ndim > 1 else None

    excess, name = _leak(pair, _tail(pair, "position", guess, 2))
    # A function of each position by itself is not causal either.
    is_causal = excess <= 1 or pair.example.axes or _looks_back(pair, guess)
    yield finding(
        "causality",
        excess,
        "the later half of the positions changed",
        f"{'it is not causal' if is_causal else 'positions mix'}: a later position moves earlier "
        f"ones of {name}, unlike the reference",
    )


def _looks_back(pair: Pair, guess: Callable[[Tensor], int | None]) -> bool:
    later = _tail(pair, "position", guess, 2)
    try:
        _leak(pair, lambda name, t: None if (where := later(name, t)) is None else ~where)
    except NotApplicable:
        return True
    return False


def padding(pair: Pair) -> Iterator[Finding]:
    example = pair.example
    if not any(name in example.real and not example.real[name].all() for name in example.data):
        raise NotApplicable("the inputs have no padding")
    excess, name = _leak(pair, lambda n, _: ~example.real[n] if n in example.real else None)
    yield finding(
        "padding-independence",
        excess,
        "the padded positions changed",
        f"padding leaks: a padded position moves real ones of {name}, unlike the reference",
    )


def batch(pair: Pair) -> Iterator[Finding]:
    excess, name = _leak(pair, _tail(pair, "batch", lambda t: 0 if t.ndim > 1 else None, 2))
    yield finding(
        "batch-independence",
        excess,
        "the later half of the batch changed",
        f"rows of a batch mix: one row moves another's {name}, unlike the reference",
    )
