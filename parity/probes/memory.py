"""Probes of how tensors lie in memory: other strides, and what is next to them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.sides.inputs import transposed, with_gaps

# The first offset that a signed 32-bit integer cannot hold.
_INT32 = 2**31
# Of an input with such offsets: the probe's own, and those of a pass and its widened twin.
_COPIES = 3


def _far_apart(tensor: Tensor) -> Tensor:
    """The last row starts past 2^31 elements. On a CPU the memory between is never touched."""
    steps = (-(-_INT32 // (len(tensor) - 1)), *tensor.contiguous().stride()[1:])
    return tensor.new_empty_strided(tensor.shape, steps).copy_(tensor)


def _relaid(label: str, names: list[str], layout: Callable[[Tensor], Tensor]) -> Change:
    def edit(trial: Trial) -> Trial:
        tensors = trial.example.tensors()
        values = {name: layout(tensors[name].detach()) for name in names}
        return replace(trial, example=trial.example.with_values(values))

    trigger = f"when the inputs are not contiguous ({label})"
    return Change(label=label, trigger=trigger, edit=edit)


def _has_room(tensor: Tensor) -> bool:
    try:
        return bool([tensor.new_empty(_INT32, dtype=torch.float64) for _ in range(_COPIES)])
    except RuntimeError:
        return False


def strided(pair: Pair) -> Iterator[Change | str]:
    tensors = pair.example.tensors()
    names = [name for name in pair.example.data if tensors[name].numel() > 1]
    if not names:
        raise NotApplicable("no input holds data")
    if pair.costly and not pair.plan.probes_named:
        raise NotApplicable(
            "each layout costs this candidate a new build; name the probe to run it"
        )
    yield _relaid("axes reversed in memory", names, transposed)
    yield _relaid("every other element", names, with_gaps)
    if images := [name for name in names if tensors[name].ndim == 4 and pair.reference.weights]:
        # Convolutions keep this layout, so it reaches every later module.
        yield _relaid(
            "channels last", images, partial(Tensor.contiguous, memory_format=torch.channels_last)
        )
    first = tensors[names[0]]
    if pair.plan.effort == "thorough" and first.ndim > 1 and len(first) > 1:
        if not (pair.candidate.abilities.function and _has_room(first)):
            yield "Offsets past 2^31 were not tried: this process may not reserve that much memory."
            return
        far = _relaid("rows more than 2^31 elements apart", names[:1], _far_apart)
        # Each copy of the input takes gigabytes of address space, so there are few.
        yield replace(far, edit=lambda trial: replace(far.edit(trial), gradients=False))


def upstream(pair: Pair) -> Iterator[Change]:
    if not pair.original.candidate.backward:
        raise NotApplicable("no backward pass is made")
    if not (pair.candidate.implementation.user_code or "upstream" in pair.plan.required_probes):
        raise NotApplicable("only torch's own operators get the gradient, and they take any layout")

    def change(layout: Literal["strided", "expanded"], how: str) -> Change:
        return Change(
            label=f"{layout} upstream gradient",
            trigger=f"when the upstream gradient is {how}",
            edit=lambda t: replace(t, example=replace(t.example, upstream_layout=layout)),
            aspects=frozenset({"upstream"}),
        )

    yield change("strided", "not contiguous")
    yield change("expanded", "expanded, as that of a sum is")


def bounds(pair: Pair) -> Iterator[Change]:
    candidate = pair.candidate
    if not (candidate.implementation.user_code and candidate.abilities.parts):
        raise NotApplicable("only your own torch code, in this environment, is guarded")
    yield Change(
        label="NaN around its tensors and in new ones",
        trigger="when the memory around its inputs, and in its new tensors, holds NaN",
        edit=lambda trial: replace(trial, guarded=True),
        aspects=frozenset({"margins"}),
    )
