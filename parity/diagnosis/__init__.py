"""Stage 4: after a failure, where it starts, why, and the smallest case that shows it.

`scene` picks the pass and the arithmetic to study. `tape`, `survey` and `location` find the module,
`pattern` and `nan` the error's shape, `causes` the reason and `smallest` the trigger.

Importing this package does not import torch, so that the registry of causes can be listed.
"""

import time
from typing import TYPE_CHECKING

from parity.diagnosis.clock import Clock
from parity.report.diagnosis import Diagnosis
from parity.report.schema import CaseReport

if TYPE_CHECKING:
    from parity.checks.outcome import Outcome
    from parity.comparison.pair import Pair

__all__ = ["Diagnoser", "diagnose", "profile"]

# A tenth of a job's default time limit, and enough for BERT-base on one core.
CASE_SECONDS = 60.0
# A sweep's later failures mostly repeat its first ones. Past the first figure they get no smallest
# case and a few seconds each, which names the module; past the second, nothing.
_SWEEP_SECONDS, _LATE_CASE_SECONDS = (90.0, 240.0), 5.0


class Diagnoser:
    """Diagnoses the failing cases of one job, within one budget of time."""

    def __init__(self) -> None:
        self._spent = 0.0

    def __call__(self, pair: "Pair", outcome: "Outcome", report: CaseReport) -> CaseReport:
        """`report` with its diagnosis. Raises nothing, and never changes the verdict."""
        from parity.diagnosis.steps import Investigation

        start, early = time.perf_counter(), self._spent < _SWEEP_SECONDS[0]
        investigation = Investigation(pair, Clock(CASE_SECONDS if early else _LATE_CASE_SECONDS))
        if self._spent >= _SWEEP_SECONDS[1]:
            investigation.notes.append(
                "The job's time for diagnosis is spent; run this case alone."
            )
        elif any(each.check == "dropout" and each.verdict == "fail" for each in outcome.findings):
            investigation.locate_dropout()
        elif outcome.failure or "forward" in pair.checks or "backward" in pair.checks:
            # With no failing tensor, a finding failed, and no smaller case is known to show it.
            shrink = early and outcome.failure is not None
            investigation.run(outcome.failure or pair.given, shrink=shrink)
        self._spent += (seconds := time.perf_counter() - start)
        diagnosis = Diagnosis(
            **investigation.found, notes=investigation.notes, seconds=round(seconds, 3)
        )
        return report.model_copy(update={"diagnosis": diagnosis})


def diagnose(pair: "Pair", outcome: "Outcome", report: CaseReport) -> CaseReport:
    """For a job of one case."""
    return Diagnoser()(pair, outcome, report)


def profile(pair: "Pair") -> Diagnosis:
    """The error by module and the effect on tokens, for a case that passes its budget."""
    from parity.diagnosis.steps import Investigation

    start, investigation = time.perf_counter(), Investigation(pair, Clock(CASE_SECONDS))
    investigation.profile()
    seconds = round(time.perf_counter() - start, 3)
    return Diagnosis(**investigation.found, notes=investigation.notes, seconds=seconds)
