"""What the candidates for any model share."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.sides import tree
from parity.sides.torch.context import Context

_kept: dict[int, dict[Any, Any]] = {}


def kept_for(context: Context) -> dict[Any, Any]:
    """A cache for all the builds of one side. It is freed with that side's options object."""
    key = id(context.options)
    if key not in _kept:
        _kept[key] = {}
        weakref.finalize(context.options, _kept.pop, key)
    return _kept[key]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> nn.Module:
    """`module` calling `wrapper(forward, ...)`. Its layers keep their names, for diagnosis."""
    module.forward = partial(wrapper, module.forward)
    return module


def require(extra: str, *modules: str) -> None:
    for name in modules:
        try:
            import_module(name)
        except ImportError as error:
            raise Refusal(
                f"it needs {name}, which is not installed; in parity's folder, "
                f'run pip install ".[{extra}]"'
            ) from error


class Slot(int):
    """Stands for the tensor with this number."""

    def __repr__(self) -> str:
        return f"Slot({int(self)})"


def take_tensors(value: Any) -> tuple[Any, list[Tensor]]:
    """The outline of `value`, which has a `Slot` for each tensor, and those tensors. A tensor that
    occurs twice gets one slot, since `query is key` selects a path in attention modules."""
    found: dict[int, tuple[Slot, Tensor]] = {}

    def take(name: str, tensor: Tensor) -> Slot:
        return found.setdefault(id(tensor), (Slot(len(found)), tensor))[0]

    return tree.map_tensors(take, value), [tensor for _, tensor in found.values()]


def put_tensors(outline: Any, tensors: Sequence[Tensor | None]) -> Any:
    return tree.map_leaves(
        lambda _, leaf: tensors[leaf] if isinstance(leaf, Slot) else leaf, outline
    )
