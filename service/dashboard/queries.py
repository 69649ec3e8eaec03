"""Database queries that only the dashboard needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from parity.report.base import Part, Verdict
from parity.report.measurements import Memory, Speed
from parity.report.schema import Environment

from ..jobs.baseline import compare_with_baseline
from ..jobs.queries import SEARCHED, job_number, list_jobs
from ..store.database import Database
from ..store.records import Job
from ..store.tables import cases, documents, jobs

Conditions = list[sa.ColumnElement[bool]]
# Below every database's limit on the values in one statement.
_FEW_MATCHES = 900


class Measurements(Part, extra="ignore"):
    """The part of a case that a table of cases shows."""

    memory: Memory | None = None
    speed: Speed | None = None


@dataclass(frozen=True)
class FailureStreak:
    """A run of consecutive failures of one spec."""

    last_pass: Job | None
    first_fail: Job
    fixed_by: Job | None


@dataclass(frozen=True)
class Novelty:
    label: str | None
    #: The number of the job that it is compared with.
    baseline: int


def _first(connection: sa.Connection, where: Conditions, newest: bool = True) -> Job | None:
    return next(iter(list_jobs(connection, where, 1, newest_first=newest)), None)


def with_status(status: str | None) -> Conditions:
    if status is None:
        return []
    return [jobs.c["verdict" if status in tuple(Verdict) else "state"] == status]


def matching(connection: sa.Connection, text: str | None) -> Conditions:
    """Jobs that have every word of `text`; `#12` is a job's number."""
    found: Conditions = []
    for word in (text or "").split():
        if word.startswith("#") and (number := job_number(word[1:])) is not None:
            found.append(jobs.c.number == number)
            continue
        # SQLite's LIKE already ignores case, and is several times as fast without lower().
        plain = connection.dialect.name == "sqlite"
        tests = (jobs.c[key].contains if plain else jobs.c[key].icontains for key in SEARCHED)
        found.append(sa.or_(*(test(word, autoescape=True) for test in tests)))
    return found


def narrow_to_numbers(connection: sa.Connection, where: Conditions) -> Conditions:
    """If few jobs match, select them by number, so that the table is scanned only once."""
    newest = sa.select(jobs.c.number).where(*where).order_by(jobs.c.number.desc())
    numbers = connection.scalars(newest.limit(_FEW_MATCHES)).all()
    return where if len(numbers) == _FEW_MATCHES else [jobs.c.number.in_(numbers)]


def has_jobs(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(jobs.c.number).limit(1)) is not None


def measurements(
    connection: sa.Connection, job_id: str, indices: Sequence[int]
) -> dict[int, Measurements]:
    wanted = (cases.c.job_id == job_id, cases.c.index.in_(indices))
    rows = connection.execute(sa.select(cases.c.index, cases.c.outline).where(*wanted))
    return {index: Measurements.model_validate_json(outline) for index, outline in rows}


def setup_of(connection: sa.Connection, job_id: str) -> tuple[object, Environment]:
    """The resolved spec and the environment, as far as they are known yet."""
    query = sa.select(documents.c.resolved, documents.c.environment)
    spec, environment = connection.execute(query.where(documents.c.job_id == job_id)).one()
    return spec or {}, Environment.model_validate_json(environment or "{}")


def latest_of_each_spec(
    connection: sa.Connection, where: Conditions, limit: int, before: int | None
) -> list[Job]:
    """The newest job of each history, if that job meets `where`."""
    each = jobs.alias("each")
    newest = sa.select(sa.func.max(each.c.number)).group_by(each.c.history_key)
    return list_jobs(connection, [*where, jobs.c.number.in_(newest)], limit, before)


def novelties(database: Database, listed: Iterable[Job]) -> dict[str, Novelty | None]:
    """Whether each failed job's failure is new."""
    return {job.id: _novelty(database, job.id) for job in listed if job.verdict == Verdict.FAIL}


# Cached: the answer is fixed once a job ends, and computing it reads every case of two jobs.
@lru_cache(maxsize=10_000)
def _novelty(database: Database, job_id: str) -> Novelty | None:
    with database.read() as connection:
        job = _first(connection, [jobs.c.id == job_id])
        comparison = compare_with_baseline(connection, job) if job else None
    return Novelty(comparison.label, comparison.baseline.number) if comparison else None


def recent_runs(connection: sa.Connection, key: str, limit: int) -> list[Any]:
    """The id, number and status of a spec's latest runs, oldest first."""
    status = sa.func.coalesce(jobs.c.verdict, jobs.c.state).label("status")
    query = sa.select(jobs.c.id, jobs.c.number, status).where(jobs.c.history_key == key)
    return list(connection.execute(query.order_by(jobs.c.number.desc()).limit(limit)))[::-1]


def latest_streak(connection: sa.Connection, where: Conditions) -> FailureStreak | None:
    """Runs with an error or an inconclusive verdict neither start a streak nor end one."""
    passed, failed = ([*where, jobs.c.verdict == v] for v in (Verdict.PASS, Verdict.FAIL))
    if (last_fail := _first(connection, failed)) is None:
        return None
    last_pass = _first(connection, [*passed, jobs.c.number < last_fail.number])
    since = [jobs.c.number > last_pass.number] if last_pass else []
    return FailureStreak(
        last_pass=last_pass,
        first_fail=_first(connection, [*failed, *since], newest=False) or last_fail,
        fixed_by=_first(connection, [*passed, jobs.c.number > last_fail.number], newest=False),
    )
