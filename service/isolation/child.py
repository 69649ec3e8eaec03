"""A job's process. It reads one request, and answers with a line for each event: its kind, a
space, and JSON. Nothing is pickled, since what comes back has passed through users' code."""

import ctypes
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from parity.core.errors import Refusal, SpecError, describe
from parity.core.registry import load
from parity.core.settings import validate
from parity.report.progress import Event, Stage, Undiagnosed
from parity.report.schema import Environment
from parity.spec.schema import Spec

from . import REHEARSE

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_REHEARSAL = {"model": "bert-attention", "device": "cpu"}


def main(descriptor: int) -> NoReturn:
    _be_expendable()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)

    def send(kind: str, text: str) -> None:
        channel.sendall(f"{kind} {text}\n".encode())

    afterwards = ExitStack()
    if request := _await_request(channel):
        try:
            _run(json.loads(request), send, afterwards)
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
    afterwards.close()
    os._exit(0)


def _await_request(channel: socket.socket) -> bytes:
    while channel.recv(1, socket.MSG_PEEK) == REHEARSE:
        channel.recv(1)
        _rehearse(channel)
    return channel.makefile("rb").readline()


class _Wanted(BaseException):
    """A request has come."""


def _rehearse(channel: socket.socket) -> None:
    """Use the wait for a job to pay for what any first run does: copying the parent's pages, and
    torch's own lazy set-up. That is a third of a small job's time."""
    from parity.cache.store import Store
    from parity.engine import run_specs

    def listener(event: Event) -> None:
        _line(event)
        if select.select([channel], [], [], 0)[0]:
            raise _Wanted

    with suppress(_Wanted, Exception):
        nowhere = Store(Path(os.devnull), 2**30)
        run_specs([validate(Spec, _REHEARSAL)], listener=listener, store=nowhere)


def adopt_orphans() -> None:
    """Have descendants whose own parent exits become our children, and not the system's."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _be_expendable() -> None:
    """Die with the parent, be the kernel's first choice when memory runs out, and say where."""
    faulthandler.enable()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        adopt_orphans()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _line(event: Event) -> tuple[str, str]:
    if isinstance(event, Stage):
        return "stage", json.dumps(vars(event))
    if isinstance(event, Undiagnosed):
        return "undiagnosed", event.model_dump_json()
    return "environment" if isinstance(event, Environment) else "case", event.model_dump_json()


def _run(request: dict[str, Any], send: Callable[[str, str], None], afterwards: ExitStack) -> None:
    def listener(event: Event) -> None:
        send(*_line(event))

    if not request["specs"]:
        from parity.runners.environment import describe_environment

        listener(describe_environment())
        return
    from parity.cache.store import Store
    from parity.engine import run_specs

    if request["threads"]:
        load("torch:set_num_threads")(request["threads"])
    os.chdir(request["folder"])
    sys.path[:0] = request["import_path"]
    specs = [validate(Spec, data) for data in request["specs"]]
    if request["bundle"]:
        load("parity.repro:write_bundle")(specs[0], Path(request["bundle"]))
    else:
        store = Store.of_size(request["cache_size"])
        run_specs(specs, listener=listener, only=request["only"], provisional=True, store=store)
        if store and request["lingers"]:
            afterwards.callback(store.flush)
        elif store:
            store.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
