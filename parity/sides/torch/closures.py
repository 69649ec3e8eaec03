"""The modules and tensors that a function uses, and copies of it that use copies of them."""

import copy
import functools
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from parity.sides import tree

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
#: Values that lead to no tensor.
PLAIN = (str, int, float, type(None), type, types.ModuleType)


def _globals_used(function: types.FunctionType) -> dict[str, Any]:
    codes, names = [function.__code__], set[str]()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    used = {name: function.__globals__.get(name) for name in sorted(names)}
    return {
        name: value
        for name, value in used.items()
        if isinstance(value, nn.Module | Tensor)
        or (_is_users(function) and _is_users(value) and not isinstance(value, PLAIN))
    }


def _is_users(value: object) -> bool:
    """False for a library's function, whose helpers are many and lead nowhere that matters."""
    return not isinstance(value, types.FunctionType) or not value.__code__.co_filename.startswith(
        _LIBRARIES
    )


def parts_of(value: object) -> Iterator[tuple[str, Any]]:
    """What a callable or container refers to directly."""
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # An empty cell.
                yield name, cell.cell_contents
        yield from (("default", default) for default in value.__defaults__ or ())
        yield from (value.__kwdefaults__ or {}).items()
        # The compiler keeps its own state in the globals of what it has compiled.
        if "__compiled_fn" not in "".join(value.__globals__):
            yield from _globals_used(value).items()
    elif isinstance(value, types.MethodType):
        yield "owner", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("bound", part) for part in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, tuple | list | dict):
        yield from tree.children(value) or ()
    elif _is_users_callable(value):
        yield from getattr(value, "__dict__", {}).items()
    elif not callable(value) and not isinstance(value, (Tensor, *PLAIN)):
        # One step into any other object: enough for an engine that keeps a model.
        attributes = getattr(value, "__dict__", {}).items()
        yield from ((name, part) for name, part in attributes if isinstance(part, nn.Module))


def _is_users_callable(value: object) -> bool:
    ordinary = isinstance(value, (nn.Module, *PLAIN))
    return callable(value) and not ordinary and not type(value).__module__.startswith("torch.")


def held(value: object, seen: set[int]) -> Iterator[tuple[str, nn.Module | Tensor]]:
    """The modules and tensors that a callable or container leads to, other than those `seen`."""
    for name, part in parts_of(value):
        if id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, nn.Module | Tensor):
                yield name, part
            else:
                yield from held(part, seen)


def parts_within(value: object, seen: set[int]) -> Iterator[object]:
    for _, part in parts_of(value):
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            yield from parts_within(part, seen)


def holds(value: object) -> bool:
    return isinstance(value, nn.Module | Tensor) or any(True for _ in held(value, set()))


def functions_in(value: object, seen: set[int]) -> Iterator[types.FunctionType]:
    if id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            yield value
        for _, part in parts_of(value):
            yield from functions_in(part, seen)


def shell(function: types.FunctionType) -> types.FunctionType:
    """A twin of `function` with new, empty cells for whatever must be copied."""
    parts = dict(parts_of(function))
    cells = tuple(
        types.CellType() if name in parts and holds(parts[name]) else cell
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    )
    own_globals = any(holds(parts[name]) for name in parts.keys() & _globals_used(function).keys())
    scope = dict(function.__globals__) if own_globals else function.__globals__
    twin = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    vars(twin).update(vars(function))
    return twin


def fill(twin: types.FunctionType, function: types.FunctionType, memo: dict[int, Any]) -> None:
    """Point a `shell` at the copies, in `memo`, of what `function` uses."""

    def own(value: Any) -> Any:
        return copy.deepcopy(value, memo) if holds(value) else value

    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = own(old.cell_contents)
    twin.__defaults__ = tuple(map(own, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: own(v) for k, v in (function.__kwdefaults__ or {}).items()}
    if twin.__globals__ is not function.__globals__:
        twin.__globals__.update({k: own(v) for k, v in _globals_used(function).items()})
