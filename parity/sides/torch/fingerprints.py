"""A value that is equal for two modules if they hold the same code and settings, weights aside."""

import functools
import types

from torch import Tensor, nn

from parity.sides.torch.closures import PLAIN, parts_of
from parity.sides.torch.internals import REGISTERS

# A kernel's settings lie a few steps in: in a partial, in an object, in a closure.
_DEPTH = 6


def own_fingerprint(module: nn.Module) -> object:
    """Without its children. An attribute that only says which layer it is in is left out."""
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in REGISTERS and not (type(value) is int and _is_index(name))
    }
    tensors = {
        **dict(module.named_parameters(recurse=False)),
        **dict(module.named_buffers(recurse=False)),
    }
    return type(module), _of(attributes, _DEPTH), _of(tensors, 1)


def fingerprint(module: nn.Module) -> object:
    return tuple((name, own_fingerprint(part)) for name, part in module.named_modules())


def _is_index(name: str) -> bool:
    return name.endswith(("idx", "index", "_id", "_number", "_num")) and "layer" in name


def _of(value: object, depth: int) -> object:
    if isinstance(value, PLAIN):
        return type(value), value
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, nn.Module) or not depth:
        return type(value)
    if isinstance(value, types.MethodType):
        return _of(value.__func__, depth), _of(value.__self__, depth - 1)
    if isinstance(value, dict):
        # Hooks are keyed by a counter.
        items = ((k if isinstance(k, str) else None, v) for k, v in value.items())
        return tuple((key, _of(item, depth - 1)) for key, item in items)
    if isinstance(value, types.FunctionType | functools.partial | tuple | list):
        parts = tuple(_of(part, depth - 1) for _, part in parts_of(value))
        return getattr(value, "__code__", None), parts
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if not getattr(value, "__dict__", None):
        return type(value), repr(value) if " at 0x" not in repr(value) else None
    if type(value).__name__.endswith("Config"):  # Its private keys only say which code to run.
        return _of({k: v for k, v in vars(value).items() if not k.startswith("_")}, 2)
    return type(value), _of(vars(value), depth - 1)
