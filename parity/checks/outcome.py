"""What a check gives back."""

from dataclasses import dataclass, field
from typing import Any

from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.comparison.rows import Comparison
from parity.comparison.scope import FailedModule, Scope, judge_scope
from parity.comparison.trial import Change, Trial
from parity.core.errors import SideError
from parity.report.accepted import Accepted
from parity.report.base import Verdict
from parity.report.schema import Finding, ModuleResult, ProbeResult
from parity.report.tensors import TensorRow

#: Tensors that get a heat map, in a failing case and in a passing one. Each is about 10 kB.
DETAILS = {True: 6, False: 2}


@dataclass
class Outcome:
    rows: list[TensorRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    probes: list[ProbeResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Tensors that were not compared, with the reason.
    unchecked: dict[str, str] = field(default_factory=dict)
    #: The same for anything else, such as a probe.
    not_checked: dict[str, str] = field(default_factory=dict)
    #: How many calls of single modules were compared on the original inputs.
    modules: int = 0
    module_results: list[ModuleResult] = field(default_factory=list)
    #: The row nearest its limit among those that are not reported, such as a probe's.
    closest: TensorRow | None = None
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
    #: Raised by a side, after which the check went on with less.
    error: SideError | None = None

    def consider(self, row: TensorRow | None) -> None:
        """Keep a passing row that is not reported, if it is the nearest to its limit."""
        if row and (self.closest is None or row.ratio > self.closest.ratio):
            self.closest = row

    def judge(self, pair: Pair, comparison: Comparison, *, closely: bool = True) -> Scope:
        """Judge one trial in the case's scope, and keep its failure."""
        whole = pair.plan.scope != "modules"
        # Confirming that a whole streamed model fails takes many more passes than its modules do.
        modules_first = pair.reference.is_streamed and comparison.trial.probe is None
        scope = (
            Scope()
            if whole and (not closely or (not modules_first and comparison.failed))
            else judge_scope(pair, comparison)
        )
        if scope.failed:
            self.failure, self.failed_module = scope.failed.pair.original, scope.failed
            place = {"module": scope.failed.name, "probe": comparison.trial.probe}
            self.rows = [
                row.model_copy(update=place) for row in with_details(self.failure, DETAILS[True])
            ]
        elif whole and comparison.failed:
            self.failure, self.rows = comparison, with_details(comparison, DETAILS[True])
        if comparison.trial.probe is None or self.failure:
            self.module_results = scope.results
        self.consider(scope.closest)
        return scope

    def find(self, check: str, verdict: Verdict, message: str, ratio: float | None = None) -> None:
        self.findings.append(Finding(check=check, verdict=verdict, message=message, ratio=ratio))

    @property
    def failed(self) -> bool:
        items: list[TensorRow | Finding] = [*self.rows, *self.findings]
        return self.failure is not None or any(item.verdict == Verdict.FAIL for item in items)
