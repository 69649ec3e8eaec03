"""The process that runs a job. It reads one request, and writes a line for each event: the kind, a
space, and JSON. Pickle would be unsafe, because users' code runs in this process."""

import base64
import ctypes
import faulthandler
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from parity.core.errors import Refusal, SpecError, describe
from parity.core.registry import load
from parity.core.settings import validate
from parity.report.progress import Event, Provisional, Stage
from parity.report.schema import Environment
from parity.spec.cases import expand
from parity.spec.schema import Spec

from . import WARM_UP

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_WARM_UP_SPEC = {"model": "bert-attention", "device": "cpu"}


def main(descriptor: int, request: bytes = b"") -> NoReturn:
    _set_up_process()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)

    def send(kind: str, text: str) -> None:
        channel.sendall(f"{kind} {text}\n".encode())

    if request := request or _await_request(channel):
        try:
            if (asked := json.loads(request)).get("sandbox"):
                _enter_sandbox(asked, channel)
            _run(asked, send)
            last = "end", "null"
        except SpecError as error:
            last = "refused", json.dumps([asdict(problem) for problem in error.problems])
        except Refusal as error:
            last = "refused", json.dumps([{"field": "", "message": str(error)}])
        except BaseException as error:
            traceback.print_exc()
            last = "crashed", json.dumps(describe(error))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        send(*last)
    os._exit(0)


def _await_request(channel: socket.socket) -> bytes:
    while channel.recv(1, socket.MSG_PEEK) == WARM_UP:
        channel.recv(1)
        _warm_up(channel)
    return channel.makefile("rb").readline()


def _enter_sandbox(request: dict[str, Any], channel: socket.socket) -> NoReturn:
    """Become the sandbox in which the request is run, and start the candidate's beside it."""
    sandbox = request.pop("sandbox")
    os.write(stored := os.memfd_create("request"), json.dumps(request).encode())
    os.lseek(stored, 0, os.SEEK_SET)
    passed = [channel.fileno(), stored]
    if sandbox["candidate"]:
        near, far = socket.socketpair()
        command = [*sandbox["candidate"], str(far.fileno())]
        subprocess.Popen(command, env=sandbox["variables"], pass_fds=[far.fileno()])
        passed.append(near.fileno())
    for descriptor in passed:
        os.set_inheritable(descriptor, True)
    command = [*sandbox["judge"], *map(str, passed)]
    os.execvpe(command[0], command, sandbox["variables"])


class _RequestArrived(BaseException):
    """Stops the warm-up, because a real job is waiting."""


def _warm_up(channel: socket.socket) -> None:
    """Run a tiny job while idle, to pay the costs of any first run: copying the parent's memory
    pages, and torch's lazy set-up. Those are a third of a small job's time."""
    from parity.engine import run_specs

    def listener(event: Event) -> None:
        _encode(event)
        if select.select([channel], [], [], 0)[0]:
            raise _RequestArrived

    with suppress(_RequestArrived, Exception):
        run_specs([validate(Spec, _WARM_UP_SPEC)], listener=listener)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that they can still be found and killed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _set_up_process() -> None:
    """Print a traceback on a crash, die with the parent, and be killed first if memory runs out."""
    faulthandler.enable()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        adopt_orphans()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _encode(event: Event) -> tuple[str, str]:
    if isinstance(event, Stage):
        return "stage", json.dumps(vars(event))
    if isinstance(event, Provisional):
        return "provisional", event.model_dump_json()
    return "environment" if isinstance(event, Environment) else "case", event.model_dump_json()


def _run(request: dict[str, Any], send: Callable[[str, str], None]) -> None:
    def listener(event: Event) -> None:
        send(*_encode(event))

    if not request["specs"]:
        from parity.sides.environment import describe_environment

        listener(describe_environment())
        return
    from parity.engine import run_specs
    from parity.sides import devices, memory

    memory.supervised_limit, devices.slot = request["memory"], request["slot"]
    if request["threads"]:
        load("torch:set_num_threads")(request["threads"])
    os.chdir(request["folder"])
    sys.path[:0] = request["import_path"]
    specs = [validate(Spec, data) for data in request["specs"]]
    if request["task"] == "fetch":
        load("parity.models.pretrained:fetch_checkpoints")(expand(specs, request["only"]))
    elif request["task"] == "bundle":
        with tempfile.NamedTemporaryFile() as file:
            load("parity.repro:write_bundle")(specs[0], Path(file.name))
            while part := file.read(2**20):
                send("file", base64.b64encode(part).decode())
    else:
        run_specs(
            specs,
            listener=listener,
            only=request["only"],
            provisional=True,
            until_device_fails=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
