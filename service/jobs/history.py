"""A spec's runs on one branch, in the order of commits.

A commit's place is where it was first seen on its branch, so running it again does not move it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import Job
from ..store.tables import jobs
from .changes import case_changes
from .queries import Condition, get_job, select_job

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


@dataclass(frozen=True)
class FailureStreak:
    """Consecutive commits that fail."""

    last_pass: Job | None
    first_fail: Job
    fixed_by: Job | None
    #: That run passes only because it leaves out the cases that failed.
    only_dropped: bool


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
    columns = (jobs.c[name] for name in ("number", "id", "state", "verdict", "model", "candidate"))
    query = sa.select(_PLACE.label("place"), *columns).where(*where)
    return sorted(connection.execute(query.order_by(jobs.c.number.desc()).limit(limit)), key=tuple)


def latest_result(
    connection: sa.Connection, where: Sequence[Condition], up_to: Job | None = None
) -> Job | None:
    """The last finished run of the newest commit; with `up_to`, of none newer than its own."""
    runs = in_order(connection, [*where, jobs.c.verdict.is_not(None)], _RECENT)
    if up_to is not None:
        last = connection.scalar(sa.select(_PLACE).where(jobs.c.id == up_to.id))
        runs = [run for run in runs if run.place <= last]
    return select_job(connection, jobs.c.id == runs[-1].id) if runs else None


def standing(connection: sa.Connection, newest: Job) -> Job:
    """The run that says how a spec stands: its main branch's, unless that passes and the branch of
    its `newest` run does not."""
    key = newest.history_key
    branches = dict.fromkeys((main_branch(connection, key), newest.branch))
    results = [job for b in branches if (job := latest_result(connection, on_branch(key, b)))]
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

    def job(at: int) -> Job:
        return get_job(connection, commits[at].id)

    ended_by = job(last + 1) if commits[last + 1 :] else None
    changes = case_changes(connection, job(last), ended_by) if ended_by else []
    return FailureStreak(
        last_pass=job(first - 1) if first else None,
        first_fail=job(first),
        fixed_by=ended_by,
        only_dropped=bool(changes) and not any(change.kind == "fixed" for change in changes),
    )
