"""Finds out whether a 16-bit reference makes its choices in float32, as many routers do on purpose.

No 16-bit rounding then lies between its inputs and its top-k, so none excuses another choice.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from parity.core.errors import SideError
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.choices import RANKING
from parity.sides.torch.internals import DispatchMode

# Among the names that a tensor was computed from, this stands for any result stored in 16 bits.
_ROUNDED = frozenset({"rounded to 16 bits"})


class _Sources(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.of: Any = WeakTensorKeyDictionary()
        self.deciding: frozenset[str] = frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = tree.tensors([args, kwargs]).values()
        names = frozenset[str]().union(*(self.of.get(tensor, ()) for tensor in given))
        if func.overloadpacket.__name__ in RANKING and args[0].is_floating_point():
            self.deciding |= _ROUNDED if args[0].itemsize <= 2 else names
        for tensor in tree.tensors(result).values():
            stored = tensor.is_floating_point() and tensor.itemsize <= 2 and not func.is_view
            self.of[tensor] = _ROUNDED if stored or names >= _ROUNDED else names
        return result


def deciding_in_float32(runner: Runner, request: Request) -> frozenset[str]:
    """The inputs and weights that its choices rest on; none if any choice rests on a rounding."""
    instance, sources = runner.instance(None, request.weights, fresh=True), _Sources()

    def call(module: nn.Module, inputs: Example) -> Any:
        for name, tensor in {**instance.tensors, **inputs.tensors()}.items():
            sources.of[tensor] = frozenset({name})
        with sources.active():
            return request.call(module, inputs)

    with suppress(SideError):
        instance.run(replace(request, call=call, backward=False))
        return frozenset() if sources.deciding >= _ROUNDED else sources.deciding
    return frozenset()
