"""Database queries that only the dashboard needs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import sqlalchemy as sa

from parity.core.settings import DTYPES
from parity.report.base import Part, Verdict
from parity.report.measurements import Memory, Speed
from parity.report.schema import Environment

from ..jobs.baseline import compare_with_baseline
from ..jobs.history import CANCELLED_AFTER_FAILING, standing
from ..jobs.queries import SEARCHED, job_number, list_jobs, select_job
from ..store.database import Database
from ..store.records import Job
from ..store.tables import cases, documents, jobs

Conditions = list[sa.ColumnElement[bool]]
# Below every database's limit on the values in one statement.
_FEW_MATCHES = 900
_TROUBLED = jobs.c.verdict.in_(sorted(set(Verdict) - {Verdict.PASS})), CANCELLED_AFTER_FAILING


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


def matching(connection: sa.Connection, text: str | None) -> Conditions:
    """Jobs that have every word of `text`; `#12` is a job's number."""
    found: Conditions = []
    for word in (text or "").split():
        if word.startswith("#") and (number := job_number(word[1:])) is not None:
            found.append(jobs.c.number == number)
            continue
        # SQLite's LIKE already ignores case, and is several times as fast without lower().
        plain = connection.dialect.name == "sqlite"
        dtype = next((n for n, aliases in DTYPES.items() if word.lower() in (n, *aliases)), None)
        columns = (jobs.c[key] for key in SEARCHED if not (dtype and key == "traits"))
        tests = [(c.contains if plain else c.icontains)(word, autoescape=True) for c in columns]
        # As a whole word, or float16 would find bfloat16.
        tests += [(" " + jobs.c.traits).contains(f" {dtype}")] if dtype else []
        found.append(sa.or_(*tests))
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


def standings(
    connection: sa.Connection, where: Conditions, before: int | None, *, failing: bool
) -> Iterator[tuple[int, Job]]:
    """For each spec with a job that meets `where`, the latest first: the number of its newest such
    job, and the run that says how it stands. With `failing`, only where that is no pass."""
    newest = sa.func.max(jobs.c.number)
    query = sa.select(newest).where(jobs.c.number > 0, *where).group_by(jobs.c.history_key)
    if failing:
        keys = sa.union(
            *(sa.select(jobs.c.history_key).where(each).correlate(None) for each in _TROUBLED)
        )
        query = query.where(jobs.c.history_key.in_(keys))
    query = query if before is None else query.having(newest < before)
    for number in connection.scalars(query.order_by(newest.desc())).all():
        for job in list_jobs(connection, [jobs.c.number == number]):
            result = standing(connection, job)
            if not failing or list_jobs(connection, [jobs.c.id == result.id, sa.or_(*_TROUBLED)]):
                yield number, result


def novelties(database: Database, listed: Iterable[Job]) -> dict[str, Novelty | None]:
    """Whether each failed job's failure is new."""
    return {job.id: _novelty(database, job.id) for job in listed if job.verdict == Verdict.FAIL}


# Cached: the answer is fixed once a job ends, and computing it reads every case of two jobs.
@lru_cache(maxsize=10_000)
def _novelty(database: Database, job_id: str) -> Novelty | None:
    with database.read() as connection:
        job = select_job(connection, jobs.c.id == job_id)
        comparison = compare_with_baseline(connection, job) if job else None
    return Novelty(comparison.label, comparison.baseline.number) if comparison else None
