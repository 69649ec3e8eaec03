"""Probes of values that random inputs never hold: zeros, ties, -inf, and a mean far from zero."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.judge.statistics import size_of
from parity.probes.behaviour import outputs_of
from parity.probes.integer_kinds import integer_kinds
from parity.probes.sizes.search import past_a_block
from parity.probes.structure import with_structure_of
from parity.probes.values import ranges_on, with_data, with_milder

# In standard deviations. At the first, a variance taken as E[x^2] - E[x]^2 in float32 keeps one
# digit. The second is past the range of exp, and 16 bits still tell the values apart.
_MEAN = {4: 1024.0, 2: 128.0}
# torch's documentation promises the first of several equal values for these.
_FIRST_OF_TIES = {"argmax", "argmin", "max", "min"}


def _with_zeros(tensor: Tensor) -> Tensor:
    tensor = tensor.clone()
    rows = tensor.squeeze()
    if rows.ndim > 1:
        rows[-1] = rows[..., -1] = 0
        rows = rows[0]
    rows[..., : rows.shape[-1] // 2] = 0
    return tensor


def _zeroed(label: str, trigger: str, zero: Callable[[Tensor], Tensor]) -> Change:
    def change(name: str, tensor: Tensor) -> Tensor:
        # A variance, a step size or a probability may have to stay above zero.
        signed = tensor.is_floating_point() and bool(tensor.min() < 0 < tensor.max())
        free = signed and with_structure_of(tensor, tensor) is tensor
        return zero(tensor) if free else tensor

    return Change(
        label=label,
        trigger=trigger,
        edit=lambda trial: replace(trial, example=with_data(trial.example, change), tied=True),
        aspects=frozenset({"data"}),
    )


def zeros(pair: Pair) -> Iterator[Change]:
    yield _zeroed("rows and blocks of zeros", "when a row or a block is all zeros", _with_zeros)
    if not pair.known_model and not pair.reference.is_large:
        # In a trial of its own, since it would hide what any other change does.
        every = _zeroed("all zeros", "when the inputs are all zeros", torch.zeros_like)
        yield replace(every, aspects=frozenset())


def ties(pair: Pair) -> Iterator[Change]:
    if pair.known_model:
        raise NotApplicable("the model chooses among none of its inputs")
    choices, weighted = pair.usage.choices, bool(pair.reference.weights)
    names = [n for n in pair.example.data if n in choices or ("" in choices and not weighted)]
    if not names:
        raise NotApplicable("the reference chooses among none of its inputs")
    first = "" not in choices and set().union(*choices.values()) <= _FIRST_OF_TIES

    def levelled(name: str, tensor: Tensor) -> Tensor:
        if name not in names or not tensor.is_floating_point():
            return tensor
        ordered = tensor.flatten().sort().values
        low, middle, high = (ordered[len(ordered) * sixths // 6] for sixths in (1, 3, 5))
        levels = torch.where(tensor > (middle + high) / 2, high, middle)
        return with_structure_of(tensor, levels.where(tensor > (low + middle) / 2, low))

    def edit(trial: Trial) -> Trial:
        example = with_data(trial.example, levelled)
        return replace(trial, example=example, tied=True, first_of_ties=first)

    yield Change(label="three values in all", trigger="when values are tied", edit=edit)


def one_sign(pair: Pair) -> Iterator[Trial]:
    """A maximum that starts at 0, or whose mask is 0, is wrong only where no score is above 0."""
    tensors = pair.example.tensors()
    ranked = pair.usage.ranked if pair.reference.abilities.modules and not pair.known_model else ()
    names = [n for n in pair.example.data if n in ranked and tensors[n].is_floating_point()]
    # Of a lone input that is never negative, that may be a promise.
    names = [n for n in names if tensors[n].min() < 0 or n != pair.example.data[0]][:1]
    if not names:
        raise NotApplicable("no input is added into the scores of a maximum")
    values = tensors[names[0]].detach()
    for word, sign in (("negative", -1), ("positive", 1)):
        moved = with_structure_of(values, values + sign * (values.abs().max() + 1))
        label = f"all of {names[0]} {word}"
        example = pair.example.with_values({names[0]: moved})
        yield Trial(example=example, label=label, trigger=f"with {label}", tied=True)


def masked_logits(pair: Pair) -> Iterator[Trial]:
    """A sampler hides most of a vocabulary with -inf. A softmax in blocks then meets a block whose
    maximum is -inf."""
    is_free = pair.reference.abilities.modules and not pair.known_model
    names = [n for n in pair.example.data if is_free and n in pair.usage.logits][:1]
    # A target that is hidden makes a loss infinite.
    if not names or integer_kinds(pair.example, pair.usage):
        raise NotApplicable("no input goes straight into a softmax that has no targets")
    trial = Trial(example=pair.example)
    with suppress(NotApplicable):
        trial = past_a_block(pair, names[0]).edit(trial)
    logits = trial.example.tensors()[names[0]].detach().clone()
    first_row = logits[(0,) * (logits.ndim - 1)]
    first_row[: len(first_row) * 5 // 9] = -torch.inf
    example = trial.example.with_values({names[0]: logits})
    if not all(t.isfinite().all() for t in outputs_of(pair.reference, example).values()):
        raise NotApplicable("the reference is not finite")
    label = f"-inf in the first half of a row of {names[0]}"
    yield replace(trial, example=example, label=label, trigger=f"with {label}")


def large_mean(pair: Pair) -> Iterator[Trial]:
    """Only what reaches a norm or a softmax by additions alone is moved. Through a matrix, a large
    mean is just a large value, which other probes try."""
    if not pair.reference.abilities.modules or pair.dtype == torch.float64:
        raise NotApplicable("the reference's operators cannot be watched")
    free = pair.usage.centred - pair.usage.multiplied
    tensors, weights = pair.example.tensors(), pair.reference.weights
    inputs = [n for n in pair.example.data if n in free and tensors[n].is_floating_point()][:1]
    biases = [] if inputs else [n for n in weights if n in free and n in pair.changeable][:1]
    if not (inputs or biases):
        raise NotApplicable("no input or bias is only added into a norm or a softmax")

    def shifted(tensor: Tensor, mean: float, *, by_row: bool) -> Tensor:
        # Both signs: a running maximum that starts at 0 is wrong only below it.
        rows = torch.arange(len(tensor) if by_row and tensor.ndim > 1 else 1, device=tensor.device)
        signs = (1 - 2 * (rows % 2)).view(-1, *[1] * (tensor.ndim - 1))
        return (tensor.detach() + mean * signs).to(tensor.dtype).view(tensor.shape)

    def make(factor: float) -> Trial:
        values = {n: shifted(tensors[n], factor * size_of(tensors[n]), by_row=True) for n in inputs}
        return Trial(
            example=pair.example.with_values(values),
            weights={name: shifted(weights[name], factor, by_row=False) for name in biases},
            label=f"a mean of {factor:g} in {(inputs or biases)[0]}",
            trigger="when the mean is large beside the spread",
            tied=True,
        )

    trial = with_milder(make, _MEAN[pair.dtype.itemsize])
    while pair.dtype == torch.float16 and not ranges_on(pair, trial).fits_float16:
        if trial.milder is None:
            raise NotApplicable("sound code could overflow float16 in adding such values up")
        trial = trial.milder()
    yield trial
