"""What a check gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.scope import FailedModule
from parity.comparison.trial import Change, Trial
from parity.core.errors import SideError
from parity.evaluate.evaluation import Evaluation
from parity.evaluate.side_effects import Overwritten
from parity.judge.verdict import decide
from parity.report.accepted import Accepted
from parity.report.base import Verdict
from parity.report.schema import Finding, Gap, ModuleResult, ProbeResult
from parity.report.tensors import TensorRow


@dataclass
class Outcome:
    rows: list[TensorRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    probes: list[ProbeResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    #: How many calls of single modules were compared on the original inputs.
    modules: int = 0
    module_results: list[ModuleResult] = field(default_factory=list)
    #: The row nearest its limit among those that are not reported, such as a probe's.
    closest: TensorRow | None = None
    #: Each side of each of the reference's branches, and whether some input took it.
    branches: dict[str, bool] = field(default_factory=dict)
    #: Whether the logic question was asked.
    logic: bool = False
    sensitivity: float | None = None
    accepted: list[Accepted] = field(default_factory=list)
    #: Fields of the case's report: `training`, `memory`, `speed`.
    sections: dict[str, Any] = field(default_factory=dict)
    #: The comparison that failed, for diagnosis.
    failure: Comparison | None = None
    #: Set if that is of the model as it was cut down for the probes.
    pair: Pair | None = None
    #: Set if that is the comparison of one module.
    failed_module: FailedModule | None = None
    #: If a probe found the failure: when it occurs, the whole model's trial, and the change made.
    trigger: str | None = None
    trial: Trial | None = None
    change: Change | None = None
    failing_probes: int = 0
    overwritten: Overwritten = field(default_factory=Overwritten)
    #: Raised by a side, after which the check went on with less.
    error: SideError | None = None

    def consider(self, row: TensorRow | None) -> None:
        """Keep a passing row that is not reported, if it is the nearest to its limit."""
        if row and (self.closest is None or row.ratio > self.closest.ratio):
            self.closest = row

    def new_findings(self, evaluation: Evaluation) -> list[Finding]:
        written = evaluation.overwritten
        said = written.findings if written.names <= self.overwritten.names else []
        return [each for each in evaluation.findings if each not in (*self.findings, *said)]

    def add(self, evaluation: Evaluation) -> None:
        """Keep what one trial showed. Its rows are reported only if they are of a failure."""
        new, written = self.new_findings(evaluation), evaluation.overwritten
        if not written.names <= self.overwritten.names:
            old = (*self.overwritten.findings, *written.findings)
            self.overwritten = replace(written, names=written.names | self.overwritten.names)
            self.findings = [each for each in (*self.findings, *new) if each not in old]
            new = self.overwritten.findings
        self.findings += new
        self.gaps += evaluation.gaps
        if evaluation.failure:
            self.failure, self.failed_module = evaluation.failure, evaluation.failed_module
            self.rows = list(evaluation.rows)
        elif evaluation.trial.probe:
            self.consider(evaluation.worst)
        if evaluation.failure or (evaluation.modules.results and not evaluation.trial.probe):
            self.module_results = evaluation.modules.results
        self.consider(evaluation.modules.closest)

    def reach(self, sides: Mapping[str, bool]) -> None:
        self.branches |= {
            side: taken or self.branches.get(side, False) for side, taken in sides.items()
        }

    def leave_out(self, what: str, why: str, *, tensor: bool = False) -> None:
        self.gaps.append(Gap(what=what, why=why, tensor=tensor))

    def find(self, check: str, verdict: Verdict, message: str, ratio: float | None = None) -> None:
        self.findings.append(Finding(check=check, verdict=verdict, message=message, ratio=ratio))

    @property
    def failed(self) -> bool:
        return self.failure is not None or decide([self]) == Verdict.FAIL
