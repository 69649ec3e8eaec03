"""Passes with none of the engine's own work in them, for measuring."""

from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.sides.devices import generator, synchronize
from parity.sides.example import Example
from parity.sides.inputs import private_inputs, upstream_gradient
from parity.sides.request import call_once
from parity.sides.result import Result, named_outputs
from parity.sides.runner import Runner

# The inputs of one sample's passes may take this much together. Past it, they are used again.
_INPUT_BYTES = 2**28


def wants_backward(pair: Pair) -> bool:
    """Backward is measured too, unless the checks include forward and leave it out."""
    return pair.plan.grad and ("backward" in pair.plan.checks or "forward" not in pair.plan.checks)


def varied(example: Example, *draw: int) -> Example:
    """With its data scaled down a little, so that no result from an earlier call fits it."""
    factor = 1 - float(torch.rand((), generator=generator(0, "timed", *draw), device="cpu")) / 4
    tensors = example.tensors()
    data = (name for name in example.data if tensors[name].is_floating_point())
    return example.with_values({name: tensors[name] * factor for name in data})


class BarePasses:
    """Inputs and upstream gradients are made beforehand, and the first pass only warms up."""

    def __init__(self, side: Runner, example: Example, backward: bool) -> None:
        self._side, self._backward = side, backward
        self._function, self._example = side.function(), example.to(side.device)
        self._weights = list(side.instance().tensors.values()) if backward else []
        self._upstream: dict[str, Tensor] = {}
        self._inputs = [private_inputs(self._example, grad=backward)]
        self._last: Any = None
        with side.running("warm-up"):
            self.one_pass()

    def prepare(self, sample: int, count: int) -> None:
        """Make the inputs for `run`. Its last pass gets `varied(example, sample, 0)`."""
        size = sum(t.numel() * t.element_size() for t in self._example.tensors().values())
        distinct = range(min(count, _INPUT_BYTES // max(size, 1) + 1))
        drawn = (varied(self._example, sample, number) for number in distinct)
        made = [private_inputs(each, grad=self._backward) for each in drawn]
        self._inputs = list(islice(cycle(made), count))[::-1]

    def one_pass(self, number: int = 0) -> Any:
        inputs, leaves = self._inputs[number]
        with torch.set_grad_enabled(self._backward):
            returned = call_once(self._function, inputs)
        outputs = named_outputs(returned) if self._backward else {}
        if live := {n: t for n, t in outputs.items() if isinstance(t, Tensor) and t.requires_grad}:
            for name in live.keys() - self._upstream.keys():
                seed, dtype = self._side.seed, self._side.dtype
                self._upstream[name] = upstream_gradient(name, live[name], inputs, seed, dtype)
            torch.autograd.backward(list(live.values()), [self._upstream[name] for name in live])
            for tensor in (*leaves.values(), *self._weights):
                tensor.grad = None
        return returned

    def run(self) -> None:
        with self._side.running("speed"):
            for number in range(len(self._inputs)):
                self._last = self.one_pass(number)
            synchronize(self._side.device)

    def last_result(self) -> Result:
        result = Result()
        result.add_outputs(self._last)
        return result
