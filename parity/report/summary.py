"""The summaries of a case and of a job. A commit's status shows only their first 140 characters."""

from collections import Counter
from collections.abc import Iterator, Sequence

from parity.report.base import Verdict
from parity.report.figures import listed, plural, sentence
from parity.report.mismatch import counted, mismatch, tensor_title
from parity.report.reach import lacks_gradients, left_out, probe_words, would_catch
from parity.report.schema import CaseError, CaseReport

_LISTED = 3


def _reason(case: CaseReport) -> str:
    """The finding or the tensor that gave the case its verdict."""
    for finding in case.findings:
        if finding.verdict == case.verdict:
            return finding.message.rstrip(".")
    rows = case.failures or [row for row in case.tensors if row.verdict == case.verdict]
    if not rows:
        doubts = (f"{gap.what}: {gap.why}" for gap in case.coverage.gaps if gap.leaves_doubt)
        return next(doubts, "nothing was compared")
    text = mismatch(rows[0], in_module=case.diagnosis.module if case.diagnosis else None)
    if rows[0].probe and not case.trigger:
        text = f"with {probe_words(rows[0].probe)}, {text}"
    if not case.failures[1:]:
        return text
    return f"{text}. Also wrong: {counted(rows[1:]) if rows[2:] else tensor_title(rows[1])}"


def error_summary(error: CaseError) -> str:
    who = f"The {error.side}" if error.side else "The case"
    return f"{who} could not run ({error.stage}): {error.message.rstrip('.')}."


def agreement(case: CaseReport) -> str:
    """The clause for a pass. Its caveats come early, so that a shortened status still has them."""
    candidate, reference = case.candidate.name, case.reference.name
    text = f"{candidate} matches {reference}"
    if case.checks == ["decode"]:
        text = f"cached decoding of {candidate} matches one pass of {reference}"
    if lacks_gradients(case):
        text += " in the forward pass only (gradients unchecked)"
    elif tensors := counted(case.tensors):
        text += f" in {tensors}"
    if accepted := [each.difference for each in case.accepted if each.status == "accepted"]:
        places = "; ".join(
            f"{each.place}: {each.reason.rstrip('.')}" for each in accepted[:_LISTED]
        )
        return f"apart from {plural(len(accepted), 'accepted difference')} ({places}), {text}"
    return text


def not_checked(case: CaseReport) -> str:
    """A clause to follow `agreement`; empty if everything was checked."""
    names = list(dict.fromkeys(what for what, _ in left_out(case) if what != "gradients"))
    more = f"; and {len(names) - _LISTED} more" if names[_LISTED:] else ""
    return f" (not checked: {'; '.join(names[:_LISTED])}{more})" if names else ""


def misses_only_a_budget(case: CaseReport) -> bool:
    """It fails on memory or speed, and nothing that was compared differs."""
    failed = {finding.check for finding in case.findings if finding.verdict == Verdict.FAIL}
    within = (case.coverage.margin or 0) <= 1 and not case.failures
    return within and bool(failed) and failed <= {"memory", "speed"}


def case_summary(case: CaseReport) -> str:
    if case.error and case.verdict == Verdict.ERROR:
        return error_summary(case.error)
    candidate, reference = case.candidate.name, case.reference.name
    if case.verdict == Verdict.PASS:
        return " ".join(filter(None, _pass_sentences(case)))
    if case.verdict != Verdict.FAIL:
        return f"No verdict on {candidate}: {_reason(case)}."
    if misses_only_a_budget(case):
        return f"{agreement(case)}, but misses its budget: {_reason(case)}."
    lead, reason = f"{candidate} differs from {reference}", _reason(case)
    if diagnosis := case.diagnosis:
        lead += f" at {diagnosis.module}" if diagnosis.module else ""
        found = diagnosis.cause or diagnosis.place
        lead += f" ({found})" if found and found not in reason else ""
    lead += f", {case.trigger}" if case.trigger else ""
    return f"{lead}: {reason}."


def _pass_sentences(case: CaseReport) -> Iterator[str]:
    yield f"{agreement(case)}{not_checked(case)}."
    yield would_catch([case])
    for finding in case.findings:
        if finding.check in ("memory", "speed", "decode"):
            yield sentence(finding.message)
    for each in case.accepted:
        if each.status == "not_needed":
            yield f"The accepted difference at {each.difference.place} is no longer needed."


def job_summary(cases: Sequence[CaseReport]) -> str:
    if len(cases) == 1:
        return cases[0].summary
    counts = Counter(case.verdict for case in cases)
    for verdict, verb in (
        (Verdict.FAIL, "fail" if any(map(misses_only_a_budget, cases)) else "differ"),
        (Verdict.ERROR, "could not run"),
        (Verdict.INCONCLUSIVE, "prove nothing"),
    ):
        if counts[verdict]:
            first = next(case for case in cases if case.verdict == verdict)
            where = "" if first.name == first.candidate.name else f"in {first.name}, "
            return f"{counts[verdict]} of {len(cases)} cases {verb}; {where}{first.summary}"
    if not cases:
        return "No case ran."
    narrowed = {
        "in the forward pass only": sum(map(lacks_gradients, cases)),
        "with an accepted difference": sum(
            any(each.status == "accepted" for each in case.accepted) for case in cases
        ),
        "with something left unchecked": sum(bool(not_checked(case)) for case in cases),
    }
    some = listed([f"{count:,} {how}" for how, count in narrowed.items() if count])
    return f"All {len(cases):,} cases pass{some and ', '}{some}. {would_catch(cases)}".strip()
