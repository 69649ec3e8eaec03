"""Intercepts the calls of chosen modules.

Not with hooks: torch's transformer layers leave their fast path when they find one, and a side's
own hooks are part of the module that we want to judge.
"""

import inspect
import re
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from parity.sides import tree
from parity.sides.request import ModuleCall
from parity.sides.torch.copying import Function
from parity.sides.torch.internals import CALL_OVERRIDE, in_backward, plain_call

#: The key of a call's first tensor, going in or coming out, whatever each side calls it.
MAIN = ""
Change = Callable[[str, Tensor], Tensor]


ROOT = ModuleCall("")


def layer_pattern(name: str) -> str:
    """The name with `*` for each index, which is the same for a module in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@dataclass(frozen=True)
class Invocation:
    call: ModuleCall
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_inputs(self, change: Change, like: nn.Module | None = None) -> "Invocation":
        """Tensors go by their argument's name: that of `like`, where this module has another."""
        change, names = _keyed(change), _positional_names(self.module)
        if like is not None and (known := _positional_names(like)) != names:
            pairs = zip_longest(names, known, fillvalue="")
            names = tuple(own if own in known else other or own for own, other in pairs)

        def changed(name: str, value: Any) -> Any:
            # A mapping may be state that the module fills, so it has to stay the same object.
            if isinstance(value, Tensor | tuple | list) and tree.tensors(value):
                return tree.map_tensors(change, value, name)
            return value

        args = tuple(
            changed(names[i] if i < len(names) else str(i), arg) for i, arg in enumerate(self.args)
        )
        return replace(self, args=args, kwargs={k: changed(k, v) for k, v in self.kwargs.items()})


def with_outputs(result: Any, change: Change) -> Any:
    change = _keyed(change)
    before = tree.tensors(result)
    after = {name: change(name, tensor) for name, tensor in before.items()}
    if all(after[name] is tensor for name, tensor in before.items()):
        return result
    return tree.map_tensors(lambda name, _: after[name], result)


def _keyed(change: Change) -> Change:
    """`change` once for each tensor, since `query is key` selects a path in attention modules."""
    done: dict[int, Tensor] = {}

    def once(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = change(name if done else MAIN, tensor)
        return done[id(tensor)]

    return once


def _positional_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, Function):
        return _parameters_of(module.function) if inspect.isfunction(module.function) else ()
    forward = inspect.getattr_static(type(module), "forward", None)
    return _parameters_of(forward)[1:] if inspect.isfunction(forward) else ()  # Not in TorchScript.


def _parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def is_intercepted(module: nn.Module) -> bool:
    return CALL_OVERRIDE in vars(module)


@contextmanager
def intercepted(
    modules: Mapping[str, nn.Module], around: Callable[[Invocation], Any]
) -> Iterator[None]:
    """Have `around` make each call of `modules`, other than a recomputation during backward."""
    counts: Counter[str] = Counter()
    thread = threading.get_ident()

    def wrap(name: str, compiled: Any) -> Callable[..., Any]:
        def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            function = compiled or plain_call(module)
            if torch.compiler.is_compiling() or in_backward() or threading.get_ident() != thread:
                return function(*args, **kwargs)
            counts[name] += 1
            return around(
                Invocation(ModuleCall(name, counts[name] - 1), module, args, kwargs, function)
            )

        return wrapper

    before = {name: vars(module).get(CALL_OVERRIDE) for name, module in modules.items()}
    try:
        for name, module in modules.items():
            vars(module)[CALL_OVERRIDE] = types.MethodType(wrap(name, before[name]), module)
        yield
    finally:
        for name, module in modules.items():
            vars(module).pop(CALL_OVERRIDE, None)
            if before[name] is not None:
                vars(module)[CALL_OVERRIDE] = before[name]
