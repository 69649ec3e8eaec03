"""What to do after a case that did not pass."""

from parity.report.base import Verdict
from parity.report.schema import CaseReport
from parity.report.summary import misses_only_a_budget
from parity.report.tensors import is_gradient


def next_step(case: CaseReport) -> str:
    """Empty where the summary itself gives the remedy, as that of an inconclusive case does."""
    if case.error and case.error.side and case.error.traceback:
        return f"Fix that exception in the {case.error.side}, and run it again."
    if case.verdict != Verdict.FAIL:
        return ""
    if misses_only_a_budget(case):
        return "The results agree. Make the candidate meet its budget, or raise the budget."
    step = _where_to_look(case)
    if case.trigger and any(probe.status == "fail" for probe in case.probes):
        step += f" Your own inputs pass, so test the fix {case.trigger.removeprefix('only ')}."
    return step


def _where_to_look(case: CaseReport) -> str:
    diagnosis, rows = case.diagnosis, case.failures
    module = diagnosis.module if diagnosis else None
    code = f"the candidate's {module}" if module else "the candidate"
    if diagnosis and diagnosis.cause:
        return f"Fix the cause above in {code}."
    if not rows or rows[0].message:
        return f"Fix that in {code}."
    if rows[0].question == "budget":
        part = f"Keep {module}, which adds the most error," if module else "Keep more of it"
        return f"{part} in higher precision, or raise the budget."
    # Without `logic`, what agreed in float64 may be a fallback, and not the real code.
    if diagnosis and diagnosis.agrees_in_float64 and case.coverage.logic:
        return (
            f"The formula is right, since the two agree in float64. Look in {code} for a step that "
            "loses precision, such as a long sum or a difference of nearly equal values."
        )
    if all(is_gradient(row.kind) for row in rows) and not (
        diagnosis and diagnosis.stage == "forward"
    ):
        return f"The outputs agree, so compare the backward pass of {code} with the reference's."
    return f"Compare the arithmetic in {code} with the reference's, step by step."
