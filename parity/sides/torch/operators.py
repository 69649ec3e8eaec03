"""Intercepts the operators that a side runs, as `calls.py` does its modules."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.result import Result
from parity.sides.runner import Runner
from parity.sides.torch.internals import DispatchMode, arguments_with_defaults, in_backward


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Among an operator's arguments or results, which nest no deeper than one list."""
    flat = (each for v in values for each in (v if type(v) in (list, tuple) else (v,)))
    return [each for each in flat if isinstance(each, Tensor)]


class Operation:
    """One call of an operator."""

    __slots__ = ("args", "func", "kwargs", "name")

    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs or {}
        #: Such as `add`, or `add_` if it works in place.
        self.name: str = func.overloadpacket.__name__

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def named(self) -> dict[str, Any]:
        return arguments_with_defaults(self.func, self.args, self.kwargs)


#: Makes the call, or another in its place, and returns the result.
Around = Callable[[Operation], Any]


class _Intercepting(DispatchMode):
    def __init__(self, around: Around) -> None:
        super().__init__()
        self._around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(Operation(func, args, kwargs))


def intercepting(around: Around) -> AbstractContextManager[None]:
    return _Intercepting(around).active()


def run_intercepted(
    side: Runner,
    request: Request,
    around: Around,
    start: Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], object] = lambda *_: None,
    end: Callable[[Any], object] = lambda _: None,
) -> Result:
    """One pass of a new copy of the side. `start` is given the weights and inputs that it runs on,
    and `end` what it returns. Raises `SideError`."""
    side.check_indices(request.example)
    instance = side.instance(request.dtype, request.weights, fresh=True, streamed=True)

    def call(module: nn.Module, inputs: Example) -> Any:
        start(instance.tensors, inputs.tensors())
        with intercepting(around):
            returned = request.call(module, inputs)
        end(returned)
        return returned

    def in_backward_only(operation: Operation) -> Any:
        return around(operation) if in_backward() else operation.run()

    with intercepting(in_backward_only) if request.backward else nullcontext():
        return instance.run(replace(request, call=call))
