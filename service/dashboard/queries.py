"""Database queries that only the dashboard needs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from parity.core.settings import DTYPES
from parity.report.base import Part, Verdict
from parity.report.measurements import Memory, Speed
from parity.report.schema import Environment

from ..jobs.history.baseline import compare_with_baseline
from ..jobs.queries import has_text, job_number, select_job
from ..store.database import Database
from ..store.records import Job
from ..store.tables import cases, documents, jobs, spec_runs, stale_standings, standings

Conditions = list[sa.ColumnElement[bool]]
# Below every database's limit on the values in one statement.
_FEW_MATCHES = 900


class Measurements(Part, extra="ignore"):
    """The part of a case that a table of cases shows."""

    memory: Memory | None = None
    speed: Speed | None = None


@dataclass(frozen=True)
class Novelty:
    label: str | None
    #: The number of the job that it is compared with.
    baseline: int


def with_status(status: str | None, stalled: Collection[str] = ()) -> Conditions:
    if status is None:
        return []
    if status == "stalled":
        return [jobs.c.id.in_(stalled)]
    has_it = jobs.c["verdict" if status in tuple(Verdict) else "state"] == status
    return [has_it, jobs.c.id.not_in(stalled)] if stalled else [has_it]


def matching(text: str | None, words: sa.ColumnElement[str] = jobs.c.words) -> Conditions:
    """Jobs that have every word of `text`; `#12` is a job's number."""
    found: Conditions = []
    for word in (text or "").split():
        if word.startswith("#") and (number := job_number(word[1:])) is not None:
            found.append(jobs.c.number == number)
            continue
        dtype = next((n for n, aliases in DTYPES.items() if word.lower() in (n, *aliases)), None)
        # A dtype as a whole word, or float16 would find bfloat16.
        trait = has_text(" " + jobs.c.traits, f" {dtype}" if dtype else word)
        found.append(has_text(words, word) | trait)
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


def spec_of(connection: sa.Connection, job_id: str) -> Any:
    """With its defaults; empty until it is known."""
    query = sa.select(documents.c.resolved).where(documents.c.job_id == job_id)
    return connection.scalar(query) or {}


def environment_of(connection: sa.Connection, job_id: str) -> Environment:
    query = sa.select(documents.c.environment).where(documents.c.job_id == job_id)
    return Environment.model_validate_json(connection.scalar(query) or "{}")


def spec_at(connection: sa.Connection, job_id: str, position: int) -> object:
    """One of a list's resolved specs."""
    query = sa.select(documents.c.resolved[position]).where(documents.c.job_id == job_id)
    return connection.scalar(query)


_SPEC_RUNS = spec_runs.join(jobs)
_DESCRIBED = (
    *(spec_runs.c[name] for name in ("name", "model", "reference", "candidate", "branch")),
    *(spec_runs.c.margin, jobs.c.repository, jobs.c.traits, jobs.c.state, jobs.c.created_at),
)


def list_specs(
    connection: sa.Connection, text: str | None, before: int | None, limit: int, *, failing: bool
) -> Sequence[Any]:
    """The latest first, each with the run that shows how it stands."""
    same = (spec_runs.c[name] == standings.c[name] for name in ("history_key", "number"))
    query = sa.select(
        *standings.c["history_key", "place", "number", "verdict", "doubt", "troubled"]
    )
    query = query.add_columns(*_DESCRIBED).join_from(standings, _SPEC_RUNS, sa.and_(*same))
    if where := matching(text, sa.func.coalesce(spec_runs.c.words, jobs.c.words)):
        keys = sa.select(spec_runs.c.history_key).select_from(_SPEC_RUNS).where(*where)
        query = query.where(standings.c.history_key.in_(keys.correlate(None)))
    if failing:
        query = query.where(standings.c.troubled == sa.true())
    if before is not None:
        query = query.where(standings.c.place < before)
    return connection.execute(query.order_by(standings.c.place.desc()).limit(limit)).all()


def count_stale_specs(connection: sa.Connection) -> int:
    count = sa.func.count(stale_standings.c.history_key.distinct())
    return connection.execute(sa.select(count)).scalar_one()


def newest_run(connection: sa.Connection, key: str) -> Any:
    query = sa.select(*_DESCRIBED).select_from(_SPEC_RUNS).where(spec_runs.c.history_key == key)
    return connection.execute(query.order_by(spec_runs.c.number.desc()).limit(1)).first()


def novelties(database: Database, listed: Iterable[Job]) -> dict[str, Novelty | None]:
    """Whether each failed job's failure is new."""
    failed = {job.number: job.id for job in listed if job.verdict == Verdict.FAIL}
    query = sa.select(spec_runs.c.number, sa.func.max(standings.c.revision))
    query = query.outerjoin(standings, standings.c.history_key == spec_runs.c.history_key)
    query = query.where(spec_runs.c.number.in_(failed)).group_by(spec_runs.c.number)
    with database.read() as connection:
        revisions = connection.execute(query).all()
    return {failed[n]: _novelty(database, failed[n], revision) for n, revision in revisions}


# The answer can change when another commit is run, and the spec's `revision` then does too.
@lru_cache(maxsize=10_000)
def _novelty(database: Database, job_id: str, revision: int | None) -> Novelty | None:
    with database.read() as connection:
        job = select_job(connection, jobs.c.id == job_id)
        found = compare_with_baseline(connection, job) if job else None
    return Novelty(found.label, found.baseline.number) if found and found.baseline else None
