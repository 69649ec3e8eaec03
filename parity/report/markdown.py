"""A report as GitHub-flavoured Markdown, for a step summary or a comment on a pull request."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from parity.report.base import Verdict
from parity.report.figures import plural, times
from parity.report.schema import CaseReport, Report
from parity.report.terminal import render_case

_MARKS = {
    Verdict.FAIL: "❌",
    Verdict.ERROR: "⚠️",
    Verdict.INCONCLUSIVE: "❔",
    Verdict.PASS: "✅",
}
# Together these keep the text under the 65,535 characters that GitHub takes in a comment.
_ROWS, _DETAILED_CASES, _DETAIL_LENGTH, _CELL_LENGTH, _LINE_LENGTH = 30, 3, 3000, 100, 1000
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render_markdown(
    report: Report, url: str | None = None, tags: Mapping[str, object] | None = None
) -> str:
    """`url` is the job's page; `tags` say which code was tested."""
    order = list(_MARKS)
    cases = sorted(report.cases, key=lambda case: order.index(case.verdict))
    problems = [case for case in cases if case.verdict != Verdict.PASS]
    passes = cases[len(problems) :]
    blocks = [
        f"## {_MARKS[report.verdict]} parity: {report.verdict.upper()}",
        f"**Result:** {_text(report.summary, _LINE_LENGTH)}",
        " · ".join(_facts(report, url, tags or {})),
        _table(problems),
        *(_detail(case) for case in problems[:_DETAILED_CASES]),
    ]
    if problems and passes:
        blocks.append(_folded(plural(len(passes), "passing case"), _table(passes)))
    else:
        blocks.append(_table(passes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _facts(report: Report, url: str | None, tags: Mapping[str, object]) -> Iterator[str]:
    counts = Counter(case.verdict for case in report.cases)
    yield ", ".join(f"{counts[v]:,} {v}" for v in _MARKS if counts[v]) or "No case ran"
    for name, value in tags.items():
        yield _text(f"{name.replace('_', ' ')} {value}")
    if url:
        yield f"[Full report]({quote(url, safe=':/?&=%#@+')})"


def _table(cases: Sequence[CaseReport]) -> str:
    if not cases:
        return ""
    rows = [
        "| Verdict | Case | Reference → candidate | Starts at | Error / limit | Tensors |",
        "|---|---|---|---|--:|--:|",
    ]
    for case in cases[:_ROWS]:
        coverage = case.coverage
        cells = (
            f"{_MARKS[case.verdict]} {case.verdict.upper()}",
            _text(case.name),
            _text(f"{case.reference.name} → {case.candidate.name}"),
            _text((case.diagnosis and case.diagnosis.module) or ""),
            "" if coverage.margin is None else times(coverage.margin),
            f"{coverage.compared} of {coverage.total}",
        )
        rows.append(f"| {' | '.join(cells)} |")
    if len(cases) > _ROWS:
        rows += ["", f"And {plural(len(cases) - _ROWS, 'more case')}."]
    return "\n".join(rows)


def _detail(case: CaseReport) -> str:
    text = _printable(render_case(case)[:_DETAIL_LENGTH])
    # Make the fence longer than any run of backticks inside, so that the text cannot close it.
    text = re.sub("`{8,}", "`" * 7, text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _text(text: str, length: int = _CELL_LENGTH) -> str:
    """A user's text on one line, cut to `length`, with Markdown and HTML escaped."""
    line = _printable(" ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", line if len(line) <= length else f"{line[: length - 1]}…")


def _printable(text: str) -> str:
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
