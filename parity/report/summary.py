"""The one-sentence summaries of a case and of a job."""

import math
from collections import Counter
from collections.abc import Sequence

from parity.report.base import Verdict
from parity.report.schema import CaseError, CaseReport
from parity.report.tensors import TensorRow

_KINDS = {
    "output": "{}",
    "input_grad": "the gradient of {}",
    "param_grad": "the gradient of {}",
    "input": "what it writes to {}",
    "update": "the update of {}",
    "state": "the optimiser's {}",
    "weight": "the final value of {}",
    "decode_output": "{} from cached decoding",
}
_LISTED = 3


def times(ratio: float) -> str:
    """Error divided by limit, to the two or three digits that matter."""
    if not math.isfinite(ratio):
        return str(ratio)
    if ratio >= 1e5 or 0 < ratio < 0.01:
        return f"{ratio:.0e}"
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}"


def size(count: int) -> str:
    """A number of bytes as text, such as `1.5 MiB`."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def tensor_title(row: TensorRow) -> str:
    return _KINDS.get(row.kind, "{}").format(row.place)


def _row_clause(row: TensorRow) -> str:
    if row.message:
        clause = f"{tensor_title(row)} {row.message}"
    elif row.question == "accepted":
        clause = (
            f"{tensor_title(row)} is off by {times(row.ratio)} times the limit on its accepted size"
        )
    else:
        clause = f"{tensor_title(row)} is off by {times(row.ratio)} times its {row.question} limit"
    if row.no_grad:
        clause += " under no_grad"
    if row.ranks:
        clause += f" on {ranks_named(row.ranks)}"
    if row.step:
        clause += f" at step {row.step}"
    return f"{clause} (probe {row.probe})" if row.probe else clause


def _reason(case: CaseReport) -> str:
    """The finding or the tensor that gave the case its verdict."""
    for finding in case.findings:
        if finding.verdict == case.verdict:
            return finding.message.rstrip(".")
    rows = case.failures or [row for row in case.tensors if row.verdict == case.verdict]
    if not rows:
        doubts = (f"{gap.what}: {gap.why}" for gap in case.coverage.gaps if gap.leaves_doubt)
        return next(doubts, "nothing was compared")
    others = f", and {len(rows) - 1} more of {len(case.tensors)} tensors" if rows[1:] else ""
    return _row_clause(rows[0]) + others


def error_summary(error: CaseError) -> str:
    who = f"The {error.side}" if error.side else "The case"
    return f"{who} could not run ({error.stage}): {error.message.rstrip('.')}."


def agreement(case: CaseReport) -> str:
    """Accepted differences come first, since a commit's status shows only the start."""
    if accepted := [each.difference for each in case.accepted if each.status == "accepted"]:
        listed = "; ".join(
            f"{each.place}: {each.reason.rstrip('.')}" for each in accepted[:_LISTED]
        )
        counted = plural(len(accepted), "accepted difference")
        return f"apart from {counted} ({listed}), {_agreement(case)}"
    return _agreement(case)


def _agreement(case: CaseReport) -> str:
    if case.checks == ["decode"]:
        return f"cached decoding of {case.candidate.name} matches one pass of {case.reference.name}"
    return f"{case.candidate.name} matches {case.reference.name}"


def compared(case: CaseReport) -> str:
    coverage = case.coverage
    if coverage.unchecked and not any(row.kind.endswith("_grad") for row in case.tensors):
        outputs = plural(coverage.compared, "output")
        return f"{outputs} (gradients unchecked)" if "backward" in case.checks else outputs
    return f"{coverage.compared} of {plural(coverage.total, 'tensor')}"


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
        return f"{agreement(case)}{_pass_details(case)}."
    if case.verdict != Verdict.FAIL:
        return f"No verdict on {candidate}: {_reason(case)}."
    if misses_only_a_budget(case):
        return f"{agreement(case)}, but misses its budget: {_reason(case)}."
    lead, reason = f"{candidate} differs from {reference}", _reason(case)
    if diagnosis := case.diagnosis:
        lead += f" at {diagnosis.module}" if diagnosis.module else ""
        found = [
            text for text in (diagnosis.cause, diagnosis.pattern) if text and text not in reason
        ]
        lead += f" ({'; '.join(found)})" if found else ""
    lead += f", {case.trigger}" if case.trigger else ""
    return f"{lead}: {reason}."


def what_passed(case: CaseReport) -> str:
    text = f" on {compared(case)}" if case.coverage.total else ""
    counts = {
        "module": case.coverage.modules,
        "probe": sum(p.status == "pass" for p in case.probes),
    }
    parts = [plural(count, noun) for noun, count in counts.items() if count]
    text += "".join(f"{' and' if part == parts[-1] else ','} {part}" for part in parts)
    left = [*case.coverage.not_checked, *case.coverage.unchecked]
    more = f" and {len(left) - _LISTED} more" if left[_LISTED:] else ""
    return f"{text} (not checked: {', '.join(left[:_LISTED])}{more})" if left else text


def _pass_details(case: CaseReport) -> str:
    text = what_passed(case)
    if case.coverage.margin is not None:
        text += f", at most {times(case.coverage.margin)} of the limit"
    for finding in case.findings:
        if finding.check in ("memory", "speed", "decode"):
            text += f"; {finding.message.rstrip('.')}"
    for each in case.accepted:
        if each.status == "not_needed":
            text += f"; the accepted difference at {each.difference.place} is no longer needed"
    return text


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
    margins = [case.coverage.margin for case in cases if case.coverage.margin is not None]
    closest = f", at most {times(max(margins))} of the limit" if margins else ""
    partly = sum(bool(case.coverage.unchecked or case.coverage.not_checked) for case in cases)
    left = f"; {partly} left something unchecked" if partly else ""
    accepting = sum(any(each.status == "accepted" for each in case.accepted) for case in cases)
    accepted = f", {accepting:,} with an accepted difference" if accepting else ""
    return f"All {len(cases):,} cases pass{accepted}{closest}{left}."
