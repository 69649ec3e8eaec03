"""Finds the padded positions of an unknown module, by experiment on the reference.

Padded positions may differ by any amount, so comparing them raises false alarms; but leaving out
a real position could hide a fault. Positions count as padding only if a mask among the inputs
singles them out, their data moves no other position's output, and it is the mask that stops it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from parity.core.errors import SideError
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.spread import changed_elements, is_unchanged

_PADDING = re.compile(r"pad|len(gth)?s?$|^((attention|attn|key|src|input)_)?mask$")
_LABELS = re.compile("label|target")
# The label that torch's losses skip.
_IGNORED = -100


@dataclass(frozen=True)
class _Marking:
    """An input that splits (batch, position) in two."""

    name: str
    #: True at one of the two kinds of position, in the order of the data's leading axes.
    marked: Tensor
    #: The input as it would be with every position of the unmarked kind.
    unmarked: Tensor
    #: The input's value at the marked positions, and whether its axes are in the other order.
    reading: tuple[float, bool] | None = None


def with_padding(example: Example, reference: Runner) -> Example:
    """`example`, told which of its positions are padding if that can be shown."""
    tensors = example.tensors()
    data = {id(tensors[name]): tensors[name] for name in example.data}
    for name, mask in tensors.items():
        if name in example.data:
            continue
        for lead in {tuple(t.shape[:2]) for t in data.values() if t.ndim >= 2}:
            carriers = [t for t in data.values() if tuple(t.shape[:2]) == lead]
            # With a second sequence, the mask may be for its keys and say nothing of the outputs.
            if sum(t.is_floating_point() for t in carriers) > 1:
                continue
            found = [m for m in _markings(name, mask, lead) if _is_padding(m, example, reference)]
            # No sample is all padding, while the longest often has none.
            found = found if len(found) == 1 else [m for m in found if not _fills_a_sample(m, mask)]
            if len(found) == 1:
                return _marked(example, found[0].marked, reference)
    return example


def _known_marking(example: Example) -> tuple[str, _Marking] | None:
    """The data that `with_padding` found padded, and the marking that it went by."""
    tensors = example.tensors()
    for carrier in (name for name in example.data if name in example.real):
        padded = ~example.real[carrier].reshape(example.real[carrier].shape[:2]).cpu()
        for name, mask in tensors.items():
            for marking in () if name in example.data else _markings(name, mask, padded.shape):
                if torch.equal(marking.marked, padded):
                    return carrier, marking
    return None


def padding_value(example: Example, name: str) -> float | None:
    """The value that marks padding in this input, if that is known."""
    known = _known_marking(example)
    return known[1].reading[0] if known and known[1].name == name and known[1].reading else None


def with_padding_of(
    changed: Example, example: Example, reference: Runner, *, same_masks: bool = False
) -> Example:
    """`changed`, which is `example` with other sizes or masks, told where its padding is now."""
    changed, tensors = replace(changed, real={}), changed.tensors()
    if (known := _known_marking(example)) is None:
        return changed if same_masks else with_padding(changed, reference)
    carrier, before = known
    for marking in _markings(before.name, tensors[before.name], tensors[carrier].shape[:2]):
        if marking.reading == before.reading:
            return _marked(changed, marking.marked, reference)
    return changed


def _fills_a_sample(marking: _Marking, mask: Tensor) -> bool:
    batch_first = marking.marked.shape[0] == mask.shape[0]
    return bool(marking.marked.all(1 if batch_first else 0).any())


def _markings(name: str, mask: Tensor, lead: tuple[int, ...]) -> Iterator[_Marking]:
    mask = mask.detach()
    if mask.layout != torch.strided or mask.is_complex() or mask.ndim == 0:
        return
    if mask.ndim == 1 and not mask.is_floating_point() and len(mask) == lead[0]:  # Lengths.
        if mask.dtype != torch.bool and int(mask.min()) >= 0 and int(mask.max()) <= lead[1]:
            beyond = torch.arange(lead[1], device=mask.device) >= mask[:, None]
            if beyond.any():
                yield _Marking(name, beyond.cpu(), torch.full_like(mask, lead[1]))
        return
    if mask.ndim < 2 or len(values := mask.unique()) != 2:
        return
    keys = mask.reshape(mask.shape[0], -1, mask.shape[-1])
    for value, other in ((values[0], values[1]), (values[1], values[0])):
        # In a mask with a query axis, padding is what no query sees.
        marked = (keys == value).all(1).cpu()
        unmarked = mask.where(
            ~marked.to(mask.device).view(len(mask), *[1] * (mask.ndim - 2), -1), other
        )
        for turned in (marked, marked.T):
            if tuple(turned.shape) == lead and turned.any() and not turned.all():
                yield _Marking(name, turned, unmarked, (float(value), turned is not marked))


def _spread(where: Tensor, tensor: Tensor) -> Tensor | None:
    """`where` in the shape of a tensor whose leading axes it matches."""
    if tensor.shape[:2] != where.shape:
        return None
    return where.view(*where.shape, *[1] * (tensor.ndim - 2)).to(tensor.device)


def _disturbed(example: Example, where: Tensor) -> Example:
    def disturb(name: str, tensor: Tensor) -> Tensor:
        spread = _spread(where, tensor) if name in example.data else None
        if spread is None:
            return tensor
        tensor = tensor.detach()
        other = tensor.flatten().roll(tensor.numel() // 2 + 1).view(tensor.shape)
        return other.where(spread, tensor)

    return example.map(disturb)


def _by_position(example: Example, outputs: dict[str, Tensor], where: Tensor) -> dict[str, Tensor]:
    """The outputs that have a row for each position. A (batch, feature) one is left out, where the
    features happen to be as many as the positions."""
    widths = {t.shape[-1] for t in (*example.tensors().values(), *outputs.values()) if t.ndim == 3}
    return {
        name: tensor
        for name, tensor in outputs.items()
        if tensor.shape[:2] == where.shape and (tensor.ndim > 2 or where.shape[1] not in widths)
    }


class _Experiment:
    """The reference on one example, with the data at some positions changed."""

    def __init__(self, example: Example, reference: Runner) -> None:
        self._example, self._reference, self._after = example, reference, dict[int, Any]()

    @cached_property
    def outputs(self) -> dict[str, Tensor]:
        return self._reference.run(Request(example=self._example)).outputs

    def moves(self, source: Tensor, target: Tensor) -> bool:
        """Whether a change at the positions in `source` moves outputs at those in `target`."""
        example, reference = self._example, self._reference
        if id(source) not in self._after:
            self._after[id(source)] = reference.run(
                Request(example=_disturbed(example, source))
            ).outputs
        after = self._after[id(source)]
        for name, first in _by_position(example, self.outputs, target).items():
            if (spread := _spread(target, first)) is not None and after[name].shape == first.shape:
                moved = changed_elements(reference, example, first, after[name])
                if (moved & first.isfinite() & after[name].isfinite() & spread).any():
                    return True
        return False


def _is_padding(marking: _Marking, example: Example, reference: Runner) -> bool:
    marked, rest = marking.marked, ~marking.marked
    without_mask = example.map(lambda name, t: marking.unmarked if name == marking.name else t)
    masked, unmasked = _Experiment(example, reference), _Experiment(without_mask, reference)
    try:
        if masked.moves(marked, rest):
            return False
        # A position that ignores its own input is a [MASK] token, not padding.
        predicted = masked.moves(rest, marked)
        if predicted and not masked.moves(marked, marked):
            return False
        if unmasked.moves(marked, rest):
            return True
        # In a causal model no suffix moves what is before it, so only the name can tell.
        if not _PADDING.search(marking.name):
            return False
        mixes = predicted or unmasked.moves(rest, marked)
        # A layer that works token by token may take the mask, and leave padding to its caller.
        return mixes or is_unchanged(reference, example, masked.outputs, unmasked.outputs)
    except SideError:
        return False


def _without_padded_labels(example: Example, padded: Tensor, reference: Runner) -> Example:
    """If a loss is computed from padded positions, ignore the labels that they predict. With left
    padding that includes the first real token's."""
    labels = [
        name
        for name, t in example.tensors().items()
        if t.shape == padded.shape and t.dtype == torch.long and _LABELS.search(name)
    ]

    def loss_moves(each: Example) -> bool:
        before, after = (
            reference.run(Request(example=e)).outputs for e in (each, _disturbed(each, padded))
        )
        losses = {name: tensor for name, tensor in before.items() if tensor.ndim == 0}
        return not is_unchanged(reference, each, losses, after)

    def ignoring(where: Tensor) -> Example:
        # By leaf and not by tensor, since the labels are often the very tensor of the tokens.
        return example.map_leaves(
            lambda name, t: t.masked_fill(where.to(t.device), _IGNORED) if name in labels else t
        )

    with suppress(SideError):
        if labels and loss_moves(example):
            for where in (padded, padded | functional.pad(padded, (1, -1))):
                if not loss_moves(changed := ignoring(where)):
                    note = f"In {labels[0]}, those that a padded position predicts were ignored."
                    return replace(changed, notes=(*example.notes, note))
    return example


def _marked(example: Example, padded: Tensor, reference: Runner) -> Example:
    example = _without_padded_labels(example, padded, reference)
    inputs = {name: t for name, t in example.tensors().items() if name in example.data}
    tensors = {
        **inputs,
        **_by_position(example, reference.run(Request(example=example)).outputs, padded),
    }
    real = {name: _spread(~padded, tensor) for name, tensor in tensors.items()}
    return replace(example, real={name: where for name, where in real.items() if where is not None})
