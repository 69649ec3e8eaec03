"""What the engine tells its caller while a job runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity.report.base import Verdict
from parity.report.schema import CaseError, CaseReport, Environment, Finding
from parity.report.summary import case_summary

# Often enough to show that a job is alive, and seldom enough for a CI log.
_LINE_SECONDS = 10.0


@dataclass(frozen=True)
class Stage:
    """Sent before the work starts, so that the last one received says where a crash happened."""

    case: int
    #: `reference`, `candidate`, or None for the engine's own work.
    side: str | None
    stage: str
    probe: str | None = None
    #: The part of the model that is being judged alone.
    block: str | None = field(default=None, compare=False)
    #: An estimate, for this case.
    seconds_left: int | None = field(default=None, compare=False)
    #: The verdict on the case as given, once there is one.
    first_verdict: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        parts = [" ".join(filter(None, (self.side, self.stage))), self.block]
        parts.append(self.probe and f"probe {self.probe}")
        if (left := self.seconds_left) is not None:
            parts.append(f"about {f'{round(left / 60)} min' if left > 90 else f'{left} s'} left")
        return ", ".join(filter(None, parts))


class Provisional(CaseReport):
    """What a case has found so far. If the process is then stopped or dies, this stands."""

    def stopped(self, cause: str, error: CaseError | None = None) -> CaseReport:
        """The final report on a case that was interrupted. It is never a pass."""
        report = CaseReport(**dict(self))
        if self.verdict == Verdict.FAIL:
            return report.model_copy(
                update={"notes": [*self.notes, f"Diagnosis was cut short. {cause}"]}
            )
        message = f"it was stopped before the search had ended ({cause.rstrip('.')})"
        finding = Finding(check="progress", verdict=Verdict.INCONCLUSIVE, message=message)
        report = report.model_copy(
            update={
                "verdict": Verdict.ERROR if error else Verdict.INCONCLUSIVE,
                "error": error,
                "findings": [*self.findings, finding],
                "notes": [f"Until it was stopped: {self.summary}", *self.notes],
            }
        )
        return report.model_copy(update={"summary": case_summary(report)})


#: The environment comes once, first; then stages, and each case's report as it is finished.
Event = Environment | Stage | CaseReport
Listener = Callable[[Event], None]


@dataclass
class Progress:
    """Where a job is now, and who is told."""

    listener: Listener = lambda event: None
    #: Whether the listener wants `Provisional` reports.
    provisional: bool = False
    case: int = 0
    probe: str | None = None
    #: What that probe's trial has changed.
    trial: str = ""
    block: str | None = None
    first_verdict: str | None = None
    #: A check calls it with its unfinished `Outcome`.
    found: Callable[[Any], None] = lambda outcome: None
    #: After a fault, CUDA fails every later call in the process.
    device_failed: bool = False
    _expected_end: float | None = None

    def begin(self, case: int) -> None:
        self.case = case
        self.probe = self.block = self.first_verdict = self._expected_end = None

    def expect(self, seconds: float | None) -> None:
        self._expected_end = None if seconds is None else time.monotonic() + seconds

    def announce(self, side: str | None, stage: str) -> None:
        left = None if self._expected_end is None else round(self._expected_end - time.monotonic())
        left = left if left and left > 0 else None
        self.listener(
            Stage(self.case, side, stage, self.probe, self.block, left, self.first_verdict)
        )


class PlainLines:
    """Turns stages into a line now and then. A job that ends soon gets none."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._started = say, time.monotonic()
        self._last_line, self._verdict = self._started, ""

    def show(self, stage: Stage, prefix: str = "", *, activity: bool = True) -> None:
        now = time.monotonic()
        if now - self._started >= _LINE_SECONDS and stage.first_verdict not in (
            None,
            self._verdict,
        ):
            self._verdict = stage.first_verdict or ""
            self._say(f"{prefix}{self._verdict}")
        if activity and now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            self._say(f"{prefix}{stage}")
