"""A spec's runs on one branch, in the order of commits.

A commit's place is where it was first seen on its branch, so running it again does not move it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import Job
from ..store.tables import jobs
from .queries import Condition, list_jobs, select_job

_MAIN_NAMES = ("main", "master")
# Enough runs to see a spec's usual branch; and to reach past a bisection's reruns of old commits.
_RECENT = 100
#: How far back a series of failures is followed.
_STREAK_RUNS = 2000

_other = jobs.alias("other")
_first_seen = sa.select(sa.func.min(_other.c.number)).where(
    _other.c.commit == jobs.c.commit,
    _other.c.repository.is_not_distinct_from(jobs.c.repository),
    _other.c.branch.is_not_distinct_from(jobs.c.branch),
)
_PLACE = sa.func.coalesce(_first_seen.scalar_subquery(), jobs.c.number)


@dataclass(frozen=True)
class FailureStreak:
    """Consecutive commits that fail."""

    last_pass: Job | None
    first_fail: Job
    fixed_by: Job | None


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


def _in_order(
    connection: sa.Connection, where: Sequence[Condition], limit: int
) -> list[tuple[int, int, str]]:
    """The latest runs that have a verdict, each as its commit's place, its number and that."""
    query = sa.select(_PLACE, jobs.c.number, jobs.c.verdict)
    query = query.where(*where, jobs.c.verdict.is_not(None))
    rows = connection.execute(query.order_by(jobs.c.number.desc()).limit(limit))
    return sorted((place, number, verdict) for place, number, verdict in rows)


def _numbered(connection: sa.Connection, number: int | None) -> Job | None:
    return None if number is None else select_job(connection, jobs.c.number == number)


def latest_result(
    connection: sa.Connection, where: Sequence[Condition], up_to: Job | None = None
) -> Job | None:
    """The last finished run of the newest commit; with `up_to`, of none newer than its own."""
    runs = _in_order(connection, where, _RECENT)
    if up_to is not None:
        last = connection.scalar(sa.select(_PLACE).where(jobs.c.id == up_to.id))
        runs = [run for run in runs if run[0] <= last]
    return _numbered(connection, runs[-1][1] if runs else None)


def standing(connection: sa.Connection, newest: Job) -> Job:
    """The run that says how a spec stands: its main branch's, unless that passes and the branch of
    its `newest` run does not."""
    key = newest.history_key
    branches = dict.fromkeys((main_branch(connection, key), newest.branch))
    results = [job for b in branches if (job := latest_result(connection, on_branch(key, b)))]
    return min(results, key=lambda job: job.verdict == Verdict.PASS, default=newest)


def latest_streak(connection: sa.Connection, where: Sequence[Condition]) -> FailureStreak | None:
    """A commit counts by its last pass or failure. Errors neither start a streak nor end one."""
    runs = _in_order(connection, where, _STREAK_RUNS)
    decided = [run for run in runs if run[2] in (Verdict.PASS, Verdict.FAIL)]
    commits = list({place: (number, verdict) for place, number, verdict in decided}.values())
    failing = [at for at, (_, verdict) in enumerate(commits) if verdict == Verdict.FAIL]
    if not failing:
        return None
    first = last = failing[-1]
    while first and commits[first - 1][1] == Verdict.FAIL:
        first -= 1

    def run(at: int) -> Job | None:
        return _numbered(connection, commits[at][0] if 0 <= at < len(commits) else None)

    first_fail = list_jobs(connection, [jobs.c.number == commits[first][0]])[0]
    return FailureStreak(last_pass=run(first - 1), first_fail=first_fail, fixed_by=run(last + 1))
