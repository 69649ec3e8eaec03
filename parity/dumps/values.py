"""The values that pass between the reference's modules, and what each is computed from."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.core.errors import SideError
from parity.sides.example import Example
from parity.sides.request import ModuleCall, Request
from parity.sides.torch.calls import ROOT, layer_pattern
from parity.sides.torch.copying import is_plain
from parity.sides.torch.instance import Instance
from parity.sides.torch.observers.module_log import Place, visit_pass

# Pairing looks at so many rows of each tensor. The verdict looks at all.
_SAMPLED_ROWS = 16
# Autograd's names for residual sums, gates and changes of shape.
_SIMPLE = ("Add", "Mul", "View", "UnsafeView", "Reshape", "Clone", "ToCopy", "Slice", "Alias")


@dataclass(frozen=True)
class Rows:
    """How a value is read as a matrix. In a language model each token is a row."""

    count: int
    #: Those that are no padding; None for all.
    real: tuple[int, ...] | None = None

    def sample(self, matrix: Tensor) -> Tensor:
        """`matrix` has all of the rows, or only the real ones."""
        rows = self.real if self.real and len(matrix) == self.count else range(len(matrix))
        chosen = list(rows[:: math.ceil(len(rows) / _SAMPLED_ROWS)])
        return matrix[chosen].detach().float().cpu().nan_to_num(0, 0, 0)


@dataclass(eq=False)
class Value:
    """A tensor, at the place where it is first seen."""

    place: Place
    #: The module that computed it: the one that returns it or, for an input, the one around that.
    maker: str
    shape: torch.Size
    rows: Rows
    sample: Tensor
    sources: list["Value"] = field(default_factory=list)
    #: It is only a sum or a product of its sources.
    is_simple: bool = False
    #: The model returns it.
    is_result: bool = False
    #: The calls whose first output it is, and those whose first input.
    returned_by: list[ModuleCall] = field(default_factory=list)
    given_to: list[ModuleCall] = field(default_factory=list)

    def real(self) -> Tensor | None:
        """False at padding; None if there is none."""
        if self.rows.real is None:
            return None
        real = torch.zeros(self.rows.count, self.sample.shape[1], dtype=torch.bool)
        return real.index_fill_(0, torch.tensor(self.rows.real), True).view(self.shape)

    def real_rows(self, tensor: Tensor) -> Tensor:
        """A tensor of its shape as a float64 matrix, without padding."""
        matrix = tensor.reshape(self.rows.count, -1).double()
        return matrix if self.rows.real is None else matrix[list(self.rows.real)]

    @property
    def kind(self) -> object:
        """The same for this value in every layer."""
        return layer_pattern(self.place.call.name), *self.place[1:]

    @property
    def title(self) -> str:
        call, is_input, number = self.place
        tensor = "input" if is_input else f"output {number}" if number else "output"
        again = f", in its call {call.number + 1}" if call.number else ""
        return f"the {tensor} of {call.name or 'the model'}{again}"


def upstream(
    values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> set[Value]:
    """These values and all that they are computed from, short of those at which to `stop`."""
    pending, found = list(values), set[Value]()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += (source for source in value.sources if not stop(source))
    return found


def around(names: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    return ".".join(os.path.commonprefix([name.split(".") for name in names]))  # noqa: RUF071


def _rows_of(shape: torch.Size, example: Example) -> Rows | None:
    """None if it has padding that does not fill whole rows, as attention weights have."""
    count = math.prod(shape[: min(2, len(shape) - 1)])
    masks = [m for m in example.real.values() if m.shape[2:].numel() == 1 and not m.all()]
    for mask in masks:
        if mask.numel() == count and (len(shape) == 2 or shape[:2] == mask.shape[:2]):
            return Rows(count, tuple(mask.flatten().nonzero().flatten().tolist()))
    is_padded = len(shape) > 2 and any(mask.shape[1] in shape[1:] for mask in masks)
    return None if is_padded else Rows(count)


def trace_values(instance: Instance, request: Request) -> list[Value]:
    """In the order of the pass. `instance` is changed, so it has to be a fresh one."""
    for weight in filter(is_plain, instance.module.parameters()):
        weight.requires_grad_()
    with suppress(SideError):
        return _trace(instance, replace(request, grad=True))
    return _trace(instance, replace(request, grad=False))


def _trace(instance: Instance, request: Request) -> list[Value]:
    values: list[Value] = []
    by_node: dict[tuple[Any, int], Value] = {}
    untracked: Any = WeakTensorKeyDictionary()

    def visit(place: Place, maker: str, tensor: Tensor) -> None:
        edge = tensor.grad_fn, tensor.output_nr
        known: Any = by_node if tensor.grad_fn else untracked
        key = edge if tensor.grad_fn else tensor
        if key not in known and (rows := _rows_of(tensor.shape, request.example)):
            sample = rows.sample(tensor.reshape(rows.count, -1))
            value = Value(place, maker, tensor.shape, rows, sample, is_simple=True)
            pending, seen = [edge], set()
            while pending:
                if (step := pending.pop()) in by_node:
                    value.sources.append(by_node[step])
                elif (node := step[0]) is not None and node not in seen:
                    seen.add(node)
                    value.is_simple &= node.name().removesuffix("Backward0") in _SIMPLE
                    pending += node.next_functions
            value.is_simple |= place.call == ROOT and place.is_input
            known[key] = value
            values.append(value)
        if key in known and place.is_input:
            known[key].given_to.append(place.call)
        elif key in known:
            known[key].is_result |= place.call == ROOT
            known[key].returned_by += [place.call] * (place.number == 0)

    visit_pass(instance, request, visit)
    if not by_node:  # With no graph, each value may depend on all before it.
        for earlier, later in pairwise(values):
            later.sources, later.is_simple = [earlier], False
    return values
