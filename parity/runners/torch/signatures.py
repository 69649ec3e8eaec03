"""The parameters of a side: a module, a function, or an operator of `torch.ops`."""

import dis
import inspect
from typing import Any

from torch import nn

from parity.runners import tree
from parity.runners.torch.copying import Function
from parity.runners.torch.internals import before_compiling, operator_parameters


def _function_of(module: nn.Module) -> Any:
    inner: Any = before_compiling(module)
    return inner.function if isinstance(inner, Function) else inner.forward


def reads_parameter(module: nn.Module, name: str) -> bool:
    code = getattr(inspect.unwrap(_function_of(module)), "__code__", None)
    loaded = (each.argval for each in dis.get_instructions(code)) if code else ()
    return any(each == name or (isinstance(each, tuple) and name in each) for each in loaded)


def words_in(module: nn.Module) -> list[str]:
    """The short strings in its code, among which are the values that it compares an option with."""
    code = getattr(inspect.unwrap(_function_of(module)), "__code__", None)
    constants = (leaf for _, leaf in tree.leaves(code.co_consts if code else ()))
    return [each for each in constants if isinstance(each, str) and each.isidentifier()]


def parameters_of(module: nn.Module) -> dict[str, inspect.Parameter]:
    """Empty for a function that is written in C."""
    function = _function_of(module)
    try:
        return operator_parameters(function) or dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def parameter_names(module: nn.Module) -> list[str]:
    """Of those that can be given by position."""
    return [
        name
        for name, each in parameters_of(module).items()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
