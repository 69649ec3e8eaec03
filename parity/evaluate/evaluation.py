"""What one trial showed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from parity.comparison.rows import Comparison, severity
from parity.comparison.scope import FailedModule, Scope
from parity.comparison.trial import Trial
from parity.core.errors import SideError
from parity.evaluate.side_effects import Overwritten
from parity.judge.verdict import decide
from parity.report.base import Verdict
from parity.report.schema import Finding, Gap
from parity.report.tensors import TensorRow


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    #: As it was run in the end, which may be milder than it was asked for.
    trial: Trial
    #: A measurement for each tensor: the whole model's, or those of a module that failed alone.
    rows: Sequence[TensorRow] = ()
    findings: Sequence[Finding] = ()
    #: It is among the findings too.
    overwritten: Overwritten = field(default_factory=Overwritten)
    gaps: Sequence[Gap] = ()
    modules: Scope = field(default_factory=Scope)
    #: For diagnosis, the comparison that failed; and its module, if it is not the whole model's.
    failure: Comparison | None = None
    failed_module: FailedModule | None = None
    #: A side raised with gradients, so only the forward pass was judged.
    refusal: SideError | None = None

    @property
    def failed(self) -> bool:
        return decide([self]) == Verdict.FAIL

    @property
    def worst(self) -> TensorRow | None:
        """The row nearest its limit, or furthest over it."""
        return max(self.rows, key=severity, default=self.modules.closest)

    @property
    def is_complete(self) -> bool:
        """False if some tensors could be judged only in part, or not at all, on this trial."""
        in_part = any(row.question in ("ties", "finite") for row in self.rows)
        return not (
            in_part or self.refusal or any(gap.tensor and gap.seen is not None for gap in self.gaps)
        )
