"""The parameters of a side: a module, a function, or an operator of `torch.ops`."""

import inspect
from typing import Any

from torch import nn

from parity.sides.runner import Runner
from parity.sides.torch.copying import Function
from parity.sides.torch.internals import before_compiling, operator_parameters


def _function_of(module: nn.Module) -> Any:
    inner: Any = before_compiling(module)
    return inner.function if isinstance(inner, Function) else inner.forward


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


def own_parameters(side: Runner) -> list[str] | None:
    """None if the function that takes them is the reference's own."""
    module, plain = (before_compiling(each) for each in (side.instance().module, side.plain))
    shared = inspect.getattr_static(module, "forward") is inspect.getattr_static(plain, "forward")
    return None if shared and not isinstance(module, Function) else list(parameters_of(module))
