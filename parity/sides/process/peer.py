"""The other process as it is seen from here: starting it, asking it, and the objects it keeps."""

import importlib.util
import itertools
import json
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from parity.core.errors import Problem, Refusal, Relayed, SpecError, Unsupported, printable
from parity.report.progress import Progress
from parity.sides.packing import receive
from parity.sides.process import host
from parity.sides.result import Result
from parity.sides.runner import running

#: The connection to a sandboxed process for candidates, if the service has started one.
provided: Connection | None = None

# Lent to another environment, so that it needs only torch and the model's own libraries.
_LENT = (
    "parity",
    "pydantic",
    "pydantic_core",
    "annotated_types",
    "typing_inspection",
    "typing_extensions",
    "platformdirs",
)
_ERRORS = {kind.__name__: kind for kind in (Refusal, Relayed, Unsupported)}
_numbers = itertools.count()


class Peer:
    def __init__(
        self,
        progress: Progress,
        role: str,
        device: torch.device,
        python: Path | None = None,
        **popen: Any,
    ) -> None:
        """`python` is another environment's. Errors are attributed to the side in this `role`."""
        self._progress, self._role, self._device = progress, role, device
        self._python, self.process = python, None
        self._released: list[int] = []
        if provided and python is None and role == "candidate":
            self.connection = provided
            return
        near, far = socket.socketpair()
        origins = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in _LENT}
        lent = json.dumps({"version": list(sys.version_info[:2]), "origins": origins})
        # -I: our PYTHONPATH must not put our libraries in front of that environment's own.
        program = [python, "-I"] if python else [sys.executable, "-P"]
        arguments = [*program, Path(__file__).with_name("boot.py"), far.fileno(), lent]
        # The guard's clean process reruns whole cases, so it must reach the candidate's sandbox.
        passed = [provided.fileno()] if provided and python is None and role == "reference" else []
        with far:
            self.process = subprocess.Popen(
                [*map(str, arguments)], pass_fds=[far.fileno(), *passed], **popen
            )
        self.connection = Connection(near.detach())
        self._stop = weakref.finalize(self, _stop, self.process, self.connection)
        if passed:
            self.call(_provide, *passed)

    def close(self) -> None:
        if self.process:
            self._stop()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._ask(function, arguments, None)

    def make(self, function: Callable[..., Any], *arguments: Any) -> "Remote":
        self._ask(function, arguments, number := next(_numbers))
        weakref.finalize(remote := Remote(self, number), self._released.append, number)
        return remote

    def send(
        self, function: Callable[..., Any], arguments: Any, keep_as: int | None = None
    ) -> None:
        import cloudpickle  # Another environment imports this file too, and may lack it.

        released = [self._released.pop() for _ in range(len(self._released))]
        message = cloudpickle.dumps((function, arguments, keep_as, released), protocol=4)
        with suppress(OSError):  # If the process has ended, `receive` reports that.
            self.connection.send_bytes(message)

    def receive(self) -> dict[str, Any]:
        """The reply to what was sent: its `value`, or an `error`."""
        reply = receive(self.connection)
        if reply.get("is_result"):
            reply["value"] = Result.from_data(reply["value"], self._device)
        return reply

    def _ask(self, function: Callable[..., Any], arguments: Any, keep_as: int | None) -> Any:
        self.send(function, arguments, keep_as)
        try:
            reply = self.receive()
        except (EOFError, OSError):
            status = f" with status {self.process.wait()}" if self.process else ""
            raise Refusal(f"{self._python or 'its process'} ended{status}") from None
        if "error" in reply:
            self._raise(reply["error"])
        return reply["value"]

    def _raise(self, error: dict[str, Any]) -> NoReturn:
        if error["kind"] == "SpecError":
            raise SpecError(*(Problem(**each) for each in error["problems"]))
        place = f"in {self._python}: " if self._python else ""
        cause = _ERRORS[error["kind"]](place + error["message"])
        cause.add_note(str(error.get("traceback", "")))
        with running(self._progress, self._role, printable(str(error.get("stage") or "build"))):
            raise cause


def _provide(descriptor: int) -> None:
    global provided
    provided = Connection(descriptor)


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    import psutil  # Another environment may lack this too.

    alive = process.returncode is None  # Once it is reaped, its id may be another process's.
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if alive else ():
            child.kill()
    connection.close()
    process.kill()
    process.wait()


class Remote:
    """An object that the other process keeps. Sent there, this turns into that object."""

    def __init__(self, peer: Peer, number: int) -> None:
        self._peer, self._number = peer, number

    def __reduce__(self) -> tuple[Any, ...]:
        return host.kept, (self._number,)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._peer.call, _call_method, self, method)


def _call_method(owner: object, method: str, *arguments: Any) -> Any:
    return getattr(owner, method)(*arguments)
