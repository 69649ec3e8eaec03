"""Patches to classes and libraries, which kernel packages apply in the place of changing a module.

Left in place, a patch would change the reference too, and the two sides would agree.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

#: By (class or module, attribute), the new value.
Patches = dict[tuple[Any, str], Any]
_ABSENT = object()
# What `copy` and transformers note on a class, so as not to work it out again.
_MEMOS = ("__slotnames__", "_cached_value")


def _set(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def apply(patches: Mapping[tuple[Any, str], Any]) -> None:
    for (owner, name), value in patches.items():
        _set(owner, name, value)


def current(patches: Mapping[tuple[Any, str], Any]) -> Patches:
    """What these patches would replace."""
    return {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in patches}


@contextmanager
def patched(patches: Mapping[tuple[Any, str], Any]) -> Iterator[None]:
    before = current(patches)
    apply(patches)
    try:
        yield
    finally:
        apply(before)


@contextmanager
def captured(module: nn.Module) -> Iterator[Patches]:
    """Undo what the block patches in the code that `module` runs. Yields a mapping that
    afterwards holds those patches."""
    classes = {kind for child in module.modules() for kind in type(child).__mro__[:-1]}
    files = {sys.modules.get(kind.__module__) for kind in classes} - {None}
    owners = {*classes, *files, torch, torch.Tensor, nn, nn.functional}
    before = {owner: dict(vars(owner)) for owner in owners}
    found: Patches = {}
    try:
        yield found
    finally:
        for owner, old in before.items():
            for name, value in vars(owner).items():
                # In a module, only a replaced function is a patch: not a counter or a late import.
                counts = not isinstance(owner, ModuleType) or (name in old and callable(value))
                if old.get(name, _ABSENT) is not value and counts and not name.endswith(_MEMOS):
                    found[owner, name] = value
        apply({(owner, name): before[owner].get(name, _ABSENT) for owner, name in found})
