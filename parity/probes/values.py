"""Probes that change the values of weights and inputs, and nothing else."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.judge.statistics import identical, size_of
from parity.runners.devices import generator
from parity.runners.example import Example
from parity.runners.torch.weights.inference import is_constant
from parity.runners.torch.weights.mapping import is_learnt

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


def other_values(pair: Pair) -> Example:
    """The inputs' own values in another order, which is valid wherever they were."""

    def shuffle(name: str, tensor: Tensor) -> Tensor:
        order = torch.randperm(tensor.numel(), generator=generator(pair.seed, "shuffle", name))
        real = pair.example.real.get(name)
        if tensor.is_floating_point() or real is None:
            return tensor.flatten()[order.to(tensor.device)].view(tensor.shape)
        real = real.to(tensor.device).expand(tensor.shape)
        return tensor.masked_scatter(real, tensor[real].roll(1))

    return with_data(pair.example, shuffle)


def fresh_inputs(pair: Pair) -> Iterator[Trial]:
    example = other_values(pair)
    if example.queries_and_keys:
        # One tensor given as query, key and value would hide a mix-up among them.
        shifts = {name: shift for shift, name in enumerate(example.data)}
        example = example.map_leaves(
            lambda name, t: (
                t.detach().flatten().roll(shifts[name]).view(t.shape) if name in shifts else t
            )
        )
    yield Trial(example=example, label="the inputs' values shuffled")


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
        no_grad=False,
    )


def moved(pair: Pair) -> dict[str, Tensor]:
    """Replacements for the weights that still hold one value throughout, as initialised."""
    weights = {}
    for name, tensor in pair.reference.weights.items():
        if name in pair.changeable and tensor.numel() and is_constant(tensor):
            source = generator(pair.seed, "moved", name)
            drawn = torch.rand(tensor.shape, generator=source, dtype=torch.float32) - 0.5
            if value := float(tensor.detach().flatten()[0]):
                # The sign is kept, since a variance or a temperature must stay positive.
                weights[name] = (value * (1 + drawn)).to(tensor)
            else:
                # A matrix of zeros is given the usual size for its fan-in.
                fan_in = tensor[0].numel() if tensor.ndim > 1 else 4
                weights[name] = (drawn * fan_in**-0.5).to(tensor)
    return weights


def moved_weights(pair: Pair) -> Iterator[Trial | str]:
    weights = moved(pair)
    unmoved = [
        name
        for name, tensor in pair.reference.weights.items()
        if name not in weights and is_learnt(name, tensor) and is_constant(tensor)
    ]
    if unmoved and not pair.original.candidate.backward:
        yield (
            f"{', '.join(unmoved[:3])} still hold their initial constant and could not be paired, "
            "so a candidate that ignores them would pass."
        )
    if not weights:
        raise NotApplicable(
            "the candidate's weights cannot be paired with the reference's for certain"
            if unmoved
            else "no weight is still at its initial constant"
        )
    yield Trial(
        example=pair.example, weights=weights, label=f"{len(weights)} constant weights moved"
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
        # The backward of a norm written by hand cubes 1 / size, which overflows float16 here.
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


def large_inputs(pair: Pair) -> Iterator[Trial]:
    example = with_scaled(pair.example, activation_inputs(pair), _LARGE)
    yield Trial(example=example, label=f"inputs times {_LARGE:g}")
