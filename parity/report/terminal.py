"""The terminal report: 80 columns, a few lines for a pass and about one screen for a failure."""

import math
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TextIO

from parity.report.advice import next_step
from parity.report.base import Verdict
from parity.report.diagnosis import Diagnosis
from parity.report.figures import digits_to_tell_apart, listed, plural, sentence, times
from parity.report.reach import also_tried, found_with, left_out
from parity.report.schema import CaseReport, Report
from parity.report.tensors import TensorRow

_WIDTH, _TABLE_ROWS, _FINDINGS = 80, 3, 8
_COLOURS = {"PASS": "green", "FAIL": "red", "ERROR": "magenta", "INCONCLUSIVE": "yellow"}
_SUFFIXES = {"input_grad": " (grad)", "param_grad": " (grad)", "output": "", "loss": ""}


def render_text(report: Report) -> str:
    lines = list(_headline(report))
    shown = [case for case in report.cases if case.verdict != Verdict.PASS]
    if shown:
        first = next(case for case in shown if case.verdict == report.verdict)
        lines += [*_sides(first), *_case(first)]
        if len(report.cases) > 1:
            lines += ["", *_findings(report, shown)]
        lines += _next(first)
    else:
        lines += _pass_details(report)
    lines += _speed_ups(report)
    # Names and messages come from users, so replace control characters such as escape codes.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))


def render_case(case: CaseReport) -> str:
    """The text that a job of only this case would print."""
    return render_text(Report(verdict=case.verdict, summary=case.summary, spec={}, cases=[case]))


def print_report(report: Report, file: TextIO | None = None) -> None:
    """In colour on a terminal, unless `NO_COLOR` is set."""
    from rich.console import Console
    from rich.text import Text

    text = Text(render_text(report))
    for word, colour in _COLOURS.items():
        text.highlight_regex(rf"\b{word}\b", f"bold {colour}")
    Console(file=file or sys.stdout, highlight=False).print(text, soft_wrap=True)


def _wrapped(lead: str, text: str, indent: int | None = None) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * (len(lead) if indent is None else indent),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _field(label: str, text: str) -> list[str]:
    return _wrapped(f"  {label:<16}", text)


def _headline(report: Report) -> Iterator[str]:
    text = report.summary
    if len(report.cases) == 1:
        case = report.cases[0]
        text = case.summary if case.name == case.reference.name else f"{case.name}: {case.summary}"
    yield from _wrapped(f"{report.verdict.upper()}  ", text, 6)


def _next(case: CaseReport) -> Iterator[str]:
    steps = [next_step(case)]
    if case.verdict == Verdict.FAIL and case.model != "compare":
        steps.append("`parity repro SPEC` writes a script that shows the failure.")
    if case.difference:
        steps.append("If the difference is intended, see `parity accept --help`.")
    if any(steps):
        yield ""
        yield from _wrapped("Next  ", " ".join(filter(None, steps)))


def _pass_details(report: Report) -> Iterator[str]:
    for case in report.cases[:1] if len(report.cases) == 1 else ():
        tried = f"Also tried {also_tried(case)}." if also_tried(case) else ""
        yield from _wrapped(" " * 6, tried or "Only the given inputs were tried.")
        for finding in case.findings:
            if finding.message[1:] not in case.summary:
                yield from _wrapped(" " * 6, finding.message)
        yield from _wrapped("      Settings that differ: ", _setup_difference(case), 6)
        for label, text in _dump(case):
            yield from _wrapped(f"      {label}: ", text)
    noted: dict[str, list[str]] = defaultdict(list)
    for case in report.cases:
        for note in _caveats(case):
            noted[note].append(case.name)
    for note, names in list(noted.items())[:_FINDINGS]:
        others = f" and {len(names) - 1} more" if names[1:] else ""
        whose = "" if len(names) == len(report.cases) else f"In {names[0]}{others}: "
        yield from _wrapped(" " * 6, whose + note)


def _caveats(case: CaseReport) -> Iterator[str]:
    for what, why in left_out(case):
        if not any(why in note for note in case.notes):
            yield f"Not checked: {what}. {sentence(textwrap.shorten(why, 400, placeholder=' etc'))}"
    if (branches := case.coverage.branches) and branches.missed:
        yield f"No input took these branches of the reference: {listed(branches.missed, 3)}."
    yield from case.notes


def _dump(case: CaseReport) -> list[tuple[str, str]]:
    if case.dump is None:
        return []
    modules = [name for stretch in case.dump.uncovered for name in stretch.modules if name]
    return [("Unpaired", listed(case.dump.unpaired, 3)), ("Not in the dump", listed(modules, 3))]


def _speed_ups(report: Report) -> Iterator[str]:
    """For a job of several timed cases, each verdict with its speed-up."""
    if report.cases[1:] and any(case.speed for case in report.cases):
        yield f"\n  {'case':<52} {'verdict':<12} {'speed-up':>8}"
        for case in report.cases:
            speed_up = f"{case.speed.speedup:.2f}" if case.speed else "-"
            yield f"  {_short(case.name, 52):<52} {case.verdict.upper():<12} {speed_up:>8}"


def _sides(case: CaseReport) -> list[str]:
    reference, candidate = (
        " ".join(
            filter(
                None, (f"{role} ", side.name.removeprefix(f"the {role}"), side.dtype, side.device)
            )
        )
        for role, side in (("reference", case.reference), ("candidate", case.candidate))
    )
    together = _wrapped(" " * 6, f"{reference}      {candidate}")
    return (
        [*_wrapped(" " * 6, reference), *_wrapped(" " * 6, candidate)] if together[1:] else together
    )


def _table(case: CaseReport) -> Iterator[str]:
    rows = case.failures or [row for row in case.tensors if row.verdict != Verdict.PASS]
    if not rows:
        return
    yield ""
    yield f"  {'tensor':<33} {'max abs':>8} {'error':>8} {'limit':>8} {'x limit':>7}  question"
    for row in rows[:_TABLE_ROWS]:
        name = row.name + _SUFFIXES.get(row.kind, f" ({row.kind})")
        name += f", {row.probe}" if row.probe and row.probe != rows[0].probe else ""
        figures = f"{row.max_abs:8.1e} {row.error:8.1e} {row.limit:8.1e} {times(row.ratio):>7}"
        if row.question == "structure":
            figures = f"{'-':>8} {'-':>8} {'-':>8} {'-':>7}"
        yield f"  {_short(name, 33):<33} {figures}  {row.question}"
    if len(rows) > _TABLE_ROWS:
        yield f"  and {len(rows) - _TABLE_ROWS} more"


def _worst_element(row: TensorRow) -> list[str]:
    if row.worst is None:
        return []
    reference, candidate = row.worst.reference, row.worst.candidate
    digits = digits_to_tell_apart(reference, candidate, 4) + 1
    values = f"reference {reference:.{digits}g}   candidate {candidate:.{digits}g}"
    return _field("Worst element", f"{row.name}{row.worst.index or ''}   {values}")


def _setup_difference(case: CaseReport) -> str:
    reference, candidate = case.reference.settings, case.candidate.settings
    return "; ".join(
        f"{key.partition('.')[2] or key} "
        f"{reference.get(key, 'unset')} -> {candidate.get(key, 'unset')}"
        for key in {**reference, **candidate}
        if reference.get(key) != candidate.get(key) and not key.startswith("options.")
    )


def _location(diagnosis: Diagnosis) -> Iterator[str]:
    stage = {"backward": ", in backward", "no_grad": ", under no_grad"}.get(diagnosis.stage or "")
    place = f"at {diagnosis.module}" if diagnosis.module else "in the top module's own code"
    yield ""
    yield from _wrapped("", f"Starts {place}{stage or ''}")
    calls = [call for call in diagnosis.modules if call.stage == diagnosis.stage and call.name]
    at = next((i for i, call in enumerate(calls) if call.name == diagnosis.module), None)
    if at is None:
        return
    yield f"  {'module':<42} {'rel. error':>10} {'x limit':>8}"
    for index in range(max(at - 1, 0), min(at + 2, len(calls))):
        call = calls[index]
        later = "adds its own" if (call.own_ratio or 0) > 1 else "runs later"
        mark = "<- first" if index == at else later if call.ratio > 1 else "ok"
        # It is not measured where the candidate runs in another process.
        relative = (
            "-" if math.isnan(call.relative) and call.ratio < math.inf else f"{call.relative:.1e}"
        )
        yield f"  {_short(call.name, 42):<42} {relative:>10} {times(call.ratio):>8}  {mark}"


def _short(name: str, width: int) -> str:
    return name if len(name) <= width else f"...{name[3 - width :]}"


def _case(case: CaseReport) -> Iterator[str]:
    diagnosis = case.diagnosis
    # A function has no modules, so there is only one place for it to start.
    if diagnosis and diagnosis.module is not None and (diagnosis.module or diagnosis.modules[1:]):
        yield from _location(diagnosis)
    yield from _table(case)
    fields = _worst_element(case.failures[0]) if case.failures else []
    if diagnosis:
        fields += _field("Where" if diagnosis.place else "Error is", diagnosis.pattern or "")
        if tokens := diagnosis.tokens:
            places = f"{tokens.top_token_differs} of {tokens.positions} positions"
            effect = f"the top token differs at {places}"
            fields += _field("Effect", f"{effect}; KL divergence up to {tokens.max_kl:.1e}")
        fields += _field("Smallest case", diagnosis.smallest.trigger if diagnosis.smallest else "")
        fields += _field("Cause", diagnosis.cause or "")
    for probe in found_with(case):
        fields += _field("Found with", f"{probe.detail} (the probe {probe.name})")
    fields += [line for label, text in _dump(case) for line in _field(label, text)]
    fields += _field("Settings", _setup_difference(case))
    for finding in case.findings:
        if finding.message not in case.summary:
            fields += _field(finding.check.capitalize(), finding.message)
    for note in (*(diagnosis.notes if diagnosis else ()), *case.notes):
        fields += _field("Note", note)
    if case.error and case.error.traceback:
        fields += [f"  {line}"[:_WIDTH] for line in case.error.traceback.splitlines()[-6:]]
    if fields:
        yield from ("", *fields)
    if case.coverage.total:
        skipped = case.coverage.total - case.coverage.compared
        yield ""
        yield (
            f"Compared {case.coverage.compared} of {plural(case.coverage.total, 'tensor')}; "
            f"{skipped or 'none'} skipped."
        )


def _findings(report: Report, cases: list[CaseReport]) -> Iterator[str]:
    """Cases that fail at the same module are one finding."""
    groups: dict[tuple[str, str], list[CaseReport]] = defaultdict(list)
    for case in cases:
        module = case.diagnosis.module if case.diagnosis else None
        groups[case.verdict, f"at {module}" if module else case.summary].append(case)
    for (verdict, text), members in list(groups.items())[:_FINDINGS]:
        more = f" and {plural(len(members) - 1, 'more case')}" if members[1:] else ""
        yield from _wrapped(f"{verdict.upper()}  ", f"{members[0].name}{more}: {text}", 6)
    if len(groups) > _FINDINGS:
        yield f"and {plural(len(groups) - _FINDINGS, 'more finding')}; --json has them all"
    counts = Counter(case.verdict for case in report.cases)
    yield " | ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
