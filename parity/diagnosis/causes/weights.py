"""Causes in which weights are not the ones that they should be."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import combinations, islice, product

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.sides.torch.alterations import OUTPUT, Alteration, at_boundary, on_tensors
from parity.sides.torch.calls import MAIN, layer_pattern
from parity.sides.torch.weights.inference import is_constant

# Kinds of weight that are tried, and pairs of them: a transformer layer has up to 16 and 20.
_WEIGHTS, _PAIRS = 32, 64
# Few convolution filters are wider.
_TAPS = 15
_THIRDS = ("first", "second", "last")


class _Weights:
    def __init__(self, experiments: Experiments) -> None:
        self.all: Mapping[str, Tensor] = dict(experiments.instance.module.named_parameters())
        names = {tensor: name for name, tensor in self.all.items()}
        used = (names[t] for op in experiments.ops for t in op.floats if t in names)
        #: Those that the module at fault computes with.
        self.used = list(dict.fromkeys(used))

    def in_all_layers(self, *names: str) -> list[str]:
        patterns = set(map(layer_pattern, names))
        return [name for name in self.all if layer_pattern(name) in patterns]

    def with_biases(self, names: list[str]) -> list[str]:
        biases = (name.removesuffix("weight") + "bias" for name in names)
        return [*names, *(name for name in biases if name in self.all)]

    def groups(self, wanted: Callable[[str, Tensor], bool]) -> Iterator[tuple[str, list[str]]]:
        """Each weight alone, and then the same weight in all layers, under a label."""
        names = [name for name in self.used if wanted(name, self.all[name])][:_WEIGHTS]
        yield from ((name, [name]) for name in names)
        for label in dict.fromkeys(map(layer_pattern, names)):
            if len(like := self.in_all_layers(label)) > 1:
                yield label, like

    def changed(self, names: list[str], change: Callable[[Tensor], Tensor]) -> Alteration:
        return on_tensors({self.all[name]: change for name in names})

    def replaced(self, names: list[str], by: list[str]) -> Alteration:
        others = {self.all[one]: self.all[other] for one, other in zip(names, by, strict=True)}
        return self.changed(names, others.__getitem__)


def _packed_axis(tensor: Tensor) -> int | None:
    """The axis along which a weight may hold queries, keys and values."""
    if tensor.ndim == 1:
        return 0 if len(tensor) % 3 == 0 else None
    return next((a for a in (0, 1) if tensor.shape[a] == 3 * tensor.shape[1 - a]), None)


def _without_third(third: int, tensor: Tensor) -> Tensor:
    return torch.cat([part * (n != third) for n, part in enumerate(tensor.chunk(3))])


def bias(experiments: Experiments) -> Hypotheses:
    weights = _Weights(experiments)
    groups = list(weights.groups(lambda n, t: "bias" in n.rpartition(".")[2] and bool(t.any())))
    for label, names in groups:
        yield f"the bias {label} is dropped", weights.changed(names, torch.zeros_like)
    if len(every := [label for label, names in groups if len(names) == 1]) > 1:
        names = weights.in_all_layers(*every)
        yield "every bias in it is dropped", weights.changed(names, torch.zeros_like)
    for (label, names), (third, word) in product(groups, enumerate(_THIRDS)):
        if weights.all[names[0]].ndim == 1 and _packed_axis(weights.all[names[0]]) == 0:
            alteration = weights.changed(names, partial(_without_third, third))
            yield f"the {word} third of the bias {label} is dropped", alteration


def _thirds_swapped(first: int, second: int, tensor: Tensor) -> Tensor:
    axis = _packed_axis(tensor) or 0
    parts = list(tensor.chunk(3, axis))
    parts[first], parts[second] = parts[second], parts[first]
    return torch.cat(parts, axis)


def misplaced(experiments: Experiments) -> Hypotheses:
    weights = _Weights(experiments)
    for label, names in weights.groups(lambda _, t: t.ndim > 1 and t.shape[-1] == t.shape[-2] > 1):
        yield f"{label} is transposed", weights.changed(names, lambda t: t.mT)
    for label, names in weights.groups(lambda _, t: t.ndim > 1 and 1 < t.shape[-1] <= _TAPS):
        flipped = weights.changed(names, lambda t: t.flip(list(range(min(2, t.ndim - 1), t.ndim))))
        yield f"the taps of {label} are in reverse order", flipped
    yield from _swaps(weights, experiments.culprit.name)
    for label, names in weights.groups(lambda _, t: t.ndim == 2 and _packed_axis(t) is not None):
        for first, second in combinations(range(3), 2):
            text = f"the {_THIRDS[first]} and {_THIRDS[second]} thirds of {label} are swapped"
            for chosen in (weights.with_biases(names), names):
                yield text, weights.changed(chosen, partial(_thirds_swapped, first, second))


def _swaps(weights: _Weights, module: str) -> Hypotheses:
    # A single layer's partner in a swap is its sibling, and so outside it.
    around = module.rpartition(".")[0] if len(weights.used) <= 2 else module
    near = [name for name in weights.all if not around or name.startswith(f"{around}.")]
    pairs = [
        (first, second)
        for first, second in product(weights.used, near)
        if weights.all[first].shape == weights.all[second].shape
        and not (first.endswith("bias") or second.endswith("bias"))
        and (second not in weights.used or first < second)
    ]
    for first, second in pairs[:_PAIRS]:
        for ones, others in _sets_of(weights, first, second):
            if second not in weights.used:  # Seen from one of the two, a copy looks like a swap.
                yield f"{second} is used in the place of {first}", weights.replaced(ones, others)
            yield (
                f"{first} and {second} are swapped",
                weights.replaced(ones + others, others + ones),
            )


def _sets_of(weights: _Weights, first: str, second: str) -> Iterator[tuple[list[str], list[str]]]:
    """The two weights, with their biases and without, in this layer and in all."""
    ones, others = weights.in_all_layers(first), weights.in_all_layers(second)
    in_all = [(ones, others)] if ones != others and 1 < len(ones) == len(others) else []
    for ones, others in [([first], [second]), *in_all]:
        wider = weights.with_biases(ones), weights.with_biases(others)
        if len(ones) < len(wider[0]) == len(wider[1]):
            yield wider
        yield ones, others


def ignored(experiments: Experiments) -> Hypotheses:
    weights = _Weights(experiments)
    for label, names in weights.groups(lambda name, t: t.ndim == 1 and "bias" not in name):
        yield f"{label} is ignored", weights.changed(names, torch.ones_like)
        for step in (1, -1):  # Gemma's norms store their gain less 1.
            moved = weights.changed(names, partial(torch.add, other=step))
            yield f"it uses {step} + {label} in the place of {label}", moved
        if len(both := weights.with_biases(names)) > len(names):
            fills = {
                weights.all[n]: torch.ones_like if n in names else torch.zeros_like for n in both
            }
            yield f"{label} and its bias are ignored", on_tensors(fills)


def initial(experiments: Experiments) -> Hypotheses:
    """For the buffers that a probe moved off 0 or 1."""
    failure, tensors = experiments.failure, experiments.instance.tensors
    for name in failure.trial.weights:
        before, tensor = failure.pair.reference.weights[name], tensors.get(name)
        if tensor is not None and not isinstance(tensor, nn.Parameter) and is_constant(before):
            text = f"{name} is ignored, as if it were still {float(before.flatten()[0]):g}"
            yield text, on_tensors({tensor: before.to})


def _output_times(value: float) -> Alteration:
    return at_boundary(OUTPUT, MAIN, lambda tensor: tensor * value)


def _weights_times(weights: _Weights, names: list[str], value: float) -> Alteration:
    return weights.changed(names, lambda tensor: tensor * value)


def factor(experiments: Experiments) -> Hypotheses:
    weights = _Weights(experiments)
    groups = islice(weights.groups(lambda _, t: bool(t.any())), 4)
    makers: dict[str, Callable[[float], Alteration]] = {"its output": _output_times}
    makers |= {label: partial(_weights_times, weights, names) for label, names in groups}
    for label, make in makers.items():
        # A factor of 0 is not reported: zeros could come from anything.
        if value := fit(experiments, make, given=1, first=1.01):
            yield f"{label} is scaled by {factor_text(value)}", make(value)
