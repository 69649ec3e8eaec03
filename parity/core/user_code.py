"""Loads a function that a spec names as `file.py:function`."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.core.errors import SpecError, unknown_name

#: By `file.py:name`, functions that came from another process, in the place of their files.
already_loaded: dict[str, Callable[..., Any]] = {}


def load_file(file: str, field: str) -> ModuleType:
    """The file runs once for each content that it has had."""
    path = Path(file).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise SpecError.at(field, f"Cannot read {path}: {error.strerror}.") from None
    key = f"_parity_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if key not in sys.modules:
        # As when it is run as a script, it may import the files beside it.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]


def load_function(target: str, field: str) -> Callable[..., Any]:
    """The function at `file.py:name`."""
    if target in already_loaded:
        return already_loaded[target]
    file, _, name = target.rpartition(":")
    module = load_file(file, field)
    defined = {n: v for n, v in vars(module).items() if callable(v)}
    if name not in defined:
        own = [n for n, v in defined.items() if getattr(v, "__module__", None) == module.__name__]
        raise SpecError.at(field, unknown_name(f"function in {Path(file).name}", name, own))
    function: Callable[..., Any] = defined[name]
    return function
