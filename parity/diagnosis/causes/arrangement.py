"""Causes in which the right numbers meet in the wrong order: heads, halves, axes, arguments."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, count
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import UNALTERED, Experiments, Hypothesis
from parity.diagnosis.causes.operations import INPUT, OUTPUT, Alteration, Op
from parity.sides import tree
from parity.sides.torch.calls import Invocation, with_outputs

_CHUNKS = [2**power for power in range(12, 1, -1)]


def _repeats_heads(op: Op) -> bool:
    """As `repeat_interleave` does, or as transformers does by expanding a new axis."""
    if op.name == "repeat_interleave":
        return bool(op.floats) and isinstance(op.argument(1, "repeats"), int)
    return op.name == "expand" and op.args[0].ndim == 5 and op.args[0].shape[2] == 1


def _by_group(op: Op) -> tuple[Tensor, int]:
    """The result with one axis for groups and the next for the heads of a group; and the first."""
    if op.name == "expand":
        return op.run(), 1
    axis = op.argument(2, "dim") % op.args[0].ndim
    return op.run().unflatten(axis, (-1, op.argument(1, "repeats"))), axis


def _regrouped(change: Callable[[Tensor, int], Tensor], op: Op) -> Tensor:
    changed: Tensor = change(*_by_group(op)).reshape(op.run().shape)
    return changed


def _one_gradient(head: int, groups: Tensor, axis: int) -> Tensor:
    heads = torch.arange(groups.shape[axis + 1], device=groups.device)
    counts = (heads == heads[head]).view(-1, *[1] * (groups.ndim - axis - 2))
    return groups.where(counts, groups.detach())


def heads(experiments: Experiments) -> Iterator[Hypothesis]:
    changes: dict[str, Callable[[Tensor, int], Tensor]] = {
        "query head h is paired with key and value head h % groups, not h // group size": (
            lambda groups, axis: groups.transpose(axis, axis + 1)
        )
    }
    for head, word in ((-1, "last"), (0, "first")) if experiments.failure.backward else ():
        text = f"a shared key or value head gets the gradient of only its {word} query head"
        changes[text] = partial(_one_gradient, head)
    for site in experiments.sites(_repeats_heads):
        for text, change in changes.items():
            alteration = Alteration(_repeats_heads, partial(_regrouped, change), site.numbers)
            yield Hypothesis(text + site.where, alteration)


def _boundary(experiments: Experiments, name: str) -> list[Op]:
    return [op for op in experiments.ops if op.name == name]


def _pairs_to_halves(tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, -1, (-1, 2)).mT.flatten(-2)


def _halves_to_pairs(tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, -1, (2, -1)).mT.flatten(-2)


Reorder = Callable[[Tensor], Tensor]


def _reordered(there: Reorder, back: Reorder, inputs: int, invocation: Invocation) -> Any:
    """Of its first `inputs` tensors; those after them are tables."""
    seen = count()
    result = invocation.with_inputs(
        lambda _, t: there(t) if t.is_floating_point() and next(seen) < inputs else t
    ).run()
    return with_outputs(result, lambda _, tensor: back(tensor))


def _halves_swapped(op: Op) -> Any:
    return op.run()[::-1]


def _even_and_odd(op: Op) -> Any:
    axis = op.argument(2, "dim", 0) % op.args[0].ndim
    return op.args[0].unflatten(axis, (-1, 2)).unbind(axis + 1)


def _splits_in_two(op: Op) -> bool:
    return op.name == "chunk" and op.argument(1, "chunks") == 2 and bool(op.floats)


def channels(experiments: Experiments) -> Iterator[Hypothesis]:
    outputs = len(_boundary(experiments, OUTPUT))
    for text, there, back in (
        ("adjacent channels, where the reference pairs halves", _pairs_to_halves, _halves_to_pairs),
        ("halves, where the reference pairs adjacent channels", _halves_to_pairs, _pairs_to_halves),
    ):
        instead = partial(_reordered, there, back, outputs)
        yield Hypothesis(f"it pairs {text}", replace(UNALTERED, instead=instead))
    for site in experiments.sites(_splits_in_two):
        for text, apply in (
            (f"the two halves of the chunk{site.where} are swapped", _halves_swapped),
            (f"it splits into even and odd channels{site.where}, not halves", _even_and_odd),
        ):
            yield Hypothesis(text, Alteration(_splits_in_two, apply, site.numbers))


def _swapped(first: str, second: str, invocation: Invocation) -> Any:
    given: dict[str, Tensor] = {}
    invocation.with_inputs(given.setdefault)
    others = {first: given[second], second: given[first]}
    return invocation.with_inputs(others.get).run()


def arguments(experiments: Experiments) -> Iterator[Hypothesis]:
    for first, second in combinations(_boundary(experiments, INPUT), 2):
        if first.args[0].shape == second.args[0].shape:
            text = f"{first.place or 'its first input'} and {second.place} are swapped"
            instead = partial(_swapped, first.place, second.place)
            yield Hypothesis(text, replace(UNALTERED, instead=instead))


def _in_chunks(axis: int, chunk: int, invocation: Invocation) -> Any:
    size = next(iter(tree.tensors([invocation.args, invocation.kwargs]).values())).shape[axis]

    def cut(start: int, _: str, tensor: Tensor) -> Tensor:
        along = tensor.ndim > axis and tensor.shape[axis] == size
        return tensor.narrow(axis, start, min(chunk, size - start)) if along else tensor

    results = [invocation.with_inputs(partial(cut, at)).run() for at in range(0, size, chunk)]
    pieces = [tree.tensors(result) for result in results]
    return tree.map_tensors(lambda name, _: torch.cat([p[name] for p in pieces], axis), results[0])


def chunks(experiments: Experiments) -> Iterator[Hypothesis]:
    for op in _boundary(experiments, INPUT)[:1]:
        for axis, size in enumerate(op.args[0].shape):
            # More pieces than this cost too much time.
            for chunk in (chunk for chunk in _CHUNKS if chunk < size <= 32 * chunk):
                text = f"it starts afresh every {chunk} along axis {axis}, and carries nothing over"
                instead = partial(_in_chunks, axis, chunk)
                yield Hypothesis(text, replace(UNALTERED, instead=instead))
