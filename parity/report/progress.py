"""What the engine tells its caller while a job runs."""

from collections.abc import Callable
from dataclasses import dataclass

from parity.report.schema import CaseReport, Environment


@dataclass(frozen=True)
class Stage:
    """Sent before the work starts, so that the last one received says where a crash happened."""

    case: int
    #: `reference`, `candidate`, or None for the engine's own work.
    side: str | None
    stage: str
    probe: str | None = None


class Undiagnosed(CaseReport):
    """A failing case's report, sent before diagnosis. If diagnosis then kills the process, as a
    candidate that crashes on a smaller input can, this stands."""


#: The environment comes once, first; then stages, and each case's report as it is finished.
Event = Environment | Stage | CaseReport
Listener = Callable[[Event], None]


@dataclass
class Progress:
    """Where a job is now, and who is told."""

    listener: Listener = lambda event: None
    case: int = 0
    probe: str | None = None

    def announce(self, side: str | None, stage: str) -> None:
        self.listener(Stage(self.case, side, stage, self.probe))
