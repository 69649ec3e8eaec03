"""Takes both sides of each branch in the reference, whose author has thereby said that both occur.

Other inputs are tried on the reference alone. Only the few that reach most become trials.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Reached, Trial
from parity.core.errors import SideError
from parity.probes.structure import with_structure_of
from parity.probes.values import is_unbounded, with_data
from parity.sides.devices import generator
from parity.sides.torch.branches import BESIDE, Branch, Taken, branches_taken

_Side = tuple[Branch, str]
_MOST_TRIALS = 3
# Of a function with more inputs, the rest are changed only together with the others.
_ALONE = 3


@dataclass(frozen=True)
class _Edit:
    label: str
    change: Callable[[Tensor], Tensor]
    #: The probe that makes the same trial of ordinary activations.
    probe: str | None = None
    #: Its values are so large or so small that only a real branch is a reason to try them.
    extreme: bool = False


def _standardised(tensor: Tensor) -> Tensor:
    return (tensor - tensor.mean()) / tensor.std(correction=0).clamp(min=1e-30)


def _beside(thresholds: Sequence[float], seed: int, tensor: Tensor) -> Tensor:
    """Half of the elements are put just beside a threshold, of either sign."""
    steps = (sign * (1 + step * BESIDE / 2) for sign in (1, -1) for step in (1, -1))
    values = torch.outer(torch.tensor(list(steps)), torch.tensor(thresholds)).flatten().to(tensor)
    drawn = torch.randint(
        2 * len(values), tensor.shape, generator=generator(seed, "beside"), device="cpu"
    )
    drawn = drawn.to(tensor.device)
    return values[drawn % len(values)].where(drawn < len(values), tensor)


def _edits(thresholds: Sequence[float], seed: int) -> Iterator[_Edit]:
    yield _Edit("times 8", lambda t: t * 8, "large-inputs")
    yield _Edit("divided by 64", lambda t: t / 64, "small-inputs", extreme=True)
    yield _Edit("of both signs", _standardised)
    yield _Edit("of both signs, and large", lambda t: _standardised(t) * 8)
    if thresholds:
        yield _Edit("just beside each threshold", partial(_beside, thresholds, seed), extreme=True)
    yield _Edit("times 64", lambda t: t * 64, extreme=True)
    yield _Edit("divided by 4,096", lambda t: t / 4096, extreme=True)


def _trial(pair: Pair, edit: _Edit, names: Sequence[str]) -> Trial:
    def change(name: str, tensor: Tensor) -> Tensor:
        if name not in names:
            return tensor
        changed = edit.change(tensor.float() if tensor.itemsize < 4 else tensor)
        return with_structure_of(tensor, changed.to(tensor.dtype))

    label = f"{', '.join(names)} {edit.label}"
    # In float16, sound code may overflow on the way: in a square, or in a norm's backward.
    finite = not (edit.extreme and pair.dtype == torch.float16)
    example = with_data(pair.example, change)
    return Trial(example=example, label=label, trigger=f"with {label}", finite=finite)


def _sides(taken: Taken) -> set[_Side]:
    return {(branch, side) for branch, sides in taken.sides.items() for side in sides}


def _both_sides(reached: set[_Side], lone_input: bool) -> set[_Side]:
    """Of several inputs, one may have to stay positive. A smooth function does not deny that."""
    branches = {branch for branch, _ in reached if lone_input or not branch.smooth}
    return {(branch, side) for branch in branches for side in ("below", "above")}


def branches(pair: Pair) -> Iterator[Trial | Reached]:
    tensors = pair.example.tensors()
    names = [name for name in pair.example.data if tensors[name].is_floating_point()]
    if (
        pair.known_model
        or not (names and pair.reference.abilities.modules)
        or pair.reference.is_large
    ):
        raise NotApplicable(
            "only a small module of your own, with floating-point inputs, is searched"
        )
    watch = partial(branches_taken, pair.reference, backward=pair.original.candidate.backward)
    given, lone = watch(pair.example), len(names) == 1
    if not _both_sides(reached := _sides(given), lone):
        raise NotApplicable("the reference has no branch on floating-point values")
    steps = [each for each in given.sides if each.threshold and not (each.smooth or each.epsilon)]
    thresholds = sorted({each.threshold or 0.0 for each in steps})
    beside = {(branch, f"just {side}") for branch in steps for side in ("below", "above")}
    targets = [names, *([name] for name in names[:_ALONE] if not lone)]
    found: list[tuple[Trial, set[_Side]]] = []
    for edit, chosen in ((e, t) for e in _edits(thresholds, pair.seed) for t in targets):
        known = reached.union(*(sides for _, sides in found))
        missing = (_both_sides(known, lone and not edit.extreme) | beside) - known
        with suppress(NotApplicable, SideError):
            if not missing:
                continue
            taken = watch((trial := _trial(pair, edit, chosen)).example)
            if given.finite and not taken.finite:
                continue
            smooth_too = lone and not edit.extreme
            sides = {each for each in _sides(taken) if smooth_too or not each[0].smooth}
            ordinary = chosen is names and all(is_unbounded(tensors[name]) for name in names)
            if ordinary and edit.probe in pair.plan.probes:
                reached |= sides
            else:
                found.append((trial, sides))
    for _ in range(_MOST_TRIALS if found else 0):
        trial, sides = max(found, key=lambda each: len(each[1] - reached))
        if sides <= reached:
            break
        reached |= sides
        yield trial
    yield Reached({_described(*side): side in reached for side in _both_sides(reached, False)})


def _described(branch: Branch, side: str) -> str:
    bound = "the other operand" if branch.threshold is None else f"{branch.threshold:g}"
    return f"{branch.place}, {side} {bound}"
