"""Tensors inside nested tuples, lists, mappings and dataclasses, by dotted name."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

# The commonest, which are spared the slower tests below.
_LEAVES = frozenset({Tensor, int, float, bool, str, type(None)})


def children(value: object) -> list[tuple[str, Any]] | None:
    """The named parts of a container, or None for anything else."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", range(len(value)))
        return [(str(name), item) for name, item in zip(names, value, strict=True)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in `value` that is not a container, in order."""
    parts = children(value)
    if parts is None:
        yield name, value
        return
    for key, item in parts:
        yield from leaves(item, f"{name}.{key}" if name else key)


def tensors(value: object, name: str = "") -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves(value, name) if isinstance(leaf, Tensor)}


def map_leaves(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """`value` rebuilt with `change(name, leaf)` in the place of each leaf."""
    parts = children(value)
    if parts is None:
        return change(name, value)
    items = [map_leaves(change, item, f"{name}.{key}" if name else key) for key, item in parts]
    if isinstance(value, tuple | list):
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        rebuilt = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in zip(value, items, strict=True):
            rebuilt[key] = item
        return rebuilt
    record = copy.copy(value)
    for (key, _), item in zip(parts, items, strict=True):
        object.__setattr__(record, key, item)
    return record


def map_tensors(change: Callable[[str, Tensor], Any], value: Any, name: str = "") -> Any:
    return map_leaves(
        lambda path, leaf: change(path, leaf) if isinstance(leaf, Tensor) else leaf, value, name
    )
