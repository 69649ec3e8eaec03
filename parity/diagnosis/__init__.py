"""Stage 4: after a failure, where it starts, why, and the smallest case that shows it."""

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.report.diagnosis import Diagnosis
from parity.report.schema import CaseReport


def diagnose(pair: Pair, outcome: Outcome, report: CaseReport) -> CaseReport:
    """`report` with its diagnosis. The verdict is never changed."""
    return report.model_copy(update={"diagnosis": Diagnosis()})
