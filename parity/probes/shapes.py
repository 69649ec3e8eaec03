"""Probes that change lengths, widths, masks and memory layout."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError

# One position, one past the smallest blocks that kernels use, and one past the usual ones.
_LENGTHS = (1, 17, 129)
# Past the largest blocks of long-sequence kernels, with a remainder that is worth a block's share
# of the attention. The first that the model takes is run, forward only.
_LONG = (545, 289)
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
            yield Trial(example=example, label=label)
    if len(refusals) == len(new):
        raise refusals[0] if refusals else NotApplicable("the model offers none")


def padding(pair: Pair) -> Iterator[Trial]:
    kinds = ("right", "left", "holes", "none")
    return _redrawn(pair, {f"padding {kind}": {"padding": kind} for kind in kinds})


def lengths(pair: Pair) -> Iterator[Trial]:
    if (model := pair.known_model) is None:
        yield from _guessed_lengths(pair)
        return
    large = pair.reference.weight_count > _LARGE_MODEL
    batch = getattr(model.case.inputs, "batch", 0)
    # The batch of a case may be large; these trials are about the length.
    rows = {"batch": 1 if large else min(batch, 3)} if batch else {}
    chosen = _lengths(pair, _LENGTHS[1:2] if pair.costly else _LENGTHS)
    yield from _redrawn(pair, {f"length {n}": {"seq_len": n, **rows} for n in chosen})
    for length in () if large or pair.costly else _lengths(pair, _LONG):
        with suppress(NotApplicable):
            example = pair.redraw(seq_len=length, **dict.fromkeys(rows, 1))
            yield Trial(example=example, label=f"length {length}", gradients=False)
            return


def _guessed_lengths(pair: Pair) -> Iterator[Trial]:
    """For an unknown module: every input axis as long as the sequence is cut or repeated."""
    if not pair.plan.probes_named:
        raise NotApplicable(
            "another length could be invalid for an unknown module; if it is not, "
            "ask for it with probes: [auto, lengths]"
        )
    example = pair.example
    first = example.tensors()[example.data[0]] if example.data else None
    if first is None or first.ndim < 2:
        raise NotApplicable("no input looks like a sequence")
    old = first.shape[-2 if first.is_floating_point() else -1]
    for length in _lengths(pair, _LENGTHS):

        def resize(name: str, tensor: Tensor, length: int = length) -> Tensor:
            index = torch.arange(length, device=tensor.device) % old
            resized = tensor.detach()
            for axis, size in enumerate(tensor.shape):
                features = (
                    axis == tensor.ndim - 1 and name in example.data and tensor.is_floating_point()
                )
                if size == old and not features and (axis > 0 or tensor.ndim <= 2):
                    resized = resized.index_select(axis, index)
            return resized.requires_grad_(tensor.requires_grad)

        real = {name: resize("", where) for name, where in example.real.items()}
        changed = replace(example.map(resize), real=real, upstream={})
        yield Trial(example=changed, label=f"length {length}")


def widths(pair: Pair) -> Iterator[Trial]:
    """A kernel is often written for a block, and tried only on a width that fills it."""
    example = pair.example
    first = example.tensors()[example.data[0]] if example.data else None
    if pair.known_model or pair.reference.weights or pair.candidate.weight_map.derived:
        raise NotApplicable("the weights fix the width")
    if first is None or not first.is_floating_point() or not first.ndim or first.shape[-1] < 4:
        raise NotApplicable("no input has a width to change")
    if pair.costly and not pair.plan.probes_named:
        raise NotApplicable("each width costs this candidate a new build; name the probe to run it")
    old = first.shape[-1]
    wide = [
        name
        for name, t in example.tensors().items()
        if t.is_floating_point() and t.shape[-1:] == (old,)
    ]
    if not set(wide) <= set(example.data):
        raise NotApplicable("a mask, a table or probabilities would have to be cut too")

    def cut_to(width: int) -> Trial:
        def cut(name: str, tensor: Tensor) -> Tensor:
            if name not in wide:
                return tensor
            return tensor.detach()[..., :width].contiguous().requires_grad_(tensor.requires_grad)

        return Trial(example=replace(example.map(cut), upstream={}), label=f"width {width}")

    # Half of a full block is a full block too, so a difference there is not about blocks.
    with suppress(SideError):
        if pair.compare(
            replace(cut_to(_fitting(pair, old // 2)), probe="", label="", gradients=False)
        ).failed:
            raise NotApplicable("one side has the width as a constant, as in a softmax scale")
    yield cut_to(_fitting(pair, old * 3 // 4))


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


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def _with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, torch.full_like(tensor, 7)], -1)[..., 0]


def strided(pair: Pair) -> Iterator[Trial]:
    example = pair.example
    names = [n for n, t in example.tensors().items() if n in example.data and t.numel() > 1]
    if not names:
        raise NotApplicable("no input holds data")
    if pair.costly and not pair.plan.probes_named:
        raise NotApplicable(
            "each layout costs this candidate a new build; name the probe to run it"
        )
    for label, relaid in (
        ("axes reversed in memory", _transposed),
        ("every other element", _with_gaps),
    ):

        def change(name: str, tensor: Tensor, relaid: Any = relaid) -> Tensor:
            if name not in names:
                return tensor
            changed: Tensor = relaid(tensor.detach())
            return changed.requires_grad_(tensor.requires_grad)

        yield Trial(example=example.map(change), label=label)
