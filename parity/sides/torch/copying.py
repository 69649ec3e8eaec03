"""Private copies of modules and callables.

`copy.deepcopy` leaves functions as they are, so the copy of a patched module, or of a function
that closes over one, would still run the original. Here such functions are copied too.
"""

import copy
import types
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from parity.sides.torch.closures import (
    PLAIN,
    fill,
    functions_in,
    held,
    holds,
    parts_within,
    shell,
)
from parity.sides.torch.internals import CALL_OVERRIDE, REGISTERS, copy_hooks, tensor_registers

_CONTAINERS = frozenset({dict, OrderedDict, set, list})


class Function(nn.Module):
    """A plain callable as a module, whose children are the modules and tensors that it uses."""

    function: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__["function"] = function
        for name, value in held(function, set()):
            name = name.replace(".", "_")
            while hasattr(self, name):
                name += "_"
            setattr(self, name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(value: Callable[..., Any]) -> nn.Module:
    return value if isinstance(value, nn.Module) else Function(value)


def _attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """Those that could lead to a tensor, other than through the module's own registers."""
    return [
        (name, value)
        for name, value in vars(module).items()
        if (value if type(value) in _CONTAINERS else not isinstance(value, PLAIN))
        and name not in REGISTERS
    ]


def reachable(module: nn.Module) -> dict[str, nn.Module | Tensor]:
    """Submodules by name, then the modules and tensors that only their functions and plain
    attributes hold."""
    found: dict[str, nn.Module | Tensor] = dict(module.named_modules())
    pending = list(found.items())
    seen = {id(part) for part in (*found.values(), *module.parameters(), *module.buffers())}
    for prefix, child in pending:
        for name, value in _attributes(child) if isinstance(child, nn.Module) else ():
            for inner, part in (
                held(value, seen) if not isinstance(value, Tensor) else [("", value)]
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
            else [item for register in tensor_registers(part) for item in register.items()]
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
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_floating_point() and tensor.element_size() > 1


def _is_graph(value: object) -> bool:
    """Each accelerator names its own: `CUDAGraph`, `XPUGraph`, `NPUGraph`."""
    return type(value).__name__.endswith("Graph") and hasattr(value, "replay")


def holds_a_graph(module: nn.Module) -> bool:
    """Whether it replays a captured graph, which works on the addresses that it was captured on."""
    values = [value for child in modules_of(module) for _, value in _attributes(child)]
    return any(_is_graph(part) for value in values for part in (value, *parts_within(value, set())))


class Template:
    """A module that will be copied many times, and whose structure will not change."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors = distinct(stored_tensors(module))
        self._children = modules_of(module)
        attributes = [value for child in self._children for _, value in _attributes(child)]
        self._functions = {
            id(function): function
            for value in attributes
            for function in functions_in(value, set())
            if holds(function)
        }
        # A module has a dozen empty tables of hooks, which are most of a deep copy's work.
        self._empty = [
            value
            for child in self._children
            for value in vars(child).values()
            if type(value) in _CONTAINERS and not value
        ]
        ordinary = all(_copies_plainly(type(child)) for child in self._children)
        self._ordinary = self._children if ordinary else []
        self._scripted = any(isinstance(c, torch.jit.ScriptModule) for c in self._children)
        #: Attributes that refuse to be copied, such as a runtime's session. Copies share them.
        self._shared: dict[int, Any] = {}
        #: Copies then share all but its parameters, which the graph reads where they were.
        self.is_captured = holds_a_graph(module)

    def copy(self, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
        """A copy in which each stored tensor's values are `convert(name, tensor)`."""
        tensors = {
            id(tensor): tensor
            if self.is_captured and not isinstance(tensor, nn.Parameter)
            else _like(tensor, convert(name, tensor.detach()))
            for name, tensor in self.tensors.items()
            if type(tensor) in (Tensor, nn.Parameter)
        }
        try:
            twin = self._deep_copy(tensors)
        except Exception:
            self._shared = self._uncopyable(tensors)
            twin = self._deep_copy(tensors)
        # TorchScript copies its tensors itself.
        for name, tensor in distinct(stored_tensors(twin)).items() if self._scripted else ():
            wanted = tensors.get(id(self.tensors.get(name)), tensor)
            if wanted is not tensor:
                tensor.detach_().requires_grad_(wanted.requires_grad).data = wanted.data
        return twin

    def _deep_copy(self, tensors: dict[int, Tensor]) -> nn.Module:
        memo: dict[int, Any] = {id(value): type(value)() for value in self._empty if not value}
        memo |= tensors | self._shared | {key: shell(f) for key, f in self._functions.items()}
        # Deep-copying a module goes through pickling's protocol, which takes three times as long.
        memo |= {id(child): object.__new__(type(child)) for child in self._ordinary}
        for child in self._ordinary:
            vars(memo[id(child)]).update(
                (name, value if isinstance(value, PLAIN) else copy.deepcopy(value, memo))
                for name, value in vars(child).items()
            )
        twin = copy.deepcopy(self.module, memo)
        for key, function in self._functions.items():
            fill(memo[key], function, memo)
        for child in self._children:
            # A copy drops `Module.compile`, and the uncompiled copy would then be tested.
            if compiled := vars(child).get(CALL_OVERRIDE):
                vars(memo[id(child)])[CALL_OVERRIDE] = memo.get(id(compiled), compiled)
        return twin

    def _uncopyable(self, tensors: dict[int, Tensor]) -> dict[int, Any]:
        shared = {}
        for child in self._children:
            # Quantised weights too, which no pass writes to.
            special = (t for t in child.parameters(recurse=False) if id(t) not in tensors)
            for value in (*(value for _, value in _attributes(child)), *special):
                try:
                    if not isinstance(value, types.MethodType):
                        copy.deepcopy(value, dict(tensors))
                except Exception:
                    shared[id(value)] = value
        return shared


def _copies_plainly(kind: type) -> bool:
    hooks = (
        "__deepcopy__",
        "__reduce__",
        "__reduce_ex__",
        "__getstate__",
        "__setstate__",
        "__new__",
    )
    return all(getattr(kind, hook, None) is getattr(nn.Module, hook, None) for hook in hooks)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    elif tensor.requires_grad and tensor.is_leaf:
        values = values.detach().requires_grad_()
    vars(values).update(vars(tensor))
    copy_hooks(tensor, values)
    return values


def private_copy(module: nn.Module, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    return Template(module).copy(convert)


def set_mode(module: nn.Module, train: bool) -> nn.Module:
    # The mode of an exported or frozen program was fixed when it was traced.
    with suppress(NotImplementedError, AttributeError):
        module.train(train)
    registered = set(module.modules())
    for hidden in modules_of(module):
        if hidden not in registered:
            hidden.training = train
    module.training = train
    return module
