"""Finds the `parity serve` processes on this machine, so that a command does not work on another
database than the user's service has."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from ..store.database import Database

# A service imports its libraries and opens its database in a few seconds.
_START_SECONDS = 30


@dataclass(frozen=True)
class RunningService:
    pid: int
    command: str
    folder: str | None = None
    #: Empty while it starts. None if it is another user's, and cannot be looked at.
    ports: list[int] | None = None
    uses_database: bool = False

    def __str__(self) -> str:
        folder = f" in {self.folder}" if self.folder else ""
        return f"`{self.command}` (process {self.pid}{folder})"


def running_services(database: Database | None, *, wait: bool = False) -> list[RunningService]:
    """With `wait`, one that is starting gets time to open `database`."""
    deadline = time.monotonic() + _START_SECONDS * wait
    while True:
        found = [_examine(process, database) for process in _serving()]
        settled = any(each.uses_database for each in found) or all(e.ports != [] for e in found)
        if settled or time.monotonic() >= deadline:
            return found
        time.sleep(0.2)


def _serving() -> list[psutil.Process]:
    def serves(words: list[str]) -> bool:
        return any(Path(a).name.startswith("parity") and b == "serve" for a, b in pairwise(words))

    found = [p for p in psutil.process_iter(["cmdline", "ppid"]) if serves(p.info["cmdline"] or [])]
    # Not `sudo parity serve` and the like, but what they have started.
    parents = {process.info["ppid"] for process in found}
    return [process for process in found if process.pid not in parents]


def _examine(process: psutil.Process, database: Database | None) -> RunningService:
    words = process.info["cmdline"]
    command = shlex.join(["parity", *words[words.index("serve") :]])
    with suppress(psutil.Error):
        sockets = process.net_connections("tcp")
        ports = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
        uses_database = database is not None and database.is_open_in(process)
        return RunningService(process.pid, command, process.cwd(), ports, uses_database)
    return RunningService(process.pid, command)
