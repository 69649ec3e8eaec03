"""Writes what history and search read of a job: when it is submitted, planned and ended."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from parity.core.errors import SpecError
from parity.core.settings import validate
from parity.report.base import Verdict, worst
from parity.spec.schema import Spec

from ...logs import log
from ...store.database import Database
from ...store.deadline import without_deadline
from ...store.records import Job, State
from ...store.tables import cases, documents, jobs, results, spec_runs, stale_standings
from ..planning import history_key, short_list
from ..queries import folded
from .results import Data, Origin, Result, origins, result_of

#: The key of a Postgres advisory lock, as in `database.py`.
HISTORY_LOCK = 0x7061_0010
# Jobs in one transaction: about a tenth of a second of work.
_AT_ONCE = 200


def index_job(connection: sa.Connection, job_id: str) -> None:
    _index(connection, connection.execute(jobs.select().where(jobs.c.id == job_id)).all())


@without_deadline()
def index_older_jobs(database: Database) -> None:
    """Those from a release that had no index. If it is stopped, it goes on at the next start."""
    query = jobs.select().where(jobs.c.words.is_(None)).order_by(jobs.c.number).limit(_AT_ONCE)
    with database.read() as connection:
        if connection.execute(query.limit(1)).first() is None:
            return
    log.info("Adding the stored jobs to the history. This is done once.")
    while True:
        with database.write() as connection:
            if not database.is_sqlite:  # Every process that starts now waits its turn.
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(HISTORY_LOCK)))
            if not (rows := connection.execute(query).all()):
                return
            _index(connection, rows)


def results_of(connection: sa.Connection, job: Job) -> list[Result]:
    """In the order of its cases; of a job that has not ended, those so far."""
    if job.state.final:
        query = sa.select(*(results.c[name] for name in Result._fields))
        rows = connection.execute(query.where(results.c.number == job.number).order_by("case"))
        return list(map(Result._make, rows))
    specs = connection.scalar(sa.select(documents.c.specs).where(documents.c.job_id == job.id))
    return _Job(job, specs or [], _case_rows(connection, [job.id])).results


def _case_rows(connection: sa.Connection, job_ids: Sequence[str]) -> Sequence[Any]:
    names = "job_id", "index", "name", "verdict", "module", "margin", "outline"
    query = sa.select(*(cases.c[name] for name in names)).where(cases.c.job_id.in_(job_ids))
    return connection.execute(query.order_by(cases.c.job_id, cases.c.index)).all()


def _index(connection: sa.Connection, rows: Sequence[Any]) -> None:
    listed = [row for row in rows if row.parent_id is None]
    query = sa.select(documents.c.job_id, documents.c.specs)
    found = connection.execute(query.where(documents.c.job_id.in_([row.id for row in listed])))
    specs = {job_id: own or [] for job_id, own in found}
    by_job = defaultdict(list)
    for case in _case_rows(connection, [row.id for row in listed if State(row.state).final]):
        by_job[case.job_id].append(case)
    described = [_Job(row, specs[row.id], by_job[row.id]) for row in listed]
    words = dict.fromkeys((row.number for row in rows), "")
    words |= {each.job.number: each.words for each in described}
    update = jobs.update().where(jobs.c.number == sa.bindparam("job"))
    connection.execute(update, [{"job": number, "words": text} for number, text in words.items()])
    runs = [run for each in described for run in each.spec_runs()]
    new = {
        spec_runs: runs,
        results: [result._asdict() for each in described for result in each.results],
        stale_standings: [{"history_key": key} for key in {run["history_key"] for run in runs}],
    }
    connection.execute(spec_runs.delete().where(spec_runs.c.number.in_(words)))
    for table, values in new.items():
        if values:
            connection.execute(table.insert(), values)


def _key_of(spec: Data, job: Any) -> str:
    try:
        return history_key([validate(Spec, spec)], job.repository)
    except SpecError:  # One that an earlier release took must not keep the service from starting.
        return str(job.history_key)


class _Job:
    def __init__(self, job: Any, specs: Sequence[Data], case_rows: Sequence[Any]) -> None:
        self.job, self.specs = job, specs
        # Each spec of a list has the history that it would have alone. A webhook's specs share one.
        self.keys = [job.history_key] * max(1, len(specs))
        if specs[1:] and job.source is None:
            self.keys = [_key_of(each, job) for each in specs]
        self.results: list[Result] = []
        self._compared: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
        places = origins(specs) if case_rows else []
        for row in case_rows:
            origin = places[row.index] if row.index < len(places) else Origin(0, {}, None)
            outline, key = json.loads(row.outline), self.keys[origin.position]
            self.results.append(result_of(row, outline, origin, job.number, key))
            reference, candidate = (outline[role]["name"] for role in ("reference", "candidate"))
            self._compared[key].append((outline["model"], reference, candidate))

    @property
    def words(self) -> str:
        job = self.job
        own = job.name, job.model, job.models, job.candidate, job.summary, job.module
        return self._words([*own, *(spec.get("name") for spec in self.specs)], self.results)

    def _words(self, texts: Iterable[str | None], found: Iterable[Result]) -> str:
        tags = self.job.repository, self.job.branch, self.job.commit, self.job.id
        every = (*texts, *tags, *(result.module for result in found))
        return folded("\n".join(dict.fromkeys(filter(None, every))))

    def spec_runs(self) -> Iterable[dict[str, Any]]:
        job, by_key = self.job, defaultdict(list)
        for result in self.results:
            by_key[result.history_key].append(result)
        positions = {key: position for position, key in enumerate(self.keys)}
        for key, position in positions.items():
            own = by_key[key]
            verdict = worst(Verdict(each.verdict) for each in own) if own else None
            if job.state != State.DONE:
                verdict = verdict if verdict == Verdict.FAIL else None
            elif not (verdict and positions.keys() - {key}):
                verdict = job.verdict
            yield {
                "history_key": key,
                "number": job.number,
                "position": position,
                "branch": job.branch or "",
                "verdict": verdict,
                "margin": max((r.margin for r in own if r.margin is not None), default=None),
                "cases": len(own),
                **self._names(key, position, own, alone=len(positions) == 1),
            }

    def _names(
        self, key: str, position: int, own: Sequence[Result], *, alone: bool
    ) -> dict[str, str | None]:
        shown = "name", "model", "reference", "candidate"
        if alone:
            return {**{name: getattr(self.job, name) for name in shown}, "words": None}
        spec = self.specs[position]
        model = spec["model"] if isinstance(spec["model"], str) else ""
        model, *sides = map(short_list, zip(*self._compared[key] or [(model, "", "")], strict=True))
        names = spec.get("name") or model or "unnamed", model, *sides
        return {**dict(zip(shown, names, strict=True)), "words": self._words(names, own)}
