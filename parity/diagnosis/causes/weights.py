"""Causes in which weights are not the ones that they should be."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.diagnosis.causes.operations import OUTPUT, Alteration, Op
from parity.sides.torch.calls import MAIN, layer_pattern
from parity.sides.torch.weights.inference import is_constant

# Kinds of weight that are tried, and pairs of them: a transformer layer has up to 16 and 20.
_WEIGHTS, _PAIRS = 32, 64
# Few filters are wider.
_TAPS = 15
_THIRDS = ("first", "second", "last")


class _Weights:
    def __init__(self, experiments: Experiments) -> None:
        self.all: Mapping[str, Tensor] = dict(experiments.instance.module.named_parameters())
        names = {id(tensor): name for name, tensor in self.all.items()}
        used = (names.get(id(tensor)) for op in experiments.ops for tensor in op.floats)
        #: Those that the module at fault computes with.
        self.used = [name for name in dict.fromkeys(used) if name]

    def groups(self, wanted: Callable[[str, Tensor], bool]) -> Iterator[tuple[str, list[str]]]:
        """Each weight alone, and then with its like in the other layers, under a label."""
        names = [name for name in self.used if wanted(name, self.all[name])][:_WEIGHTS]
        for name in names:
            yield name, [name]
        for label in dict.fromkeys(map(layer_pattern, names)):
            if len(like := [name for name in self.all if layer_pattern(name) == label]) > 1:
                yield label, like

    def replaced(self, values: Mapping[str, Callable[[], Tensor]]) -> Alteration:
        by_id = {id(self.all[name]): value for name, value in values.items()}

        def apply(op: Op) -> object:
            return op.with_floats(lambda t: by_id[id(t)]() if id(t) in by_id else t).run()

        return Alteration(lambda op: any(id(t) in by_id for t in op.floats), apply)

    def changed(self, names: list[str], change: Callable[[Tensor], Tensor]) -> Alteration:
        return self.replaced({name: partial(change, self.all[name]) for name in names})


def _packed_axis(tensor: Tensor) -> int | None:
    """The axis along which a weight may hold queries, keys and values."""
    if tensor.ndim == 1:
        return 0 if len(tensor) % 3 == 0 else None
    return next((a for a in (0, 1) if tensor.shape[a] == 3 * tensor.shape[1 - a]), None)


def _without_third(third: int, tensor: Tensor) -> Tensor:
    return torch.cat([part * (n != third) for n, part in enumerate(tensor.chunk(3))])


def bias(experiments: Experiments) -> Iterator[Hypothesis]:
    weights = _Weights(experiments)
    groups = list(
        weights.groups(lambda name, t: "bias" in name.rpartition(".")[2] and bool(t.any()))
    )
    for label, names in groups:
        yield Hypothesis(f"the bias {label} is dropped", weights.changed(names, torch.zeros_like))
    if len(every := [label for label, names in groups if len(names) == 1]) > 1:
        like = [
            name for name in weights.all if layer_pattern(name) in set(map(layer_pattern, every))
        ]
        yield Hypothesis("every bias in it is dropped", weights.changed(like, torch.zeros_like))
    for label, names in groups:
        if weights.all[names[0]].ndim == 1 and _packed_axis(weights.all[names[0]]) == 0:
            for third, word in enumerate(_THIRDS):
                alteration = weights.changed(names, partial(_without_third, third))
                yield Hypothesis(f"the {word} third of the bias {label} is dropped", alteration)


def _with_bias(weights: _Weights, names: list[str]) -> list[str]:
    biases = (name.removesuffix("weight") + "bias" for name in names)
    return [*names, *(name for name in biases if name in weights.all)]


def _thirds_swapped(first: int, second: int, tensor: Tensor) -> Tensor:
    axis = _packed_axis(tensor) or 0
    parts = list(tensor.chunk(3, axis))
    parts[first], parts[second] = parts[second], parts[first]
    return torch.cat(parts, axis)


def misplaced(experiments: Experiments) -> Iterator[Hypothesis]:
    weights = _Weights(experiments)
    for label, names in weights.groups(lambda _, t: t.ndim > 1 and t.shape[-1] == t.shape[-2] > 1):
        yield Hypothesis(f"{label} is transposed", weights.changed(names, lambda t: t.mT))
    for label, names in weights.groups(lambda _, t: t.ndim > 1 and 1 < t.shape[-1] <= _TAPS):
        flipped = weights.changed(names, lambda t: t.flip(list(range(min(2, t.ndim - 1), t.ndim))))
        yield Hypothesis(f"the taps of {label} are in reverse order", flipped)
    yield from _swaps(experiments, weights)
    for label, names in weights.groups(lambda _, t: t.ndim == 2 and _packed_axis(t) is not None):
        for first, second in itertools.combinations(range(3), 2):
            text = f"the {_THIRDS[first]} and {_THIRDS[second]} thirds of {label} are swapped"
            for chosen in (_with_bias(weights, names), names):
                swap = partial(_thirds_swapped, first, second)
                yield Hypothesis(text, weights.changed(chosen, swap))


def ignored(experiments: Experiments) -> Iterator[Hypothesis]:
    weights = _Weights(experiments)
    for label, names in weights.groups(lambda name, t: t.ndim == 1 and "bias" not in name):
        yield Hypothesis(f"{label} is ignored", weights.changed(names, torch.ones_like))
        for text, step in (("1 + ", 1), ("-1 + ", -1)):  # Gemma's norms store their gain less 1.
            moved = weights.changed(names, partial(torch.add, other=step))
            yield Hypothesis(f"it uses {text}{label} in the place of {label}", moved)
        if len(both := _with_bias(weights, names)) > len(names):
            plain = {
                name: partial(torch.full_like, weights.all[name], float(name in names))
                for name in both
            }
            yield Hypothesis(f"{label} and its bias are ignored", weights.replaced(plain))


def initial(experiments: Experiments) -> Iterator[Hypothesis]:
    """For the buffers that a probe moved off 0 or 1, one use at a time and all together."""
    failure, tensors = experiments.failure, experiments.instance.tensors
    for name in failure.trial.weights:
        before, tensor = failure.pair.reference.weights[name], tensors.get(name)
        if tensor is None or isinstance(tensor, nn.Parameter) or not is_constant(before):
            continue

        def apply(op: Op, tensor: Tensor = tensor, before: Tensor = before) -> object:
            return op.with_floats(lambda t: before.to(t) if t is tensor else t).run()

        def reads(op: Op, tensor: Tensor = tensor) -> bool:
            return any(each is tensor for each in op.floats)

        text = f"{name} is ignored, as if it were still {float(before.flatten()[0]):g}"
        yield Hypothesis(text, Alteration(reads, apply))


def _swaps(experiments: Experiments, weights: _Weights) -> Iterator[Hypothesis]:
    # A layer's partner in a swap is its sibling, and so outside it.
    around = (
        experiments.culprit.name.rpartition(".")[0]
        if len(weights.used) <= 2
        else experiments.culprit.name
    )
    near = [name for name in weights.all if not around or name.startswith(f"{around}.")]
    pairs = [
        (reference, other)
        for reference in weights.used
        for other in near
        if other != reference
        and weights.all[reference].shape == weights.all[other].shape
        and not reference.endswith("bias")
        and not other.endswith("bias")
        and (other not in weights.used or reference < other)
    ]
    for first, second in pairs[:_PAIRS]:
        for ones, others in _sets_of(weights, first, second):
            there = {
                a: partial(weights.all.__getitem__, b) for a, b in zip(ones, others, strict=True)
            }
            back = {
                b: partial(weights.all.__getitem__, a) for a, b in zip(ones, others, strict=True)
            }
            if second not in weights.used:  # Seen from one of the two, a copy looks like a swap.
                yield Hypothesis(
                    f"{second} is used in the place of {first}", weights.replaced(there)
                )
            yield Hypothesis(f"{first} and {second} are swapped", weights.replaced(there | back))


def _sets_of(weights: _Weights, first: str, second: str) -> Iterator[tuple[list[str], list[str]]]:
    """The two weights, with their biases and without, in this layer and in all."""
    layers = [
        [n for n in weights.all if layer_pattern(n) == layer_pattern(name)]
        for name in (first, second)
    ]
    options = [([first], [second])]
    if layer_pattern(first) != layer_pattern(second) and 1 < len(layers[0]) == len(layers[1]):
        options.append((layers[0], layers[1]))
    for ones, others in options:
        wider = _with_bias(weights, ones), _with_bias(weights, others)
        if len(ones) < len(wider[0]) == len(wider[1]):
            yield wider
        yield ones, others


def _output_times(value: float) -> Alteration:
    return Alteration(
        lambda op: op.name == OUTPUT and op.place == MAIN, lambda op: op.args[0] * value
    )


def factor(experiments: Experiments) -> Iterator[Hypothesis]:
    # An output of zeros, or none at all, could come from anything.
    if value := fit(experiments, _output_times, given=1, first=1.01):
        yield Hypothesis(f"its output is scaled by {factor_text(value)}", _output_times(value))
    weights = _Weights(experiments)
    for label, names in itertools.islice(weights.groups(lambda _, t: bool(t.any())), 4):

        def make(times: float, names: list[str] = names) -> Alteration:
            return weights.changed(names, lambda tensor: tensor * times)

        if value := fit(experiments, make, given=1, first=1.01):
            yield Hypothesis(f"{label} is scaled by {factor_text(value)}", make(value))
