"""A spec's runs on one branch, in the order of commits.

A commit's place is where it was first seen on its branch, so running it again does not move it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import Job, State
from ..store.tables import cases, jobs
from .changes import CaseChange, case_changes, has_grown
from .queries import Condition, get_job, list_jobs, select_job

_MAIN_NAMES = ("main", "master")
# Enough runs to see a spec's usual branch; and to reach past a bisection's reruns of old commits.
_RECENT = 40
#: How far back a series of failures is followed.
_STREAK_RUNS = 2000

_other = jobs.alias("other")
_first_seen = sa.select(sa.func.min(_other.c.number)).where(
    _other.c.commit == jobs.c.commit,
    # Through a function, or SQLite would scan the whole branch and not the commit's few jobs.
    *(
        sa.func.coalesce(_other.c[name], "") == sa.func.coalesce(jobs.c[name], "")
        for name in ("repository", "branch")
    ),
)
_PLACE = sa.func.coalesce(_first_seen.scalar_subquery(), jobs.c.number)
CANCELLED_AFTER_FAILING = sa.and_(
    jobs.c.state == State.CANCELLED,
    sa.exists().where(cases.c.job_id == jobs.c.id, cases.c.verdict == Verdict.FAIL),
)


@dataclass(frozen=True)
class FailureStreak:
    """Consecutive commits that fail."""

    last_pass: Job | None
    first_fail: Job
    #: The first run with the fault that it ends with: at the same module, and about as large.
    last_fault: Job
    ended_by: Job | None
    #: How that run came to pass.
    ending: Literal["fixed", "accepted", "no longer checked"] | None


def on_branch(key: str, branch: str | None) -> list[Condition]:
    return [jobs.c.history_key == key, jobs.c.branch.is_not_distinct_from(branch)]


def main_branch(connection: sa.Connection, key: str) -> str | None:
    """Its repository's default branch; else main or master; else the one with most runs."""
    query = sa.select(jobs.c.branch, jobs.c.source).where(jobs.c.history_key == key)
    newest = query.order_by(jobs.c.number.desc()).limit(_RECENT)
    rows = connection.execute(newest.where(jobs.c.pull_request.is_(None))).all()
    branches = [row.branch for row in rows or connection.execute(newest)]
    defaults = [row.source["base_branch"] for row in rows[:1] if row.source]
    named = (name for name in (*defaults, *_MAIN_NAMES) if name in branches)
    return next(named, None) or max(dict.fromkeys(branches), key=branches.count, default=None)


def in_order(connection: sa.Connection, where: Sequence[Condition], limit: int) -> list[Any]:
    """The latest runs, by their commit's `place` and then their number."""
    names = "number", "id", "state", "verdict", "model", "candidate", "module", "margin"
    columns = (jobs.c[name] for name in names)
    query = sa.select(_PLACE.label("place"), *columns).where(*where)
    return sorted(connection.execute(query.order_by(jobs.c.number.desc()).limit(limit)), key=tuple)


def latest_result(
    connection: sa.Connection, where: Sequence[Condition], up_to: Job | None = None
) -> Job | None:
    """The last finished run of the newest commit; with `up_to`, of none newer than its own."""
    runs = in_order(connection, [*where, jobs.c.verdict.is_not(None)], _RECENT)
    if up_to is not None:
        last = _place(connection, up_to)
        runs = [run for run in runs if run.place <= last]
    return select_job(connection, jobs.c.id == runs[-1].id) if runs else None


def latest_evidence(connection: sa.Connection, where: Sequence[Condition]) -> Job | None:
    """`latest_result`, unless that passes and a later run found failures and was cancelled."""
    result = latest_result(connection, where)
    if result and result.verdict != Verdict.PASS:
        return result
    later = jobs.c.number > (result.number if result else 0)
    for job in list_jobs(connection, [*where, later, CANCELLED_AFTER_FAILING], 1):
        if not result or _place(connection, job) >= _place(connection, result):
            return job
    return result


def _place(connection: sa.Connection, job: Job) -> int:
    place: int = connection.execute(sa.select(_PLACE).where(jobs.c.id == job.id)).scalar_one()
    return place


def standing(connection: sa.Connection, newest: Job) -> Job:
    """The run that says how a spec stands: its main branch's, unless that passes and the branch of
    its `newest` run does not."""
    key = newest.history_key
    branches = dict.fromkeys((main_branch(connection, key), newest.branch))
    results = [job for b in branches if (job := latest_evidence(connection, on_branch(key, b)))]
    return min(results, key=lambda job: job.verdict == Verdict.PASS, default=newest)


def deciding_run(runs: Iterable[Any]) -> Any:
    """Of one commit's finished runs, oldest first: the first to give the verdict that stands. A
    rerun may overturn a failure; a run of another model or candidate does not."""
    stands: dict[tuple[str, str], Any] = {}
    for run in runs:
        key = run.model, run.candidate
        if key not in stands or stands[key].verdict != run.verdict:
            stands[key] = run
    return max(stands.values(), key=lambda run: (run.verdict == Verdict.FAIL, run.number))


def latest_streak(connection: sa.Connection, where: Sequence[Condition]) -> FailureStreak | None:
    """Errors and inconclusive runs neither start a streak nor end one."""
    decided = jobs.c.verdict.in_((Verdict.PASS, Verdict.FAIL))
    runs = in_order(connection, [*where, decided], _STREAK_RUNS)
    commits = [deciding_run(each) for _, each in groupby(runs, lambda run: run.place)]
    failing = [at for at, run in enumerate(commits) if run.verdict == Verdict.FAIL]
    if not failing:
        return None
    first = last = failing[-1]
    while first and commits[first - 1].verdict == Verdict.FAIL:
        first -= 1
    same = last
    while same > first and _is_same_fault(commits[same - 1], commits[same]):
        same -= 1

    def job(at: int) -> Job:
        return get_job(connection, commits[at].id)

    ended_by = job(last + 1) if commits[last + 1 :] else None
    changes = case_changes(connection, job(last), ended_by) if ended_by else []
    return FailureStreak(
        last_pass=job(first - 1) if first else None,
        first_fail=job(first),
        last_fault=job(same),
        ended_by=ended_by,
        ending=_ending(changes) if ended_by else None,
    )


def _is_same_fault(earlier: Any, later: Any) -> bool:
    return earlier.module == later.module and not has_grown(earlier.margin, later.margin)


def _ending(changes: Sequence[CaseChange]) -> Literal["fixed", "accepted", "no longer checked"]:
    """By the least that can be said of any case that had failed."""
    kinds = {each.kind for each in changes if each.before and each.before.verdict == Verdict.FAIL}
    if kinds - {"fixed", "accepted"}:
        return "no longer checked"
    return "accepted" if "accepted" in kinds else "fixed"
