"""The first program in a sandbox: sets its limits, then runs the judge or the candidate."""

import os
import resource
import shutil
import socket
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from .sandbox import SOURCE, WORK


def main(processes: str, disk: str, role: str, *arguments: str) -> None:
    limits = {
        resource.RLIMIT_NPROC: processes,
        resource.RLIMIT_FSIZE: disk,
        resource.RLIMIT_CORE: "0",
    }
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (int(most) if hard < 0 else min(int(most), hard),) * 2)
    if Path(SOURCE).is_dir():
        shutil.copytree(SOURCE, WORK, symlinks=True, dirs_exist_ok=True)
    if role == "test":
        sys.exit(_weakness(arguments))
    if role == "candidate":
        from parity.sides.process.host import serve

        serve(Connection(int(arguments[0])))
        return
    from . import child

    channel, request, *candidate = map(int, arguments)
    if candidate:
        from parity.sides.process import peer

        os.set_inheritable(candidate[0], False)
        peer.provided = Connection(candidate[0])
    with os.fdopen(request, "rb") as file:
        content = file.read()
    child.main(channel, content)


def _weakness(hidden: Sequence[str]) -> str | None:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        return "it has the network"
    if os.getpid() > 10:
        return "it sees other processes"
    if writable := [folder for folder in ("/", "/usr", sys.prefix) if os.access(folder, os.W_OK)]:
        return f"it can write to {writable[0]}"
    if seen := [folder for folder in hidden if any(Path(folder).glob("*"))]:
        return f"it can read {seen[0]}"
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
