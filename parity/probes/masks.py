"""The probe of masks. A kernel is often tried only on right padding, or on a causal mask."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from parity.comparison.padding import with_padding_of
from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.judge.statistics import identical
from parity.probes import redrawn
from parity.probes.behaviour import outputs_of
from parity.probes.mask_reading import Mask, read_masks
from parity.probes.sizes.search import past_a_block
from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.spread import changed_elements


def _positions(mask: Mask) -> Tensor:
    return torch.arange(mask.tensor.shape[-1], device=mask.tensor.device)


def _left_and_holes(mask: Mask, *, first_key: bool) -> Tensor:
    """Over half of the last sample, so that a long one starts with a whole hidden block."""
    keys, hidden = _positions(mask), torch.zeros_like(mask.hidden)
    (hidden[-1] if hidden.ndim > 1 + mask.is_square else hidden)[..., : len(keys) * 5 // 9] = True
    hidden |= (keys % 4 == 2) & (keys < len(keys) - 1)
    if mask.is_square:  # What is hidden from the first query alone, such as its future, stays so.
        hidden = (hidden | (mask.hidden & ~mask.hidden[..., -1:, :])) & (keys[:, None] != keys)
    return mask.hiding(hidden & (keys > 0) if first_key else hidden)


def _nothing(mask: Mask) -> Tensor:
    return mask.hiding(torch.zeros_like(mask.hidden))


def _band(mask: Mask) -> Tensor:
    keys = _positions(mask)
    return mask.hiding(((keys[:, None] - keys).abs() > len(keys) // 4).expand(mask.tensor.shape))


def _bias(mask: Mask, seed: int) -> Tensor:
    source = generator(seed, "bias", mask.name)
    bias = -2 * torch.rand(mask.tensor.shape, generator=source, dtype=torch.float32, device="cpu")
    return mask.tensor.where(mask.hidden, mask.tensor + bias.to(mask.tensor))


def _empty_row(mask: Mask) -> Tensor:
    hidden = mask.hidden.clone()
    hidden[(-1,) * (hidden.ndim - 1)] = True
    return mask.hiding(hidden)


def _edited(pair: Pair, name: str, new: Callable[[Mask], Tensor], trial: Trial) -> Trial:
    mask = read_masks(trial.example).get(name)
    if mask is None or identical(values := new(mask), mask.tensor):
        raise NotApplicable(f"{name} is so already")
    example = trial.example.with_values({name: values})
    return replace(trial, example=with_padding_of(example, trial.example, pair.reference))


def _padded_left(pair: Pair, name: str, trial: Trial) -> Trial:
    if trial.example is pair.example:
        with suppress(NotApplicable):
            trial = past_a_block(pair, name).edit(trial)
    # In a causal model, left padding leaves queries with no key. What those give is arbitrary, so
    # unless they are known to be padding, the first key stays.
    milder = partial(_edited, pair, name, partial(_left_and_holes, first_key=True), trial)
    left = _edited(pair, name, partial(_left_and_holes, first_key=False), trial)
    return replace(left, milder=milder) if left.example.real else milder()


def _emptied(pair: Pair, name: str, trial: Trial) -> Trial:
    example = trial.example.with_values({name: _empty_row(read_masks(trial.example)[name])})
    return with_empty_row(pair, trial, example)


def with_empty_row(pair: Pair, trial: Trial, example: Example) -> Trial:
    """A query with no key gets zeros from some sound kernels and an average from others. So values
    are compared only if the reference takes care to give zeros."""
    before, after = (outputs_of(pair.reference, each) for each in (trial.example, example))
    zeros = all(
        t.shape == before[key].shape
        and not t[changed_elements(pair.reference, pair.example, before[key], t)].any()
        for key, t in after.items()
    )
    return replace(trial, example=example, values=zeros or not pair.usage.exponentiates)


def _changes(pair: Pair, mask: Mask) -> Iterator[Change]:
    name = mask.name

    def change(label: str, trigger: str, edit: Callable[[Trial], Trial]) -> Change:
        return Change(label=f"{name} {label}", trigger=f"when {name} {trigger}", edit=edit)

    def to(new: Callable[[Mask], Tensor]) -> Callable[[Trial], Trial]:
        return partial(_edited, pair, name, new)

    yield change("hiding nothing", "hides nothing", to(_nothing))
    left = partial(_padded_left, pair, name)
    yield change("with left padding and holes", "has left padding and holes", left)
    if mask.is_square:
        yield change("a band", "is a band", to(_band))
    if mask.is_additive:
        yield change("with a bias", "holds a finite bias", to(partial(_bias, seed=pair.seed)))
    if not mask.hidden.all(-1).any():
        yield change("with an empty row", "hides a whole row", partial(_emptied, pair, name))


def padding(pair: Pair) -> Iterator[Trial | Change]:
    if pair.known_model:
        yield from redrawn.padding(pair)
        return
    if pair.inputs:
        raise NotApplicable("the function that makes the inputs sets their masks")
    # With `is_causal`, torch's layers take the mask on trust.
    hinted = any("causal" in key and value is True for key, value in pair.example.kwargs.items())
    masks = [
        mask
        for mask in read_masks(pair.example).values()
        if mask.tensor.shape[-1] > 2 and not (hinted and mask.is_square)
        if mask.name in pair.usage.read
    ]
    if not masks:
        raise NotApplicable("no input is a mask")
    for mask in masks:
        yield from _changes(pair, mask)
