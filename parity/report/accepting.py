"""What a failing report adds to a file of accepted differences."""

from collections.abc import Iterable, Sequence

from parity.core.errors import SpecError
from parity.report.accepted import Difference, Sizes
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


def described(difference: Difference) -> str:
    """Where it is and how large, with the trials on which it is largest."""

    def worst(sizes: Iterable[Sizes]) -> float:
        return max((size.rms for each in sizes for size in each.values()), default=0.0)

    given = worst(difference.modules.values())
    text = f"{difference.place} in {difference.dtype}, off by up to {given:.2g} of a tensor's RMS"
    trials = sorted(((worst([s]), label) for label, s in difference.probes.items()), reverse=True)
    larger = [f"{size:.2g} under {label}" for size, label in trials if size > given]
    more = f"; and {len(larger) - 3} more trials" if larger[3:] else ""
    cause = f" ({difference.cause})" if difference.cause else ""
    return f"{text}{cause}{''.join(f'; {each}' for each in larger[:3])}{more}."
