"""From what was measured, and what could not be, to a verdict. It runs nothing."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from parity.report.base import Verdict, worst
from parity.report.schema import Finding, Gap
from parity.report.tensors import TensorRow


class Measurements(Protocol):
    @property
    def rows(self) -> Sequence[TensorRow]: ...
    @property
    def findings(self) -> Sequence[Finding]: ...
    @property
    def gaps(self) -> Sequence[Gap]: ...


def decide(evaluations: Iterable[Measurements], *, error: bool = False) -> Verdict:
    """`error` says that a side could not run. A proven fault outranks that."""
    verdicts = [Verdict.ERROR] if error else []
    for each in evaluations:
        verdicts += [row.verdict for row in each.rows]
        verdicts += [finding.verdict for finding in each.findings]
        verdicts += [Verdict.INCONCLUSIVE for gap in each.gaps if gap.leaves_doubt]
    return worst(verdicts)
