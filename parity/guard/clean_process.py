"""A process in which no candidate's code is ever loaded. It is started when it is first needed, and
kept for later jobs, since importing torch takes seconds."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from parity.core import user_code
from parity.report.progress import Progress
from parity.sides import devices, memory
from parity.sides.isolation import current_switches, switched
from parity.sides.process.peer import Peer


@cache
def _process() -> Peer:
    return Peer(Progress(), "reference", torch.device("cpu"))


def stop() -> None:
    if _process.cache_info().currsize:
        _process().close()
        _process.cache_clear()


class CleanProcess:
    """Runs functions there, with the settings that this process has now."""

    def __init__(self) -> None:
        #: By `file.py:function`, a pickle to use there, so that the file is not loaded.
        self.functions: dict[str, bytes] = {}
        self._settings = {
            "folder": Path.cwd(),
            "path": list(sys.path),
            "variables": dict(os.environ),
            "switches": current_switches(),
            "slot": devices.slot,
            "memory": memory.supervised_limit,
        }

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return _process().call(_call, self._settings, self.functions, function, *arguments)
        except BaseException:
            stop()  # A reply may be left half read.
            raise


def _call(
    settings: Mapping[str, Any],
    functions: Mapping[str, bytes],
    function: Callable[..., Any],
    *arguments: Any,
) -> Any:
    os.chdir(settings["folder"])
    os.environ.update(settings["variables"])
    sys.path[:] = [*settings["path"], *(str(Path(name).parent) for name in functions)]
    devices.slot, memory.supervised_limit = settings["slot"], settings["memory"]
    user_code.already_loaded = {name: pickle.loads(each) for name, each in functions.items()}
    own = current_switches()
    with switched({at: value for at, value in settings["switches"].items() if own[at] != value}):
        return function(*arguments)
