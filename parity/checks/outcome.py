"""What a check gives back."""

from dataclasses import dataclass, field
from typing import Any

from parity.comparison.rows import Comparison
from parity.report.base import Verdict
from parity.report.schema import Finding, ProbeResult
from parity.report.tensors import TensorRow


@dataclass
class Outcome:
    rows: list[TensorRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    probes: list[ProbeResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Tensors that were not compared, with the reason.
    unchecked: dict[str, str] = field(default_factory=dict)
    #: The row nearest its limit among those that are not reported, such as a probe's.
    closest: TensorRow | None = None
    #: Whether the logic question was asked.
    logic: bool = False
    sensitivity: float | None = None
    #: Fields of the case's report: `training`, `memory`, `speed`.
    sections: dict[str, Any] = field(default_factory=dict)
    #: The comparison that failed, for diagnosis.
    failure: Comparison | None = None

    def find(self, check: str, verdict: Verdict, message: str, ratio: float | None = None) -> None:
        self.findings.append(Finding(check=check, verdict=verdict, message=message, ratio=ratio))

    @property
    def failed(self) -> bool:
        items: list[TensorRow | Finding] = [*self.rows, *self.findings]
        return self.failure is not None or any(item.verdict == Verdict.FAIL for item in items)
