"""Puts a report together from its cases, wherever and in whatever order they ran."""

from collections.abc import Iterable, Sequence
from typing import Any

from parity.report.base import Verdict, worst
from parity.report.schema import CaseError, CaseReport, Environment, Report, SideReport
from parity.report.summary import error_summary, job_summary
from parity.spec.cases import Case
from parity.spec.resolve import resolve_family
from parity.spec.schema import Spec


def assemble(
    spec: dict[str, Any] | list[dict[str, Any]],
    cases: Iterable[CaseReport],
    environment: Environment,
    seconds: float = 0.0,
) -> Report:
    """The report on `spec`, which is what `resolved` returns."""
    ordered = sorted(cases, key=lambda case: case.index)
    return Report(
        verdict=worst(case.verdict for case in ordered),
        summary=job_summary(ordered),
        spec=spec,
        environment=environment,
        cases=ordered,
        diagnosis=next((case.diagnosis for case in ordered if case.verdict == Verdict.FAIL), None),
        seconds=round(seconds, 3),
    )


def cut_short(report: Report, why: str) -> Report:
    """Of a job that was stopped. It fails if a case did, and is never a pass."""
    verdict = Verdict.FAIL if report.verdict == Verdict.FAIL else Verdict.INCONCLUSIVE
    found = "" if report.verdict == Verdict.PASS or not report.cases else f" {report.summary}"
    return report.model_copy(update={"verdict": verdict, "summary": why + found})


def resolved(specs: Sequence[Spec]) -> dict[str, Any] | list[dict[str, Any]]:
    """The specs with their defaults filled in, as data that runs the same job again."""
    documents = []
    for spec in specs:
        data = spec.model_dump(mode="json")
        if "model" not in spec.matrix:
            family = resolve_family(spec)
            data["model"] = family.name if isinstance(spec.model, str) else data["model"]
            for role, default in (("reference", family.reference), ("candidate", family.candidate)):
                for side in data[role] if isinstance(data[role], list) else [data[role]]:
                    named = ("name", "python", "kernelbench", "bundle", "dump")
                    if not any(side[key] for key in named):
                        side["name"] = default
        documents.append(data)
    return documents[0] if len(documents) == 1 else documents


def error_case(case: Case, error: CaseError) -> CaseReport:
    """The report on a case that could not run."""
    reference, candidate = (
        SideReport(name=side.label, dtype=case.spec.dtype, device=device)
        for side, device in zip((case.reference, case.candidate), case.devices, strict=True)
    )
    return CaseReport(
        index=case.index,
        name=case.name,
        model=case.spec.model_name,
        parameters=dict(case.parameters),
        verdict=Verdict.ERROR,
        summary=error_summary(error),
        reference=reference,
        candidate=candidate,
        checks=list(case.checks),
        error=error,
    )
