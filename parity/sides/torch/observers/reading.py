"""Which elements of its inputs the reference reads.

Each input has a twin that holds its elements' numbers. An operator that only moves values is run on
the twins too. Any other operator reads the elements whose numbers its arguments' twins hold.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.sides import tree
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.internals import without_modes
from parity.sides.torch.operators import Operation, run_intercepted, tensors_in

_COPIES = frozenset({"_to_copy", "clone"})
_MOVES = frozenset(
    {"index", "index_select", "gather", "embedding", "repeat", "flip", "roll", "_unsafe_view"}
)
_JOINS = frozenset({"cat", "stack"})
# They look at their first argument's shape alone, or replace its values.
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "new_")
_OVERWRITES = frozenset({"copy_", "zero_", "fill_"})


class _Reader:
    def start(self, weights: object, inputs: Mapping[str, Tensor]) -> None:
        self._twins: Any = WeakTensorKeyDictionary()
        self._numbers: dict[str, Tensor] = {}
        start = 1  # 0 is for values that come from no input.
        for name, tensor in inputs.items():
            if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
                continue
            if tensor not in self._twins:
                numbers = torch.arange(start, start + tensor.numel(), device=tensor.device)
                self._twins[tensor], start = numbers.view(tensor.shape), start + tensor.numel()
            self._numbers[name] = self._twins[tensor].cpu().clone()
        self._read = torch.zeros(start, dtype=torch.bool, device="cpu")

    def read(self, values: Any) -> None:
        for tensor in tree.tensors(values).values():
            if tensor in self._twins:
                self._read[self._twins[tensor].cpu()] = True

    @property
    def found(self) -> dict[str, Tensor]:
        return {name: self._read[numbers] for name, numbers in self._numbers.items()}

    def _twin(self, tensor: Tensor) -> Tensor:
        known = self._twins.get(tensor)
        return torch.zeros_like(tensor, dtype=torch.long) if known is None else known

    def _moved(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """The twins of the result; None if the operator does more than move values."""
        if name in _COPIES:
            return self._twin(args[0]).to(result.device, copy=True)
        if name in _JOINS:
            return func([self._twin(each) for each in args[0]], *args[1:], **kwargs)
        if name in ("view", "_unsafe_view"):  # A twin's strides may not allow a view.
            fits = result.numel() == args[0].numel()
            return self._twin(args[0]).reshape(result.shape) if fits else None
        if name in _MOVES or (func.is_view and name != "as_strided" and "complex" not in name):
            return func(self._twin(args[0]), *args[1:], **kwargs)
        return None

    def see(self, operation: Operation) -> Any:
        func, name, args, kwargs = operation.func, operation.name, operation.args, operation.kwargs
        result = operation.run()
        if name.startswith(_SHAPE_ONLY) or not any(t in self._twins for t in tensors_in(args)):
            return result
        with without_modes():
            if name in _OVERWRITES:
                self.read(args[1:])
                self._twin(args[0]).zero_()
            elif (twins := self._moved(func, name, args, kwargs, result)) is not None:
                pairs = (tree.tensors(each).values() for each in (result, twins))
                self._twins.update(dict(zip(*pairs, strict=True)))
            else:
                self.read((args, {key: value for key, value in kwargs.items() if key != "out"}))
        return result


def elements_read(runner: Runner, example: Example) -> dict[str, Tensor]:
    """For each input that holds floating-point data, where it is read. Raises `SideError`."""
    reader = _Reader()
    run_intercepted(runner, Request(example=example), reader.see, reader.start, reader.read)
    return reader.found
