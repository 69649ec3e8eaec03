"""Pairs the cases of two jobs, and says how each changed."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import CaseRow, Job, State, by_name
from ..store.tables import cases, documents
from .queries import list_cases

#: How a case can change from one job to another, the most pressing first.
CHANGES = (
    "new failure",
    "worse",
    "changed",
    "known failure",
    "no longer checked",
    "accepted",
    "fixed",
    "added",
    "removed",
    "not run",
    "unchanged",
)
# Other rounding moves an error by up to about twice. One this many times as large is another fault.
_GROWN = 4


@dataclass(frozen=True)
class CaseChange:
    kind: str
    before: CaseRow | None
    after: CaseRow | None


def _outlines(connection: sa.Connection, job: Job, wanted: Collection[int]) -> dict[int, Any]:
    """Parsed only where they are needed, since a sweep has thousands."""
    query = sa.select(cases.c.index, cases.c.outline).where(cases.c.job_id == job.id)
    rows = connection.execute(query).all() if wanted else []
    return {index: json.loads(outline) for index, outline in rows if index in wanted}


def _identity(row: CaseRow, outline: Any) -> str:
    """What stays the same when other candidates or specs come and go, as its name does not."""
    sweep = {k: v for k, v in row.parameters.items() if k not in ("candidate", "spec")}
    sides = [
        [outline[role][k] for k in ("name", "settings")] for role in ("reference", "candidate")
    ]
    title = row.name.rpartition(" [")[0] if row.parameters else row.name
    return json.dumps([title, outline["model"], sweep, sides], sort_keys=True)


def case_changes(connection: sa.Connection, earlier: Job, later: Job) -> list[CaseChange]:
    """In the order of the later job's cases."""
    old, new = (by_name(list_cases(connection, job.id)) for job in (earlier, later))
    if earlier.cases_total == later.cases_total == len(old) == len(new) == 1:
        old = dict.fromkeys(new, next(iter(old.values())))
    open_keys = old.keys() ^ new.keys()
    if earlier.model != later.model or "," in later.model:  # One name may stand for two models.
        both = old.keys() & new.keys()
        open_keys |= {key for key in both if {old[key].verdict, new[key].verdict} != {Verdict.PASS}}
    was, now = (
        _outlines(connection, job, {row.index for key, row in rows.items() if key in open_keys})
        for job, rows in ((earlier, old), (later, new))
    )
    left = {key: row for key, row in old.items() if key not in new}
    renamed = {_identity(row, was[row.index]): key for key, row in left.items()}
    changes = []
    for key, after in new.items():
        before = old.get(key)
        if before is None and (found := renamed.pop(_identity(after, now[after.index]), None)):
            before = left.pop(found)
        if before and key in open_keys and was[before.index]["model"] != now[after.index]["model"]:
            changes.append(CaseChange("removed", before, None))
            before = None
        changes.append(CaseChange(_kind(before, after, earlier), before, after))
    changes = _only_really_fixed(connection, earlier, later, changes)
    gone = "removed" if later.state == State.DONE else "not run"
    return changes + [CaseChange(gone, row, None) for row in left.values()]


def _only_really_fixed(
    connection: sa.Connection, earlier: Job, later: Job, changes: list[CaseChange]
) -> list[CaseChange]:
    """A case also passes once its difference is accepted, or is no longer looked for."""
    fixed = {
        at: (each.before.index, each.after.index)
        for at, each in enumerate(changes)
        if each.kind == "fixed" and each.before and each.after
    }
    was = _outlines(connection, earlier, {before for before, _ in fixed.values()})
    now = _outlines(connection, later, {after for _, after in fixed.values()})
    new_limit = bool(fixed) and _tolerances(connection, later) - _tolerances(connection, earlier)
    for at, (before, after) in fixed.items():
        if _accepted(now[after]) - _accepted(was[before]):
            changes[at] = replace(changes[at], kind="accepted")
        elif new_limit or _looked_for(was[before]) - _looked_for(now[after], ran=True):
            changes[at] = replace(changes[at], kind="no longer checked")
    return changes


def _looked_for(outline: Any, *, ran: bool = False) -> set[str]:
    """Its dtype, its checks, and the probes that failed or, with `ran`, those that passed."""
    status = "pass" if ran else "fail"
    probes = (probe["name"] for probe in outline["probes"] if probe["status"] == status)
    return {outline["reference"]["dtype"], *outline["checks"], *probes}


def _accepted(outline: Any) -> set[str]:
    entries = outline.get("accepted", ())
    return {json.dumps(each["difference"]) for each in entries if each["status"] == "accepted"}


def _tolerances(connection: sa.Connection, job: Job) -> set[str]:
    """Those that its specs state."""
    specs = connection.scalar(sa.select(documents.c.specs).where(documents.c.job_id == job.id))
    stated = (spec.get("tolerance", "auto") for spec in specs or ())
    return {json.dumps(each, sort_keys=True) for each in stated if each != "auto"}


def has_grown(before: float | None, after: float | None) -> bool:
    # A failure that is not about a tensor's values has a margin below 1.
    return (after or 0) > _GROWN * max(1.0, before or math.inf)


def _kind(before: CaseRow | None, after: CaseRow, earlier: Job) -> str:
    if before is None and earlier.state != State.DONE:
        return "not run"
    if before is None:
        return "new failure" if after.verdict == Verdict.FAIL else "added"
    if after.verdict == Verdict.FAIL:
        if (before.verdict, before.module) != (after.verdict, after.module):
            return "new failure"
        return "worse" if has_grown(before.margin, after.margin) else "known failure"
    if before.verdict == Verdict.FAIL and after.verdict == Verdict.PASS:
        return "fixed"
    return "unchanged" if before.verdict == after.verdict else "changed"
