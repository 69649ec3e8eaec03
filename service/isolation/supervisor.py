"""Watches a job's process, and turns each way that it can die into an `error` case."""

import base64
import json
import os
import selectors
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from parity.core.errors import Problem, SpecError
from parity.report.assembly import error_case
from parity.report.figures import size
from parity.report.progress import Event, Provisional, Stage
from parity.report.schema import CaseError, CaseReport, Environment
from parity.spec.cases import Case, expand
from parity.spec.paths import candidate_code
from parity.spec.schema import Spec

from .processes import Child, WarmParent
from .sandbox import Sandbox

# A process fills fresh memory at a few GB a second, so it overshoots its limit by under 0.5 GB.
_TICK_SECONDS = 0.1
# A case of an 8B model with all its tensors is a few MB.
_LONGEST_LINE = 2**27
_STAGE = TypeAdapter(Stage)
#: An engine event, bytes that the process printed, or None as a regular tick.
Update = Event | bytes | None


@dataclass(frozen=True)
class Limits:
    #: Applies to each case, not the whole job: a long sweep is not a hang.
    seconds: float | None = None
    memory: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sandboxes:
    #: For the reference and the judge; and for the candidate too, unless that has its own.
    judge: Sandbox
    candidate: Sandbox | None
    #: The specs' checkpoints must first be fetched, outside.
    fetches_models: bool


class _FilePart(bytes):
    """Of the file that the process has made."""


class ProcessDied(Exception):
    """The process ended without finishing. The message says how."""


@dataclass(frozen=True, kw_only=True)
class Supervisor:
    """Runs some of a job's cases. If their process dies, the rest continue in a new one."""

    parent: WarmParent
    specs: Sequence[Spec]
    folder: Path
    import_path: Sequence[Path] = ()
    limits: Limits = Limits()
    #: None uses the thread count in the warm parent's environment.
    threads: int | None = None
    #: Which of the worker's slots it runs in.
    slot: int | None = None
    sandboxes: Sandboxes | None = None

    def updates(self, only: Sequence[int]) -> Generator[Update, None, None]:
        """Gives exactly one final `CaseReport` for each of `only`, unless the engine raises
        `SpecError`. Closing the iterator kills the process."""
        yield from self._fetch_models(only)
        # No candidate shares its process with another's code.
        groups: dict[tuple[str, ...], dict[int, None]] = {(): dict.fromkeys(only)}
        if self.sandboxes and self.sandboxes.candidate:
            groups = defaultdict(dict)
            for case in expand(self.specs, only):
                groups[candidate_code(case)][case.index] = None
        for code, remaining in groups.items():
            while remaining:
                yield from self._one_process(remaining, apart=bool(code))

    def _fetch_models(self, only: Sequence[int] | None) -> Iterator[Update]:
        if self.sandboxes and self.sandboxes.fetches_models:
            request = self._request("fetch", only)
            request.update(sandbox=None, import_path=[])
            yield from _watch(self.parent.fork(), request, self.limits)

    def _one_process(self, remaining: dict[int, None], *, apart: bool) -> Iterator[Update]:
        """Takes at least one case out of `remaining`."""
        stage, provisional, cause = None, None, "The process ended without a result."
        try:
            request = self._request("run", given := list(remaining), apart=apart)
            with closing(_watch(self.parent.fork(), request, self.limits)) as updates:
                for update in updates:
                    if isinstance(update, Provisional):
                        yield (provisional := update)
                    elif not isinstance(update, CaseReport):
                        stage = update if isinstance(update, Stage) else stage
                        yield update
                    elif update.index in remaining:
                        del remaining[update.index]
                        yield update
            if len(remaining) < len(given):  # It ends early once its device has failed.
                return
        except (ProcessDied, OSError) as error:
            cause = str(error)
        if not remaining:
            return
        if stage is None or stage.case not in remaining:
            stage = Stage(next(iter(remaining)), None, "start")
        report = error_at(expand(self.specs, [stage.case])[0], stage, cause)
        if provisional is not None and provisional.index == report.index:
            report = provisional.stopped(cause, report.error)
        del remaining[report.index]
        yield f"{report.name}: {cause}\n".encode(errors="replace")
        yield report

    def write_bundle(self, destination: Path, most: int) -> Generator[Update, None, None]:
        """Write the reproduction of the only case, or raise `ProcessDied` or `SpecError`."""
        yield from self._fetch_models(None)
        updates = _watch(self.parent.fork(), self._request("bundle", None), self.limits)
        with closing(updates), destination.open("wb") as file:
            for update in updates:
                if not isinstance(update, _FilePart):
                    yield update
                elif file.write(update) and file.tell() > most:
                    raise ProcessDied(f"It is over {size(most)} (PARITY_MAX_UPLOAD_SIZE).")

    def _request(
        self, task: str, only: Sequence[int] | None, apart: bool = False
    ) -> dict[str, Any]:
        boxes = self.sandboxes
        return {
            "task": task,
            "sandbox": boxes
            and {
                "judge": boxes.judge.command("judge"),
                "candidate": apart and boxes.candidate and boxes.candidate.command("candidate"),
                "variables": boxes.judge.variables,
            },
            "specs": [spec.to_data() for spec in self.specs],
            "only": only,
            "memory": self.limits.memory,
            "threads": self.threads,
            "slot": self.slot,
            "folder": str(self.folder),
            "import_path": [str(path) for path in self.import_path],
        }


def error_at(case: Case, stage: Stage, message: str) -> CaseReport:
    where = f"{stage.stage}, probe {stage.probe}" if stage.probe else stage.stage
    error = CaseError.model_validate({"side": stage.side, "stage": where, "message": message})
    return error_case(case, error)


def find_environment(parent: WarmParent) -> Environment:
    """Ask a child process, because looking for devices initialises CUDA. Raises `ProcessDied`."""
    updates = list(_watch(parent.fork(), {"specs": []}, Limits(seconds=300)))
    return next(update for update in updates if isinstance(update, Environment))


def _watch(child: Child, request: dict[str, Any], limits: Limits) -> Generator[Update, None, None]:
    finished = False
    with closing(child), selectors.DefaultSelector() as selector:
        try:
            selector.register(child.status, selectors.EVENT_READ)
            while not selector.select(_TICK_SECONDS):
                yield None
            child.read_status()
            if child.gone:
                raise ProcessDied("The engine could not be started. Run `parity doctor`.")
            child.in_sandbox = bool(request.get("sandbox"))
            child.events.sendall(json.dumps(request).encode() + b"\n")
            selector.register(child.output, selectors.EVENT_READ)
            selector.register(child.events, selectors.EVENT_READ)
            yield from _follow(child, selector, limits)
            finished = True
        except (ProcessDied, SpecError):
            child.kill()
            yield from _drain(child.output)
            raise
        else:
            yield from _drain(child.output)
        finally:
            if not finished:
                child.kill()


def _follow(child: Child, selector: selectors.BaseSelector, limits: Limits) -> Iterator[Update]:
    pending = bytearray()
    case_started = measured = time.monotonic()
    while True:
        ready = {key.fileobj for key, _ in selector.select(_TICK_SECONDS)}
        if child.output in ready:
            yield _receive(child.output, selector)
        if child.events in ready:
            pending += (received := _receive(child.events, selector))
            if len(pending) > _LONGEST_LINE:
                raise ProcessDied("The process sent a result that is too large.")
            if b"\n" in received:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if (event := _decode(line)) is None:
                        return
                    yield event
                    if type(event) is CaseReport:
                        case_started = time.monotonic()
        # Only after its events, so that none sent before a crash is lost.
        elif child.status in ready:
            child.read_status()
            if child.gone:
                raise ProcessDied(_describe_exit(child.exit_code))
        if (now := time.monotonic()) - measured >= _TICK_SECONDS:
            measured = now
            _enforce(child, limits, now - case_started)
            yield None


def _enforce(child: Child, limits: Limits, seconds: float) -> None:
    if limits.seconds and seconds > limits.seconds:
        raise ProcessDied(
            f"It was still running after the time limit of {limits.seconds:g} s. Look for a hang, "
            "make the case smaller, or raise PARITY_JOB_TIMEOUT."
        )
    if limits.memory and (used := child.memory() + (files := child.scratch())) > limits.memory:
        scratch = f"Its files in the sandbox take {size(files)} of that. " * (files >= 2**20)
        raise ProcessDied(
            f"It ran out of memory, at {size(used)} against the limit of {size(limits.memory)}. "
            f"{scratch}Make the case smaller, or raise PARITY_JOB_MEMORY."
        )


def _receive(channel: socket.socket | FileIO, selector: selectors.BaseSelector) -> bytes:
    received = b""
    with suppress(ConnectionError):
        received = os.read(channel.fileno(), 2**16)
    if not received:
        selector.unregister(channel)
    return received


def _drain(output: FileIO) -> Iterator[bytes]:
    with suppress(OSError):
        yield os.read(output.fileno(), 2**20)


def _decode(line: bytearray) -> Event | _FilePart | None:
    """None for the line that says all is done."""
    kind, _, text = line.partition(b" ")
    try:
        match bytes(kind):
            case b"stage":
                return _STAGE.validate_json(text)
            case b"case":
                return CaseReport.model_validate_json(text)
            case b"provisional":
                return Provisional.model_validate_json(text)
            case b"environment":
                return Environment.model_validate_json(text)
            case b"file":
                return _FilePart(base64.b64decode(text))
            case b"end":
                return None
        detail = json.loads(text)
    except (ValueError, TypeError):
        raise ProcessDied("The process sent a result that cannot be read.") from None
    if kind == b"refused":
        raise SpecError(*(Problem(**problem) for problem in detail))
    raise ProcessDied(f"The process stopped on {detail}")


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "The process died together with its parent process."
    if exit_code >= 0:
        return f"The process exited with status {exit_code} before it had finished."
    name = next((each.name for each in signal.Signals if each == -exit_code), str(-exit_code))
    if name == "SIGKILL":
        return "The process was killed (SIGKILL), as happens when the machine is out of memory."
    return f"The process crashed ({name}). The log has its last output."
