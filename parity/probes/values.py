"""Probes that change the values of weights and inputs, and nothing else."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.judge.statistics import identical, size_of
from parity.probes.structure import with_structure_of
from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.torch.observers.ranges import ValueRanges, value_ranges

# An epsilon of 1e-5 against 1e-12 moves a norm by 5e-6 at unit variance, and by 2% at this one.
_SMALL = 2.0**-6
# Unit activations then reach about 30, past the caps and table ranges that kernels use.
_LARGE = 8.0
# An output with this many times the elements has a gradient 8 times as large, at the least.
_DROWNS = 64


def with_data(example: Example, change: Callable[[str, Tensor], Tensor]) -> Example:
    """`example` with its data changed. Raises `NotApplicable` if that changes nothing."""

    def apply(name: str, tensor: Tensor) -> Tensor:
        if name not in example.data:
            return tensor
        return change(name, tensor.detach()).detach().requires_grad_(tensor.requires_grad)

    changed, before = example.map(apply), example.tensors()
    if all(identical(tensor, before[name]) for name, tensor in changed.tensors().items()):
        raise NotApplicable("no input is known to take such values")
    return changed


def is_unbounded(tensor: Tensor) -> bool:
    """Whether values look like activations, and so may be made larger."""
    return tensor.is_floating_point() and bool(tensor.min() < -1) and bool(tensor.max() > 1)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Times `factor`, unless that would overflow."""
    result = tensor.detach() * factor
    return result if bool(result.isfinite().all()) else tensor.detach()


def with_scaled(example: Example, names: Collection[str], factor: float) -> Example:
    """`example` with the named data times `factor`. Raises `NotApplicable` as `with_data` does."""
    return with_data(example, lambda name, t: scaled(t, factor) if name in names else t)


def other_values(example: Example, seed: int) -> Example:
    """The inputs' own values in another order, which is valid wherever they were."""

    def shuffle(name: str, tensor: Tensor) -> Tensor:
        order = torch.randperm(tensor.numel(), generator=generator(seed, "shuffle", name))
        real = example.real.get(name)
        if tensor.is_floating_point() or real is None:
            shuffled = tensor.flatten()[order.to(tensor.device)].view(tensor.shape)
            return with_structure_of(tensor, shuffled)
        real = real.to(tensor.device).expand(tensor.shape)
        return tensor.masked_scatter(real, tensor[real].roll(1))

    return with_data(example, shuffle)


def fresh_inputs(pair: Pair) -> Iterator[Change]:
    def edit(trial: Trial) -> Trial:
        example = other_values(trial.example, pair.seed)
        if example.queries_and_keys:
            # One tensor given as query, key and value would hide a mix-up among them.
            shifts = {name: shift for shift, name in enumerate(example.data)}
            example = example.map_leaves(
                lambda name, t: (
                    with_structure_of(t, t.detach().flatten().roll(shifts[name]).view(t.shape))
                    if name in shifts
                    else t
                )
            )
        return replace(trial, example=example)

    yield Change(
        label="the inputs' values shuffled",
        trigger="with other values of the same kind",
        edit=edit,
        aspects=frozenset({"data"}),
    )


def small_outputs(pair: Pair) -> Iterator[Trial]:
    """In one backward pass, the gradient of a loss is drowned by that of the logits beside it."""
    outputs = pair.original.reference.result(False).outputs
    sizes = {name: t.numel() for name, t in outputs.items() if t.is_floating_point()}
    large = [name for name, size in sizes.items() if size >= _DROWNS * min(sizes.values())]
    if not large or len(large) == len(sizes) or not pair.original.candidate.backward:
        raise NotApplicable("no output's gradient is drowned by another's")
    silent = {name: torch.zeros((), device="cpu").expand(outputs[name].shape) for name in large}
    yield Trial(
        example=replace(pair.example, upstream={**pair.example.upstream, **silent}),
        label=f"no upstream gradient for {', '.join(large[:3])}",
        trigger=f"when {', '.join(large[:3])} gets no gradient",
        no_grad=False,
    )


def small_inputs(pair: Pair) -> Iterator[Trial]:
    tensors = pair.example.tensors()
    floats = [name for name in pair.example.data if tensors[name].is_floating_point()]
    # Tokens are as small as their embeddings, and a layer's output is no smaller than its bias.
    weights = {
        name: scaled(tensor, _SMALL)
        for name, tensor in pair.reference.weights.items()
        if name in pair.changeable
        and (name.endswith("bias") or (not floats and is_embedding(pair, name)))
        and size_of(tensor.detach()) > 0
    }
    example = pair.example
    if floats:
        example = with_scaled(example, floats, _SMALL)
    elif not weights:
        raise NotApplicable("no input or embedding is known to take smaller values")
    yield Trial(
        example=example,
        weights=weights,
        label=f"activations divided by {1 / _SMALL:g}",
        trigger="when the activations are small",
        # The backward of a norm written by hand cubes 1 / size, which overflows float16 here.
        finite=pair.dtype != torch.float16,
    )
    # Beside a large input, a mistake in a small multiple of another is lost in rounding.
    several = len({id(tensors[name]) for name in floats}) > 1
    if several and not (pair.known_model or pair.example.queries_and_keys):
        yield Trial(
            example=with_scaled(pair.example, floats[:1], _SMALL),
            label=f"{floats[0]} alone divided by {1 / _SMALL:g}",
            trigger=f"when {floats[0]} is small beside the other inputs",
            finite=pair.dtype != torch.float16,
        )


def is_embedding(pair: Pair, name: str) -> bool:
    try:
        owner = pair.reference.plain.get_submodule(name.rpartition(".")[0])
    except AttributeError:
        return False
    return isinstance(owner, torch.nn.Embedding)


def activation_inputs(pair: Pair) -> list[str]:
    """The inputs that may be made larger."""
    tensors, known = pair.example.tensors(), pair.known_model is not None
    return [
        name
        for name in pair.example.data
        if is_unbounded(tensors[name]) or (known and tensors[name].is_floating_point())
    ]


def ranges_on(pair: Pair, trial: Trial) -> ValueRanges:
    request = Request(example=trial.example, weights=trial.weights, grad=pair.plan.grad)
    return value_ranges(pair.reference, request)


def with_milder(make: Callable[[float], Trial], factor: float) -> Trial:
    """The trial for `factor`, which knows how to make a milder one."""
    milder = 2.0 ** (math.log2(factor) // 2)
    return replace(make(factor), milder=partial(with_milder, make, milder) if milder > 1 else None)


def large_inputs(pair: Pair) -> Iterator[Trial]:
    def make(factor: float) -> Trial:
        return Trial(
            example=with_scaled(pair.example, activation_inputs(pair), factor),
            label=f"inputs times {factor:g}",
            trigger=f"when the inputs are {factor:g} times as large",
        )

    yield with_milder(make, _LARGE)
