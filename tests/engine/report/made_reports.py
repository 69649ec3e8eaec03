"""Reports written by hand, for the renderers that need no model."""

from parity.report.assembly import assemble
from parity.report.diagnosis import Diagnosis
from parity.report.schema import CaseReport, Coverage, Environment, SideReport


def case(verdict, name=None, summary=None, module=None):
    return CaseReport(
        name=name or f"the {verdict} case",
        model="toy",
        verdict=verdict,
        summary=summary or f"It ended as {verdict}.",
        reference=SideReport(name="eager"),
        candidate=SideReport(name="fused"),
        coverage=Coverage(compared=3, total=3, margin=41 if verdict == "fail" else 0.5),
        diagnosis=Diagnosis(module=module) if module else None,
    )


def report(*cases):
    numbered = [each.model_copy(update={"index": n}) for n, each in enumerate(cases)]
    return assemble({}, numbered, Environment(), 1.5)
