"""Private copies of modules and callables.

`copy.deepcopy` leaves functions as they are, so the copy of a patched module, or of a function
that closes over one, would still run the original. Here such functions are copied too.
"""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from parity.execution import tree

_INTERNALS = frozenset({"_parameters", "_buffers", "_modules"})
_PLAIN = (str, int, float, type(None), type, types.ModuleType)


class Function(nn.Module):
    """A plain callable as a module, whose children are the modules and tensors that it uses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__["function"] = function
        for name, value in _held(function, set()):
            name = name.replace(".", "_")
            while hasattr(self, name):
                name += "_"
            setattr(self, name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(value: Callable[..., Any]) -> nn.Module:
    return value if isinstance(value, nn.Module) else Function(value)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those that could lead to a tensor, other than through the module's own registers."""
    for name, value in vars(module).items():
        empty = isinstance(value, dict | set | tuple | list) and not value
        if not empty and name not in _INTERNALS and not isinstance(value, _PLAIN):
            yield name, value


def reachable(module: nn.Module) -> dict[str, nn.Module | Tensor]:
    """Submodules by name, then the modules and tensors that only their functions and plain
    attributes hold."""
    found: dict[str, nn.Module | Tensor] = dict(module.named_modules())
    pending = list(found.items())
    seen = {id(part) for part in (*found.values(), *module.parameters(), *module.buffers())}
    for prefix, child in pending:
        for name, value in _attributes(child) if isinstance(child, nn.Module) else ():
            for inner, part in (
                _held(value, seen) if not isinstance(value, Tensor) else [("", value)]
            ):
                path = ".".join(filter(None, (prefix, name, inner)))
                while path in found:
                    path += "_"
                parts = part.named_modules(prefix=path) if isinstance(part, nn.Module) else ()
                new = [(n, m) for n, m in parts if m is part or id(m) not in seen] or [(path, part)]
                seen.update(id(m) for _, m in new)
                found.update(new)
                pending += new
    return found


def modules_of(module: nn.Module) -> list[nn.Module]:
    return [part for part in reachable(module).values() if isinstance(part, nn.Module)]


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under every name that each has, then any other tensors held."""
    found: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    found.update(module.named_buffers(remove_duplicate=False))
    registered = {id(tensor) for tensor in found.values()}
    for path, part in reachable(module).items():
        own: list[tuple[str, Tensor | None]] = (
            [("", part)]
            if isinstance(part, Tensor)
            else [*part._parameters.items(), *part._buffers.items()]
        )
        for name, tensor in own:
            if tensor is not None and id(tensor) not in registered:
                found[f"{path}.{name}" if name else path] = tensor
    return found


def distinct(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under its first name."""
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if names[id(tensor)] == name}


def is_plain(tensor: Tensor) -> bool:
    """Dense and floating point, as opposed to an index, or a quantised or sparse weight."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    return ordinary and tensor.is_floating_point() and tensor.element_size() > 1


def private_copy(module: nn.Module, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A copy of `module` in which each stored tensor's values are `convert(name, tensor)`."""
    stored = distinct(stored_tensors(module))
    memo: dict[int, Any] = {}
    for name, tensor in stored.items():
        if type(tensor) in (Tensor, nn.Parameter):
            values = convert(name, tensor.detach())
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            elif tensor.requires_grad:
                values = values.detach().requires_grad_()
            vars(values).update(vars(tensor))
            for hook in (tensor._backward_hooks or {}).values():
                values.register_hook(hook)
            memo[id(tensor)] = values
    try:
        twin = _copy(module, dict(memo))
    except Exception:
        twin = _copy(module, memo | _uncopyable(module, memo))
    for name, tensor in distinct(stored_tensors(twin)).items():
        # TorchScript copies its tensors itself.
        if name in stored and tensor is not memo.get(id(stored[name]), tensor):
            tensor.detach_().requires_grad_(stored[name].requires_grad)
            tensor.data = memo[id(stored[name])].data
    return twin


def _copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    children = modules_of(module)
    functions = {
        id(function): function
        for child in children
        for _, value in _attributes(child)
        for function in _functions(value, set())
        if _holds(function)
    }
    for key, function in functions.items():
        memo[key] = _shell(function)
    twin = copy.deepcopy(module, memo)
    for key, function in functions.items():
        _fill(memo[key], function, memo)
    for child in children:
        # `Module.compile` is dropped by a copy, which would then pass for want of being compiled.
        if compiled := vars(child).get("_compiled_call_impl"):
            memo[id(child)]._compiled_call_impl = memo.get(id(compiled), compiled)
    return twin


def _uncopyable(module: nn.Module, memo: dict[int, Any]) -> dict[int, Any]:
    """Attributes that refuse to be copied, such as a runtime's session. The copy shares them."""
    shared = {}
    for child in modules_of(module):
        for _, value in _attributes(child):
            if isinstance(value, types.MethodType):
                continue
            try:
                copy.deepcopy(value, dict(memo))
            except Exception:
                shared[id(value)] = value
    return shared


def _globals_used(function: types.FunctionType) -> dict[str, Any]:
    codes, names = [function.__code__], set[str]()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    used = {name: function.__globals__.get(name) for name in sorted(names)}
    return {name: value for name, value in used.items() if isinstance(value, nn.Module | Tensor)}


def _parts(value: object) -> Iterator[tuple[str, Any]]:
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


def _is_users_callable(value: object) -> bool:
    ordinary = isinstance(value, (nn.Module, *_PLAIN))
    return callable(value) and not ordinary and not type(value).__module__.startswith("torch.")


def _held(value: object, seen: set[int]) -> Iterator[tuple[str, nn.Module | Tensor]]:
    for name, part in _parts(value):
        if id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, nn.Module | Tensor):
                yield name, part
            else:
                yield from _held(part, seen)


def _holds(value: object) -> bool:
    return isinstance(value, nn.Module | Tensor) or any(True for _ in _held(value, set()))


def _functions(value: object, seen: set[int]) -> Iterator[types.FunctionType]:
    if id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            yield value
        for _, part in _parts(value):
            yield from _functions(part, seen)


def _shell(function: types.FunctionType) -> types.FunctionType:
    """A twin of `function` with new, empty cells for whatever must be copied."""
    parts = dict(_parts(function))
    cells = tuple(
        types.CellType() if name in parts and _holds(parts[name]) else cell
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    )
    own_globals = parts.keys() & _globals_used(function).keys()
    scope = dict(function.__globals__) if own_globals else function.__globals__
    twin = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    vars(twin).update(vars(function))
    return twin


def _fill(twin: types.FunctionType, function: types.FunctionType, memo: dict[int, Any]) -> None:
    def own(value: Any) -> Any:
        return copy.deepcopy(value, memo) if _holds(value) else value

    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = own(old.cell_contents)
    twin.__defaults__ = tuple(map(own, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: own(v) for k, v in (function.__kwdefaults__ or {}).items()}
    if twin.__globals__ is not function.__globals__:
        twin.__globals__.update({k: own(v) for k, v in _globals_used(function).items()})
