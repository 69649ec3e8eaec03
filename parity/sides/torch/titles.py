"""What the report calls a module or a function."""

import inspect
from functools import partial
from types import FunctionType

from torch import nn

from parity.sides.torch.copying import Function
from parity.sides.torch.internals import before_compiling


def title(side: object, otherwise: str = "the reference") -> str:
    """Its own name, through whatever only wraps it; `otherwise` if it has none."""
    if (inner := before_compiling(side)) is not side:
        return f"compiled {title(inner, 'function')}"
    if isinstance(side, partial):
        return title(side.func, otherwise)
    if isinstance(side, nn.Module):
        function = _only_function(side) or _wrapped_by_class(side)
        return type(side).__name__ if function is None else title(function, otherwise)
    name = str(getattr(side, "__name__", type(side).__name__))
    owner = getattr(side, "__self__", None)
    if owner is not None and name in ("apply", "forward", "__call__"):
        return owner.__name__ if isinstance(owner, type) else title(owner, otherwise)
    if isinstance(side, FunctionType) and name == "<lambda>":
        # By its code, since this may be a copy.
        functions = {k: v for k, v in side.__globals__.items() if isinstance(v, FunctionType)}
        return next((k for k, v in functions.items() if v.__code__ is side.__code__), otherwise)
    return name


def _wrapped_by_class(module: nn.Module) -> object | None:
    """transformers makes a class named `Func` around each function that a kernel may replace."""
    forward = inspect.getattr_static(type(module), "forward")
    if type(module).__name__ != "Func" or not isinstance(forward, FunctionType):
        return None
    return next(filter(callable, inspect.getclosurevars(forward).nonlocals.values()), None)


def _only_function(module: nn.Module) -> object | None:
    """The callable of a module that holds one, and no setting beside it."""
    own = [v for key, v in vars(module).items() if not key.startswith("_") and key != "training"]
    functions = [value for value in own if callable(value)]
    is_wrapper = isinstance(module, Function) or (
        len(own) == len(functions) == 1 and not module.state_dict()
    )
    return functions[0] if is_wrapper else None
