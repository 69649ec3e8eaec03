"""How each spec stands. It is stored, so that a list of specs costs only what it shows.

A change only notes which specs it touches. They are worked out after it has committed, one process
at a time, so two jobs that end at once cannot each miss the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from parity.report.base import Verdict, worst
from parity.spec.schema import MAX_CASES

from ...store.database import Database
from ...store.records import State
from ...store.tables import jobs, results, spec_runs, stale_standings, standings
from .branch import RUNS, Branch, Commit, Run, in_order, main_branch, on_branch, read_runs
from .failures import Cases, Failure
from .graph import Graph
from .index import HISTORY_LOCK
from .parents import repository_key

# Specs in one transaction: about a tenth of a second of work.
_AT_ONCE = 30


@dataclass(frozen=True)
class Standing:
    #: None while no run has ended with one.
    verdict: str | None
    #: The run that shows it.
    run: Run
    #: Why it is inconclusive though its runs are not.
    doubt: str | None = None
    #: The most pressing first.
    failures: Sequence[Failure] = ()
    #: Whether its failures were followed back to the branch's first run.
    is_whole: bool = True


def read_branch(connection: sa.Connection, key: str, name: str | None) -> Branch:
    where = [spec_runs.c.history_key == key, on_branch(name)]
    return in_order(connection, read_runs(connection, where, RUNS))


def standing_on(connection: sa.Connection, key: str, branch: Branch) -> Standing:
    """`branch` has a run."""
    commits, runs = branch.current(), {run.number: run for run in branch.runs}
    cases = Cases(connection, results.c.history_key == key, branch, commits)
    failures = sorted(cases.failures(), key=_pressing)
    worst_failure = next(iter(failures), None)
    rest = failures, cases.is_whole and len(branch.runs) < RUNS
    if worst_failure and worst_failure.ending is None:
        return Standing(Verdict.FAIL, runs[worst_failure.last.result.number], None, *rest)
    done = [c for c in commits if any(run.state == State.DONE for run in c.runs)]
    verdict, run = _verdict_on(cases, done[-1]) if done else (None, branch.runs[-1])
    if worst_failure and not worst_failure.is_mended and verdict in (Verdict.PASS, None):
        return Standing(Verdict.INCONCLUSIVE, run, worst_failure.ending, *rest)
    return Standing(verdict, run, None, *rest)


def _pressing(failure: Failure) -> tuple[int, ...]:
    """Those that stand, the oldest first; then those in doubt; then the one that ended last."""
    start = failure.first.commit.ancestors.bit_count()
    return failure.ending is not None, failure.is_mended, -(failure.ended_by or 0), start


def verdict_on(connection: sa.Connection, key: str, runs: Sequence[Run]) -> tuple[str | None, Run]:
    """A spec's verdict by its `runs` on one commit, and the run that shows it."""
    decided = [run for run in runs if run.verdict]
    if len({run.verdict for run in decided}) < 2:
        run = max(decided or runs)
        return run.verdict, run
    # Some may have written its hash shorter.
    branch = Branch((run._replace(commit=runs[0].commit) for run in runs), Graph({}))
    cases = Cases(connection, results.c.history_key == key, branch, branch.commits)
    return _verdict_on(cases, branch.commits[0])


def _verdict_on(cases: Cases, commit: Commit) -> tuple[str | None, Run]:
    if found := cases.not_passing(commit):
        verdict = worst(Verdict(each.verdict) for each in found)
        number = max(each.number for each in found if each.verdict == verdict)
        return verdict, next(run for run in commit.runs if run.number == number)
    decided = [run for run in commit.runs if run.verdict]
    run = next((run for run in reversed(decided) if run.verdict == Verdict.PASS), decided[-1])
    return run.verdict, run


def refresh(database: Database) -> bool:
    """Works out some of the standings that are out of date. Returns whether there were any."""
    oldest = sa.select(stale_standings.c.history_key).order_by(stale_standings.c.id)
    with database.read() as connection:
        if connection.scalar(oldest.limit(1)) is None:
            return False
    with database.write(HISTORY_LOCK) as connection:
        for key in set(connection.scalars(oldest.limit(_AT_ONCE))):
            # First, so that a change which this does not see stays noted.
            noted = stale_standings.delete().where(stale_standings.c.history_key == key)
            revision = max(connection.scalars(noted.returning(stale_standings.c.id)))
            connection.execute(standings.delete().where(standings.c.history_key == key))
            if row := _row(connection, key):
                connection.execute(standings.insert(), row | {"revision": revision})
    return True


def note_change(connection: sa.Connection, key: str) -> None:
    connection.execute(stale_standings.insert(), {"history_key": key})


def note_deleted_jobs(connection: sa.Connection) -> None:
    gone = ~sa.exists().where(jobs.c.number == standings.c.number)
    affected = sa.select(standings.c.history_key).where(gone | ~standings.c.always_passed)
    connection.execute(stale_standings.insert().from_select(["history_key"], affected))


def _row(connection: sa.Connection, key: str) -> dict[str, Any] | None:
    """A spec stands as on its main branch, unless that passes and its newest run's does not."""
    spec = spec_runs.c.history_key == key
    query = spec_runs.select().where(spec).order_by(spec_runs.c.number.desc()).limit(1)
    if (newest := connection.execute(query).first()) is None:
        return None
    names = dict.fromkeys((main_branch(connection, spec), newest.branch or None))
    branches = [read_branch(connection, key, name) for name in names]
    found = [standing_on(connection, key, branch) for branch in branches]
    standing = min(found, key=lambda each: (each.verdict is None, each.verdict == Verdict.PASS))
    verdicts = {run.verdict for branch in branches for run in branch.runs}
    return {
        "history_key": key,
        "place": (newest.number + 1) * MAX_CASES - newest.position,
        "repository": repository_key(standing.run.repository),
        "number": standing.run.number,
        "verdict": standing.verdict,
        "doubt": standing.doubt,
        "troubled": standing.verdict not in (Verdict.PASS, None),
        "always_passed": verdicts <= {Verdict.PASS, None},
    }
