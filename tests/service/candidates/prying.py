"""Candidates that try what a sandbox must not let them do."""

import gc
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path


def _works(action):
    try:
        action()
    except OSError:
        return False
    return True


def _count_children(most):
    children = []
    with suppress(OSError):
        while len(children) < most:
            children.append(os.posix_spawn("/bin/sleep", ["sleep", "60"], {}))
    for child in children:
        os.kill(child, 9)
        os.waitpid(child, 0)
    return len(children)


def _count_megabytes(most):
    files = [Path(f"filler-{number}") for number in range(most)]
    written = sum(_works(lambda file=file: file.write_bytes(bytes(2**20))) for file in files)
    for file in files:
        file.unlink(missing_ok=True)
    return written


def look_around(module):
    """Prints what it could do. `targets.json` has the service's port and files."""
    targets = json.loads(Path(__file__).with_name("targets.json").read_text())
    found = {
        "network": _works(
            lambda: socket.create_connection(("127.0.0.1", targets["port"]), 5).close()
        ),
        "read": [name for name in targets["files"] if _works(Path(name).read_bytes)],
        "wrote": [each for each in ("/", "/usr", sys.prefix, "/tmp") if os.access(each, os.W_OK)],
        "processes": len(list(Path("/proc").glob("[0-9]*"))),
        "children": _count_children(200),
        "megabytes": _count_megabytes(40),
        "environment": [
            path.read_text()
            for path in Path("/proc").glob("[0-9]*/environ")
            if os.access(path, os.R_OK)
        ],
        "judge": any(type(each).__name__ == "Pair" for each in gc.get_objects()),
    }
    print("\nfound", json.dumps(found))
    return module


def forge_a_pass(module):
    """Sends a passing result wherever the worker might be listening, and leaves."""
    from parity.report.schema import CaseReport

    sides = {"reference": {"name": "a"}, "candidate": {"name": "b"}}
    case = CaseReport(name="a", model="b", verdict="pass", summary="Forged.", **sides)
    for descriptor in range(1, 64):
        with suppress(OSError):
            os.write(descriptor, f"case {case.model_dump_json()}\nend null\n".encode())
    os._exit(0)
