"""The job view as one file, with no script and nothing to load."""

import base64
import hashlib

from markupsafe import Markup

from parity.report.base import Verdict
from parity.report.schema import CaseReport, Report

from ..jobs.history.results import origins
from ..jobs.planning import short_list
from ..store.columns import now
from ..store.records import Job, Tags
from .links import FileLinks
from .templating import STATIC, environment
from .views.cases import case_row, findings, headline_case, worst_first
from .views.tensors import headline_tensor, ordered

# A heat map takes up to 300 kB. These limits keep any job's file to a few MB.
_CASES, _PANELS_OF_FIRST_CASE = 12, 4


def standalone_page(report: Report, job: Job | None = None) -> str:
    """`job` is None for a report that was made without the service."""
    rows = [case_row(case) for case in report.cases]
    by_index = {case.index: case for case in report.cases}
    first = headline_case(rows)
    # Show one case of every finding before a second case of any.
    wanted = [first] if first else []
    wanted += [group.cases[0] for group in findings(rows)]
    wanted += worst_first(rows)
    shown = [by_index[index] for index in dict.fromkeys(row.index for row in wanted)][:_CASES]
    panels = {case.index: _tensors_with_panels(case, case is shown[0]) for case in shown}
    style = (STATIC / "dashboard.css").read_text(encoding="utf-8")
    page = environment().get_template("export.html")
    text = page.render(
        report=report,
        job=job,
        name=job.name if job else _name(report),
        made=job.created_at if job else now(),
        code=_code(job) if job else "",
        rows=rows,
        listed=worst_first(rows),
        measured=by_index,
        case=shown[0] if shown else None,
        shown=shown,
        panels=panels,
        links=FileLinks(panels, {(index, n) for index, each in panels.items() for n in each}),
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return text.encode(errors="replace").decode()


def _tensors_with_panels(case: CaseReport, first: bool) -> list[int]:
    """The numbers of the tensors that get a panel."""
    if (lead := headline_tensor(case)) is None or (case.verdict == Verdict.PASS and not first):
        return []
    others = [n for n, row in ordered(case.tensors) if row.detail and n != lead[0]]
    return [lead[0], *others][: _PANELS_OF_FIRST_CASE if first else 1]


def _name(report: Report) -> str:
    """As a job with these specs would be named."""
    specs = report.spec if isinstance(report.spec, list) else [report.spec]
    places = origins(specs)
    return (
        short_list(
            (places[case.index].spec.get("name") if case.index < len(places) else None)
            or case.model
            for case in report.cases
        )
        or "Report"
    )


def _code(tags: Tags) -> str:
    request = None if tags.pull_request is None else f"PR {tags.pull_request}"
    commit = tags.commit and f"commit {tags.commit}"
    return " · ".join(filter(None, (tags.repository, commit, tags.branch, request)))
