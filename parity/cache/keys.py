"""Digests of everything that a run of the reference depends on."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from parity.runners import tree
from parity.runners.torch.copying import modules_of

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Opaque(Exception):
    """A value whose contents cannot be read, so that nothing which depends on it is kept."""


def digest(*values: object) -> str:
    """Of nested tensors and plain values: their names, layouts and every bit."""
    found = hashlib.sha256()
    for name, leaf in tree.leaves(values):
        if type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided:
            facts = name, leaf.dtype, leaf.shape, leaf.stride(), leaf.requires_grad
            found.update(repr(facts).encode())
            flat = leaf.detach().cpu().resolve_conj().reshape(-1)
            flat = flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)
            found.update(flat.view(torch.uint8).numpy().data)
        elif leaf is None or isinstance(leaf, str | bytes | int | float | torch.dtype):
            found.update(repr((name, leaf)).encode())
        else:
            raise Opaque(name)
    return found.hexdigest()


def code_digest(module: nn.Module) -> str:
    """Of the code that is loaded now and that `module` may run, and of what is installed."""
    packages = {"parity"} | {type(m).__module__.partition(".")[0] for m in modules_of(module)}
    # torch's thousand modules come and go with what has run, and its version stands for them.
    return digest(_installed(), sorted(_stamps(packages - {"torch"})))


def stamp_loaded_code() -> None:
    """For a parent that forks jobs: they run the code as it is now, whatever is later on disk."""
    list(_stamps({"parity", "transformers"}))


def _stamps(packages: set[str]) -> Iterable[str]:
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which makes a lazy module import things.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str):
            if not _is_library(file):
                yield _of_contents(file)
            elif name.partition(".")[0] in packages:
                yield _of_status(file)


@cache
def _is_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) or any(f in file for f in _LIBRARY_FOLDERS)


@cache
def _of_status(file: str) -> str:
    with suppress(OSError):
        status = Path(file).stat()
        return f"{file} {status.st_size} {status.st_mtime_ns}"
    return file


@cache
def _of_contents(file: str) -> str:
    """Not of its folder or its time: each commit is checked out afresh."""
    with suppress(OSError):
        return f"{Path(file).name} {hashlib.sha256(Path(file).read_bytes()).hexdigest()}"
    return file


def _installed() -> list[str]:
    names: list[str] = []
    for folder in sys.path:
        if folder.endswith(_LIBRARY_FOLDERS):
            with suppress(OSError):
                names += (name for name in os.listdir(folder) if name.endswith("-info"))  # noqa: PTH208
    return sorted(names)
