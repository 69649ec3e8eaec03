"""Causes in which the right numbers meet in the wrong order: heads, halves, axes, arguments."""

from collections.abc import Callable
from functools import partial
from itertools import combinations, count
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.blocks import BLOCKS
from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.diagnosis.failure import first_tensor
from parity.sides import tree
from parity.sides.torch.alterations import INPUT, OUTPUT, Alteration, Op
from parity.sides.torch.calls import Invocation, with_outputs


def _repeats_heads(op: Op) -> bool:
    """As `repeat_interleave` does, or as transformers does by expanding a new axis."""
    if op.name == "repeat_interleave":
        return bool(op.floats) and isinstance(op.argument(1, "repeats"), int)
    return op.name == "expand" and op.args[0].ndim == 5 and op.args[0].shape[2] == 1


def _regrouped(only_head: int | None, op: Op) -> Any:
    """Groups and their heads change places, or else only one head of each gets a gradient."""
    result = groups = op.run()
    axis = 1
    if op.name != "expand":
        axis = op.argument(2, "dim") % result.ndim
        groups = result.unflatten(axis, (-1, op.argument(1, "repeats")))
    if only_head is None:
        return groups.transpose(axis, axis + 1).reshape(result.shape)
    heads = torch.arange(groups.shape[axis + 1], device=groups.device)
    counts = (heads == heads[only_head]).view(-1, *[1] * (groups.ndim - axis - 2))
    return groups.where(counts, groups.detach()).reshape(result.shape)


def heads(experiments: Experiments) -> Hypotheses:
    text = "query head h is paired with key and value head h % groups, not h // group size{where}"
    changes = {text: partial(_regrouped, None)}
    for head, word in ((-1, "last"), (0, "first")) if experiments.failure.backward else ():
        text = f"a shared key or value head gets the gradient of only its {word} query head"
        changes[text + "{where}"] = partial(_regrouped, head)
    return experiments.at_each_site(_repeats_heads, changes)


def _reordered(split: tuple[int, int], inputs: int, invocation: Invocation) -> Any:
    """Transpose the last axis, split so, of the first `inputs` tensors, and undo it in the result.
    The later tensors are tables."""
    seen = count()

    def reorder(sizes: tuple[int, int], tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, -1, sizes).mT.flatten(-2)

    result = invocation.with_inputs(
        lambda _, t: reorder(split, t) if t.is_floating_point() and next(seen) < inputs else t
    ).run()
    return with_outputs(result, lambda _, tensor: reorder(split[::-1], tensor))


def _even_and_odd(op: Op) -> Any:
    axis = op.argument(2, "dim", 0) % op.args[0].ndim
    return op.args[0].unflatten(axis, (-1, 2)).unbind(axis + 1)


def channels(experiments: Experiments) -> Hypotheses:
    outputs = sum(op.name == OUTPUT for op in experiments.ops)
    for text, split in (
        ("it pairs adjacent channels, where the reference pairs halves", (-1, 2)),
        ("it pairs halves, where the reference pairs adjacent channels", (2, -1)),
    ):
        yield text, Alteration(instead=partial(_reordered, split, outputs))
    changes: dict[str, Callable[[Op], Any]] = {
        "the two halves of the chunk{where} are swapped": lambda op: op.run()[::-1],
        "it splits into even and odd channels{where}, not halves": _even_and_odd,
    }
    yield from experiments.at_each_site(
        lambda op: op.name == "chunk" and op.argument(1, "chunks") == 2 and bool(op.floats), changes
    )


def _swapped(first: str, second: str, invocation: Invocation) -> Any:
    given: dict[str, Tensor] = {}
    invocation.with_inputs(given.setdefault)
    return invocation.with_inputs({first: given[second], second: given[first]}.get).run()


def arguments(experiments: Experiments) -> Hypotheses:
    for first, second in combinations((op for op in experiments.ops if op.name == INPUT), 2):
        if first.args[0].shape == second.args[0].shape:
            text = f"{first.place or 'its first input'} and {second.place} are swapped"
            yield text, Alteration(instead=partial(_swapped, first.place, second.place))


def _in_chunks(axis: int, chunk: int, invocation: Invocation) -> Any:
    size = first_tensor([invocation.args, invocation.kwargs]).shape[axis]

    def cut(start: int, _: str, tensor: Tensor) -> Tensor:
        along = tensor.ndim > axis and tensor.shape[axis] == size
        return tensor.narrow(axis, start, min(chunk, size - start)) if along else tensor

    results = [invocation.with_inputs(partial(cut, at)).run() for at in range(0, size, chunk)]
    pieces = [tree.tensors(result) for result in results]
    return tree.map_tensors(lambda name, _: torch.cat([p[name] for p in pieces], axis), results[0])


def chunks(experiments: Experiments) -> Hypotheses:
    shape = next((op.args[0].shape for op in experiments.ops if op.name == INPUT), ())
    for axis, size in enumerate(shape):
        # More than 32 pieces cost too much time.
        for chunk in (chunk for chunk in BLOCKS if chunk < size <= 32 * chunk):
            text = f"it starts afresh every {chunk} along axis {axis}, and carries nothing over"
            yield text, Alteration(instead=partial(_in_chunks, axis, chunk))
