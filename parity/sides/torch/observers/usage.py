"""What the reference does with its inputs and weights, seen operator by operator.

That tells the probes which changes are valid, which are worth a trial, and what one would cost.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.sides import tree
from parity.sides.example import Example
from parity.sides.request import Request, call_once
from parity.sides.runner import Runner
from parity.sides.torch.indices import check_arguments, run_checked
from parity.sides.torch.operators import Operation, intercepting, run_intercepted, tensors_in


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Their results hold the values of their first argument, perhaps in another order or dtype.
_SAME_VALUES = _operators(
    "_to_copy clone detach alias view _unsafe_view expand slice select squeeze unsqueeze t "
    "permute transpose split split_with_sizes unbind cat stack repeat constant_pad_nd flip roll "
    "index index_select gather embedding masked_fill"
)
# By operator, the arguments that its result is a plain sum of.
_ADDS = {"add": (0, 1), "add_": (0, 1), "addmm": (0,), "convolution": (2,)}
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "convolution": (0, 1)}
# Their results stay the same when a number is added to a whole row.
_CENTRING = _operators(
    "native_layer_norm native_group_norm var var_mean std std_mean _softmax _safe_softmax "
    "_log_softmax logsumexp"
)
_CHOOSING = _operators("topk sort argmax argmin max min amax amin kthvalue median cummax")
# Where one of these writes twice, either value may stay.
_OVERWRITING = frozenset({"scatter", "index_copy", "index_put"})
# A matrix product does about this many multiplications in the time of one pointwise operation.
_PRODUCT_SPEED = 64
# Attention by plain operators makes about this many tensors of scores.
_SCORE_TENSORS = 4


@dataclass
class Usage:
    """Inputs and weights go by name."""

    read: set[str] = field(default_factory=set)
    #: For integers that are used as indices, one more than the largest valid one.
    bounds: dict[str, int] = field(default_factory=dict)
    #: The index that a loss skips, or that an embedding keeps for padding.
    ignored: dict[str, int] = field(default_factory=dict)
    #: Indices that say where to write, and so must not repeat.
    overwriting: set[str] = field(default_factory=set)
    #: What is added into a norm's or a softmax's argument, and what goes into a matrix product.
    centred: set[str] = field(default_factory=set)
    multiplied: set[str] = field(default_factory=set)
    #: What is added into the scores of a maximum or a top-k.
    ranked: set[str] = field(default_factory=set)
    #: What holds the very values that a softmax is given.
    logits: set[str] = field(default_factory=set)
    #: It takes a softmax or an exp, whose result for a row that is all masked is arbitrary.
    exponentiates: bool = False
    #: By input, the operators that choose among its values; under "", among computed ones.
    choices: dict[str, set[str]] = field(default_factory=dict)
    #: The Python numbers that its operators are given.
    constants: set[float] = field(default_factory=set)
    #: What each operator costs, in pointwise operations on one element.
    costs: list[float] = field(default_factory=list)
    #: For each output, the inputs that it is computed from.
    sources: list[set[str]] = field(default_factory=list)
    #: The most elements in any tensor that it is given or makes.
    largest: int = 0
    #: By output, its number of axes.
    ranks: dict[str, int] = field(default_factory=dict)


class _Watcher:
    def __init__(self) -> None:
        self.usage = Usage()
        # By tensor: those whose values it holds, those that it is a sum of, and the
        # inputs that it is computed from.
        self._holds: Any = WeakTensorKeyDictionary()
        self._sums: Any = WeakTensorKeyDictionary()
        self._sources: Any = WeakTensorKeyDictionary()

    def start(self, weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        for name, tensor in {**weights, **inputs}.items():
            self._sums[tensor] = self._holds.setdefault(tensor, set())
            self._holds[tensor].add(name)
        self._sources.update({tensor: {name} for name, tensor in inputs.items()})

    def end(self, returned: Any) -> None:
        outputs = tree.tensors(returned).values()
        self.usage.sources = [self._sources.get(tensor, set()) for tensor in outputs]

    @staticmethod
    def _names(known: Any, values: Iterable[Any]) -> set[str]:
        return {name for tensor in tensors_in(values) for name in known.get(tensor, ())}

    def see(self, operation: Operation) -> Any:
        name, args, usage = operation.name, operation.args, self.usage
        self._see_indices(operation)
        result, given = operation.run(), operation.values
        usage.read |= self._names(self._holds, given)
        usage.constants.update(value for value in given if type(value) in (int, float))
        holds = self._names(self._holds, args[:1]) if name in _SAME_VALUES else set()
        terms = (0,) if name in _SAME_VALUES else _ADDS.get(name, ())
        sums = self._names(self._sums, (args[at] for at in terms))
        sources, results = self._names(self._sources, given), tensors_in([result])
        for tensor in results:
            if holds or sums:
                self._holds[tensor], self._sums[tensor] = holds, sums
            if sources:
                self._sources[tensor] = sources
        self._see_values(name, args)
        if not operation.func.is_view and results and not results[0].is_nested:
            usage.costs.append(_cost(name, args, results[0]))
            usage.largest = max(usage.largest, results[0].numel())
        return result

    def _see_values(self, name: str, args: Any) -> None:
        usage, first = self.usage, self._names(self._sums, args[:1])
        usage.multiplied |= self._names(self._sums, (args[at] for at in _PRODUCTS.get(name, ())))
        by_batch = "batch_norm" in name and any(arg is True for arg in args)
        # A norm written by hand takes its mean from itself.
        if name in _CENTRING or by_batch or (name == "sub" and _is_reduced(args)):
            usage.centred |= first
        usage.ranked |= first if name in _CHOOSING or "max_pool" in name else set()
        usage.exponentiates |= any(word in name for word in ("softmax", "attention", "exp2"))
        usage.exponentiates |= name in ("exp", "exp_", "logsumexp")
        if "softmax" in name or name == "logsumexp":
            usage.logits |= self._names(self._holds, args[:1])
        for source in self._names(self._holds, args[:1]) or [""] if name in _CHOOSING else ():
            usage.choices.setdefault(source, set()).add(name)

    def _see_indices(self, operation: Operation) -> None:
        name, args, usage = operation.name.rstrip("_"), operation.args, self.usage
        overwrites = name in _OVERWRITING and not (name == "index_put" and any(args[3:4]))
        for index, bound, ignored in check_arguments(operation):
            for source in self._holds.get(index, ()):
                usage.bounds[source] = min(bound, usage.bounds.get(source, bound))
                usage.ignored |= {} if ignored is None else {source: ignored}
                usage.overwriting |= {source} if overwrites else set()


def _is_reduced(args: Any) -> bool:
    """Whether a subtraction's second operand is one number for each row of the first."""
    first, second = args[:2]
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and first.ndim == second.ndim > 0 and second.shape[-1] == 1 < first.shape[-1]


def _cost(name: str, args: Any, result: Tensor) -> float:
    if name == "convolution":
        return result.numel() * (1 + math.prod(args[1].shape[1:]) / _PRODUCT_SPEED)
    if name in _PRODUCTS:
        return result.numel() * (1 + float(args[_PRODUCTS[name][0]].shape[-1]) / _PRODUCT_SPEED)
    if "scaled_dot_product" in name:
        return _SCORE_TENSORS * float(math.prod(args[0].shape[:-1]) * args[1].shape[-2])
    # A reduction reads more than it writes. A lookup reads only a part of its table.
    read = () if name in _SAME_VALUES else tensors_in(args)
    return max(tensor.numel() for tensor in (result, *read))


def call_with_constants(changes: Mapping[float, float], module: Any, inputs: Example) -> Any:
    """A call in which these numbers are replaced, wherever they are computed with."""

    def changed(value: Any) -> Any:
        return changes.get(value, value) if type(value) in (int, float) else value

    def run(operation: Operation) -> Any:
        # Any other integer is a size or an axis.
        if torch.Tag.pointwise in operation.func.tags:
            operation.args = tuple(map(changed, operation.args))
        floats = {name: changed(v) for name, v in operation.kwargs.items() if type(v) is float}
        return operation.func(*operation.args, **operation.kwargs | floats)

    with intercepting(run):
        return call_once(module, inputs)


def watch(runner: Runner, example: Example, *, grad: bool) -> Usage:
    """With `grad`, fused layers show their parts. Raises `SideError`."""
    watcher, request = _Watcher(), Request(example=example, grad=grad)
    outputs = run_intercepted(runner, request, watcher.see, watcher.start, watcher.end).outputs
    largest = max([watcher.usage.largest, *(t.numel() for t in example.tensors().values())])
    return replace(watcher.usage, largest=largest, ranks={n: t.ndim for n, t in outputs.items()})


def checked_outputs(runner: Runner, example: Example) -> dict[str, Tensor]:
    """From a pass that checks each index before a kernel uses it. Raises `SideError`."""
    return run_intercepted(runner, Request(example=example), run_checked).outputs
