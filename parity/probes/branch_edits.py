"""The changes of values that are tried on the reference, to take it through its other branches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, Trial
from parity.probes.integer_kinds import integer_kinds, must_not_repeat, with_every_third
from parity.probes.structure import with_structure_of
from parity.probes.values import is_unbounded, with_data
from parity.sides.devices import generator
from parity.sides.torch.observers.branches import BESIDE, Branch

# Of a function with more inputs, the rest are changed only together with the others.
_ALONE = 3


@dataclass(frozen=True)
class Edit:
    change: Change
    #: Another probe makes this very trial of the original inputs.
    duplicate: bool = False
    #: It may count for reaching the flat part of a smooth function. Of several inputs, one may have
    #: to stay positive or small, and only a real branch says otherwise.
    smooth: bool = False
    #: It changes all the floating-point data; or else integers.
    whole: bool = False
    integers: bool = False


def _standardised(tensor: Tensor) -> Tensor:
    return (tensor - tensor.mean()) / tensor.std(correction=0).clamp(min=1e-30)


def _half_set_to(values: Sequence[float], seed: int, tensor: Tensor) -> Tensor:
    source, count = generator(seed, "beside"), len(values)
    drawn = torch.randint(2 * count, tensor.shape, generator=source, device="cpu").to(tensor.device)
    return tensor.new_tensor(values)[drawn % count].where(drawn < count, tensor)


def _change(
    label: str, new: Callable[[Tensor], Tensor], names: Sequence[str], **traits: bool
) -> Change:
    def changed(name: str, tensor: Tensor) -> Tensor:
        if name not in names:
            return tensor
        values = new(tensor.float() if tensor.itemsize < 4 else tensor)
        return with_structure_of(tensor, values.to(tensor.dtype))

    def edit(trial: Trial) -> Trial:
        return replace(trial, example=with_data(trial.example, changed), **traits)  # type: ignore[arg-type]

    label = f"{', '.join(names)} {label}"
    return Change(label=label, trigger=f"with {label}", edit=edit)


def float_edits(pair: Pair, trial: Trial, branches: Collection[Branch]) -> Iterator[Edit]:
    tensors = trial.example.tensors()
    names = [name for name in trial.example.data if tensors[name].is_floating_point()]
    lone, half = len(names) == 1, pair.dtype == torch.float16
    targets = [names, *([name] for name in names[:_ALONE] if not lone)] if names else []

    def edits(
        label: str,
        new: Callable[[Tensor], Tensor],
        *,
        extreme: bool = False,
        probe: str | None = None,
        signed: bool = False,
    ) -> Iterator[Edit]:
        for chosen in targets:
            activations = all(is_unbounded(tensors[name]) for name in chosen)
            if activations or not signed:
                # In float16, sound code may overflow on the way: in a square, or a norm's backward.
                change = _change(label, new, chosen, finite=not (extreme and half))
                duplicate = chosen is names and activations and probe in pair.plan.probes
                yield Edit(
                    change, duplicate and not trial.label, lone and not extreme, chosen is names
                )

    yield from edits("times 8", lambda t: t * 8, probe="large-inputs")
    yield from edits("divided by 64", lambda t: t / 64, extreme=True, probe="small-inputs")
    yield from edits("of both signs", _standardised)
    yield from edits("of both signs, and large", lambda t: _standardised(t) * 8)
    steps = {each.threshold or 0.0 for each in branches if each.kind in ("order", "kink")}
    if thresholds := sorted(each for each in steps if each):
        factors = [sign * (1 + step * BESIDE / 2) for sign in (1, -1) for step in (1, -1)]
        beside = partial(_half_set_to, [f * t for f in factors for t in thresholds], pair.seed)
        yield from edits("just beside each threshold", beside, extreme=True)
    yield from edits("times 64", lambda t: t * 64, extreme=True)
    yield from edits("divided by 4,096", lambda t: t / 4096, extreme=True)
    yield from edits("all positive", torch.abs, signed=True)
    yield from edits("all negative", lambda t: -t.abs(), signed=True)
    yield from edits("between 0 and 1", torch.sigmoid, signed=True)
    yield from () if half else edits("divided by 2^24", lambda t: t / 2**24, extreme=True)
    exact = {each.threshold or 0.0 for each in branches if each.kind == "equal"} | (steps & {0.0})
    signed = [name for name in names[: 2 * _ALONE] if is_unbounded(tensors[name])]
    alike = ([n for n in signed if tensors[n].shape == tensors[name].shape] for name in signed)
    groups = dict.fromkeys(map(tuple, (*alike, *([name] for name in signed))))
    # Sound code may break ties otherwise, and take another gradient exactly at a kink.
    for value, group in (
        () if pair.calls or not exact or pair.usage.choices else product(sorted(exact), groups)
    ):
        new = partial(_half_set_to, [value], pair.seed)
        yield Edit(_change(f"exactly {value:g} in places", new, group, gradients=False))


def integer_edits(pair: Pair, branches: Collection[Branch]) -> Iterator[Edit]:
    """Indices are given each number that the reference compares integers with, or the one below."""
    numbers = sorted({int(each.threshold or 0) for each in branches if each.kind == "integers"})
    kinds = (
        {} if pair.inputs or pair.calls or not numbers else integer_kinds(pair.example, pair.usage)
    )

    def edit(name: str, value: int, trial: Trial) -> Trial:
        values = with_every_third(value, trial.example.tensors().get(name, torch.empty(0)))
        return replace(trial, example=trial.example.with_values({name: values}))

    for name in (name for name, kind in kinds.items() if kind in ("indices", "positions")):
        tensor = pair.example.tensors()[name]
        unique = kinds[name] == "positions" or must_not_repeat(name, tensor, pair.usage)
        for value in dict.fromkeys(number - step for number in numbers for step in (0, 1)):
            if value < 0 or not unique:
                label, trigger = f"{name} with {value}", f"when {name} holds {value}"
                yield Edit(
                    Change(label=label, trigger=trigger, edit=partial(edit, name, value)),
                    integers=True,
                )
