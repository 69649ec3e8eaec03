"""Runs a pair's checks, and makes the case's report from what they found."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from parity.checks import passes
from parity.checks.outcome import Outcome
from parity.checks.randomness import settle_randomness
from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.core.errors import Refusal, SideError, SpecError, describe
from parity.core.registry import CHECKS, load
from parity.diagnosis import profile
from parity.report.base import Verdict, worst
from parity.report.schema import CaseError, CaseReport, Coverage, SideReport
from parity.report.summary import case_summary
from parity.runners.devices import dtype_name
from parity.runners.environment import describe_environment
from parity.spec.tolerance import Budget

#: From the pair, its failing outcome and its report, to the report with a diagnosis.
Diagnose = Callable[[Pair, Outcome, CaseReport], CaseReport]


def case_error(error: BaseException) -> CaseError:
    cause = error.cause if isinstance(error, SideError) else error
    explained = isinstance(cause, Refusal | SpecError)
    message = describe(error)
    if isinstance(cause, MemoryError) or any(
        sign in str(cause) for sign in ("out of memory", "can't allocate memory")
    ):
        message = f"it ran out of memory; lower the batch or the length ({message[:200]})"
    return CaseError(
        side=error.side if isinstance(error, SideError) else None,
        stage=error.stage if isinstance(error, SideError) else "spec" if explained else "judging",
        message=message,
        traceback=None if explained else "".join(traceback.format_exception(cause))[-8000:],
    )


def check_pair(pair: Pair, identity: Mapping[str, Any], diagnose: Diagnose | None) -> CaseReport:
    """`identity` has the report's `index`, `name`, `model` and `parameters`."""
    outcomes, error = [Outcome()], None
    try:
        if settle_randomness(pair, outcomes[0]):
            if pair.checks.keys() <= {"memory", "speed"}:
                # A pass says that the model is the same, which a measurement alone cannot.
                pair.note(
                    "Outputs were compared as given; add forward to the checks for the probes."
                )
                plainly = replace(pair, checks={"forward": None}, probes=(), grad=False)
                outcomes.append(passes.check(plainly, None))
            for run, name in {CHECKS[name].run: name for name in pair.checks}.items():
                outcomes.append(load(run)(pair, pair.checks[name]))
    except SpecError:
        raise
    except Exception as raised:
        error = case_error(raised)
    if pair.cache:
        pair.cache.close()
    report = _report(pair, identity, outcomes, error)
    failing = next((outcome for outcome in outcomes if outcome.failed), None)
    if diagnose and failing:
        report = diagnose(pair, failing, report)
    elif diagnose and isinstance(pair.tolerance, Budget) and report.verdict == Verdict.PASS:
        report = report.model_copy(update={"diagnosis": profile(pair)})
    return report.model_copy(update={"summary": case_summary(report)})


def _report(
    pair: Pair, identity: Mapping[str, Any], outcomes: list[Outcome], error: CaseError | None
) -> CaseReport:
    rows = [row for outcome in outcomes for row in outcome.rows]
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    verdicts = [row.verdict for row in rows] + [finding.verdict for finding in findings]
    unchecked = {name: why for outcome in outcomes for name, why in outcome.unchecked.items()}
    ranked = [*rows, *(outcome.closest for outcome in outcomes if outcome.closest)]
    closest = max(ranked, key=lambda row: row.ratio, default=None)
    apart = bool(pair.reference.environment or pair.candidate.environment)
    return CaseReport(
        **identity,
        verdict=worst([*verdicts, Verdict.ERROR] if error else verdicts),
        summary="",
        reference=_side_report(pair.given.reference, apart),
        candidate=_side_report(pair.given.candidate, apart),
        checks=list(pair.checks),
        tensors=rows,
        findings=findings,
        probes=[probe for outcome in outcomes for probe in outcome.probes],
        coverage=Coverage(
            compared=len(rows),
            total=len(rows) + len(unchecked),
            unchecked=unchecked,
            logic=any(outcome.logic for outcome in outcomes),
            margin=closest.ratio if closest else None,
            closest=closest.name if closest else None,
            sensitivity=next((o.sensitivity for o in outcomes if o.sensitivity), None),
        ),
        error=error,
        reused_runs=pair.cache.reused if pair.cache else 0,
        notes=list(
            dict.fromkeys(
                [*(pair.model.notes if pair.model else ()), *pair.example.notes, *pair.notes]
            )
        ),
        **{name: section for outcome in outcomes for name, section in outcome.sections.items()},
    )


def _side_report(runs: Runs, apart: bool) -> SideReport:
    """Where the sides ran `apart`, their environments are among the settings that may differ."""
    side = runs.side
    settings = dict(side.settings)
    if apart:
        where = side.environment or describe_environment()
        facts: dict[str, Any] = {
            "platform": where.platform,
            "hardware": where.devices.get(where.device),
        }
        facts |= {**where.versions, **where.switches}
        settings |= {f"environment.{key}": value for key, value in facts.items()}
    return SideReport(
        name=side.name,
        dtype=dtype_name(side.dtype),
        device=str(side.device),
        settings=settings,
        environment=side.environment,
        kernels=runs.trace.kernels(),
    )
