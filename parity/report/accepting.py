"""What a failing report adds to a file of accepted differences."""

from collections.abc import Sequence

from parity.core.errors import SpecError
from parity.report.accepted import Difference
from parity.report.base import Verdict
from parity.report.schema import CaseReport

_LONGEST_REASON = 500


def to_accept(cases: Sequence[CaseReport], reason: str) -> list[Difference]:
    """The failures that can be accepted. Raises `SpecError` if there is none."""
    reason = " ".join(reason.split())
    if not 0 < len(reason) <= _LONGEST_REASON:
        message = f"Say why it is acceptable, in at most {_LONGEST_REASON} characters."
        raise SpecError.at("reason", message)
    failed = [case for case in cases if case.verdict == Verdict.FAIL]
    if not failed:
        raise SpecError.at("", "No case in the report fails, so there is nothing to accept.")
    if found := [case.difference for case in failed if case.difference]:
        return [difference.model_copy(update={"reason": reason}) for difference in found]
    raise SpecError.at("", f"It cannot be accepted: {why_not(failed[0])}")


def why_not(case: CaseReport) -> str:
    if case.diagnosis is None:
        return "a difference is measured by the diagnosis. Run it again without `diagnose: false`."
    return (
        "only a finite difference in outputs or gradients can, as this release measures it. "
        f"{case.summary}"
    )
