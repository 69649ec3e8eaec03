"""The report and its cases."""

from typing import Any, Literal

from pydantic import Field

from parity.report.accepted import Accepted, Difference
from parity.report.base import Number, Part
from parity.report.base import Verdict as Verdict
from parity.report.diagnosis import Diagnosis
from parity.report.measurements import Dump, Generation, Memory, Speed, Training
from parity.report.tensors import TensorRow

SCHEMA_VERSION = 1


class Environment(Part):
    versions: dict[str, str] = Field(default={}, description="Python's, and each library's.")
    platform: str = ""
    device: str = Field(default="", description="The best device, which `auto` stands for.")
    devices: dict[str, str] = Field(default={}, description="Each device, with its hardware.")
    threads: int = 0
    switches: dict[str, str | bool] = Field(default={}, description="TF32 and the like.")


class SideReport(Part):
    name: str
    dtype: str = ""
    device: str = ""
    settings: dict[str, Any] = Field(
        default={}, description="By dotted key; compare the two sides' to see how they differ."
    )
    kernels: list[str] = Field(default=[], description="Notable kernels and regions that ran.")
    environment: Environment | None = Field(
        default=None, description="Set if this side ran elsewhere than the job."
    )


class Finding(Part):
    """A result that is not about one tensor's values."""

    check: str = Field(description="The check or probe that made it.")
    verdict: Verdict
    message: str
    ratio: Number | None = None


class ProbeResult(Part):
    name: str
    status: Literal["pass", "fail", "not_applicable", "refused", "not_run"] = Field(
        description="refused: the candidate raised on it. not_run: the case had already failed."
    )
    ratio: Number | None = Field(default=None, description="Its worst error divided by limit.")
    detail: str = Field(default="", description="What it tried, or why it did not.")


class Gap(Part):
    """A question that was not answered."""

    what: str = Field(description="A tensor's name, or a few words.")
    why: str
    tensor: bool = Field(default=False, description="Whether `what` is a tensor, left out whole.")
    probe: str | None = Field(default=None, description="Set if this holds for its trial only.")
    seen: Number | None = Field(default=None, description="Any error there, divided by its limit.")
    cleared_by: str | None = Field(default=None, description="What shows that it hides no fault.")

    @property
    def leaves_doubt(self) -> bool:
        """An error over its limit that nothing explains makes the case inconclusive."""
        return self.seen is not None and not self.seen <= 1 and self.cleared_by is None


class Branches(Part):
    """The sides of the reference's comparisons, clamps and kinks that some input took."""

    reached: int
    total: int
    missed: list[str] = Field(default=[], description="Each side that no input took.")


class Coverage(Part):
    compared: int = 0
    total: int = 0
    unchecked: dict[str, str] = Field(default={}, description="Tensors left out, with the reason.")
    not_checked: dict[str, str] = Field(
        default={}, description="Anything else that was left out, such as a probe, with the reason."
    )
    gaps: list[Gap] = Field(
        default=[],
        description="Those two in full, with the gaps under probes and the cleared ones.",
    )
    logic: bool = Field(
        default=False,
        description="Whether the code that really runs was seen to compute in float64 or, in a "
        "16-bit job, in float32.",
    )
    branches: Branches | None = None
    modules: int = Field(default=0, description="Calls of single modules that were compared too.")
    margin: Number | None = Field(
        default=None, description="The largest error divided by limit, over all probes."
    )
    closest: str | None = Field(default=None, description="The tensor that has it.")
    sensitivity: Number | None = Field(
        default=None, description="The smallest relative fault, planted in this case, that fails."
    )


class ModuleResult(Part):
    """One module, judged alone on the inputs that the reference's got."""

    name: str
    forward: Number = Field(description="Its outputs' worst error divided by limit.")
    backward: Number | None = Field(default=None, description="The same of its gradients.")
    note: str = Field(default="", description="Why it is no fault, if it is over a limit.")


class CaseError(Part):
    side: Literal["reference", "candidate"] | None = None
    stage: str = Field(description="Such as build, forward, backward or float64 forward.")
    message: str
    traceback: str | None = None


class CaseReport(Part):
    index: int = 0
    name: str
    model: str
    parameters: dict[str, Any] = Field(default={}, description="Its place in the sweep.")
    verdict: Verdict
    summary: str
    reference: SideReport
    candidate: SideReport
    checks: list[str] = []
    trigger: str | None = Field(
        default=None,
        description="If a probe found the failure, when it occurs, such as: only when the width of "
        "x is not a power of two.",
    )
    tensors: list[TensorRow] = Field(
        default=[], description="Of the case as given or, if a probe failed, of that probe."
    )
    modules: list[ModuleResult] = Field(
        default=[], description="On the same inputs as `tensors`, up to the first that fails."
    )
    findings: list[Finding] = []
    probes: list[ProbeResult] = []
    coverage: Coverage = Coverage()
    training: Training | None = None
    memory: Memory | None = None
    speed: Speed | None = None
    dump: Dump | None = Field(default=None, description="Set if the candidate is a dump.")
    generation: Generation | None = Field(default=None, description="From the decode check.")
    diagnosis: Diagnosis | None = None
    difference: Difference | None = Field(
        default=None, description="Of a failure that can be accepted: what `parity accept` records."
    )
    accepted: list[Accepted] = Field(default=[], description="The entries that apply to it.")
    error: CaseError | None = None
    notes: list[str] = []
    seconds: float = 0.0

    @property
    def failures(self) -> list[TensorRow]:
        """The tensors over their limit: outputs before gradients, then the worst first."""
        failed = (row for row in self.tensors if row.verdict == Verdict.FAIL)
        return sorted(failed, key=lambda row: (row.step or 0, row.kind != "output", -row.ratio))


class Report(Part):
    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    summary: str = Field(description="The verdict in plain words.")
    spec: dict[str, Any] | list[dict[str, Any]] = Field(
        description="The spec with its defaults filled in; a list if the job had several."
    )
    environment: Environment = Environment()
    cases: list[CaseReport] = []
    diagnosis: Diagnosis | None = Field(default=None, description="The first failing case's.")
    seconds: float = 0.0

    def __str__(self) -> str:
        from parity.report.terminal import render_text

        return render_text(self)
