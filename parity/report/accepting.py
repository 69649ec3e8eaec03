"""What a failing report adds to a file of accepted differences."""

from collections.abc import Sequence

from parity.core.errors import SpecError
from parity.report.accepted import Difference, largest_rms
from parity.report.base import Verdict
from parity.report.figures import percent
from parity.report.schema import CaseReport

_LONGEST_REASON = 500


def to_accept(
    cases: Sequence[CaseReport], reason: str, index: int | None = None
) -> dict[int, Difference]:
    """By case: the difference of the case with this `index`, or else of the first that fails; and
    the same one in other cases. Raises `SpecError` if it cannot be accepted."""
    reason = " ".join(reason.split())
    if not 0 < len(reason) <= _LONGEST_REASON:
        message = f"Say why it is acceptable, in at most {_LONGEST_REASON} characters."
        raise SpecError.at("reason", message)
    failed = [case for case in cases if case.verdict == Verdict.FAIL]
    if not failed:
        raise SpecError.at("", "No case in the report fails, so there is nothing to accept.")
    if not (chosen := [case for case in failed if index in (None, case.index)]):
        listed = ", ".join(str(case.index) for case in failed[:20])
        raise SpecError.at("case", f"Case {index} does not fail. These do: {listed}.")
    shown = next(filter(_is_measured, chosen), chosen[0])
    if not _is_measured(shown):
        raise SpecError.at("", f"It cannot be accepted: {why_not(shown)}")
    return {
        case.index: case.difference.model_copy(update={"reason": reason})
        for case in failed
        if case.difference and _is_measured(case) and _is_same(shown, case)
    }


def _is_measured(case: CaseReport) -> bool:
    return bool(case.difference and (case.difference.confirmed or case.difference.fingerprints))


def _is_same(shown: CaseReport, other: CaseReport) -> bool:
    first, second = shown.difference, other.difference
    assert first is not None and second is not None
    if (first.cause, first.place, first.only_under) != (
        second.cause,
        second.place,
        second.only_under,
    ):
        return False
    if first.confirmed or second.confirmed:
        return bool(first.confirmed and second.confirmed)
    # Another seed moves a size by up to a third.
    return shown.candidate.name == other.candidate.name and all(
        largest_rms(getattr(second, part).values())
        <= 1.4 * largest_rms(getattr(first, part).values())
        for part in ("modules", "probes")
    )


def why_not(case: CaseReport) -> str:
    if case.diagnosis is None:
        return "a difference is measured by the diagnosis. Run it again without `diagnose: false`."
    if case.difference:
        return "an earlier release made this report, and recorded only a size. Run it again."
    return f"only a finite difference in outputs or gradients can. {case.summary}"


def described(difference: Difference) -> str:
    """All that is accepted: where it is, how large, and each trial on which it is larger."""
    given = largest_rms(difference.modules.values())
    text = f"{difference.place} in {difference.dtype}, off by up to {percent(given)}"
    if difference.confirmed:
        return f"{text}, and only because {difference.cause}."
    trials = sorted(
        ((largest_rms([s]), label) for label, s in difference.probes.items()), reverse=True
    )
    larger = "".join(f"; {percent(size)} under {label}" for size, label in trials if size > given)
    return f"{text}{f' ({difference.cause})' if difference.cause else ''}{larger}."
