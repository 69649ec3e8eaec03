"""Probes of a built-in model, which draws inputs of other lengths and masks itself."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from parity.comparison.model import Model
from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial

# One position, one past the smallest blocks that kernels use, and one past the usual ones.
_LENGTHS = (1, 17, 129)
# Past the largest blocks of long-sequence kernels, with a remainder that is worth a block's share
# of the attention. The first that the model takes is run, forward only.
_LONG = (545, 289)
# With `effort: thorough`: each side of the usual blocks too.
_MORE_LENGTHS = (2, 3, 31, 33, 63, 64, 65, 127, 128, 255, 257, 1025)
# With more weights than this, 129 positions take many seconds on a CPU, so one row is enough.
_LARGE_MODEL = 2**24


def _redrawn(pair: Pair, changes: Mapping[str, Mapping[str, Any]]) -> Iterator[Trial]:
    """A trial for each change that the model takes, other than what the case already has."""
    if (model := pair.known_model) is None:
        raise NotApplicable("another shape or mask could be invalid for an unknown module")
    inputs = model.case.inputs
    new = {
        label: change
        for label, change in changes.items()
        if any(getattr(inputs, key, None) != value for key, value in change.items())
    }
    refusals = []
    for label, change in new.items():
        try:
            example = pair.redraw(**change)
        except NotApplicable as refusal:
            refusals.append(refusal)
        else:
            yield Trial(example=example, label=label, trigger=f"with {label}", guarded=True)
    if len(refusals) == len(new):
        raise refusals[0] if refusals else NotApplicable("the model offers none")


def padding(pair: Pair) -> Iterator[Trial]:
    kinds = ("right", "left", "holes", "none")
    return _redrawn(pair, {f"padding {kind}": {"padding": kind} for kind in kinds})


def lengths(pair: Pair, model: Model) -> Iterator[Trial]:
    large = pair.reference.weight_count > _LARGE_MODEL
    batch = getattr(model.case.inputs, "batch", 0)
    # The batch of a case may be large; these trials are about the length.
    rows = {"batch": 1 if large else min(batch, 3)} if batch else {}
    effort = pair.plan.effort_of("lengths")
    few = pair.costly or effort == "quick"
    chosen = _lengths(pair, _LENGTHS[1:2] if few else _LENGTHS)
    chosen += _lengths(pair, _MORE_LENGTHS) if effort == "thorough" else []
    yield from _redrawn(pair, {f"length {n}": {"seq_len": n, **rows} for n in chosen})
    for length in () if large or few else _lengths(pair, _LONG):
        with suppress(NotApplicable):
            example = pair.redraw(seq_len=length, **dict.fromkeys(rows, 1))
            label = f"length {length}"
            yield Trial(example=example, label=label, trigger=f"with {label}", gradients=False)
            return


def _fitting(pair: Pair, size: int) -> int:
    """The least size from `size` on that is a multiple of every divisor in the contract."""
    shapes = pair.candidate.contract.shapes
    by_input = shapes.values() if isinstance(shapes, dict) else ()
    block = math.lcm(*(divisor for divisors in by_input for divisor in divisors.values()))
    return math.ceil(size / block) * block


def _lengths(pair: Pair, lengths: Sequence[int]) -> list[int]:
    return list(dict.fromkeys(_fitting(pair, length) for length in lengths))


def variations(pair: Pair) -> Iterator[Trial]:
    return _redrawn(pair, pair.model.variations() if pair.model else {})
