"""A lease is one worker's exclusive right to run a shard. All its writes go through the lease."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from parity.report.progress import Provisional, Stage
from parity.report.schema import CaseReport, Environment
from parity.spec.cases import expand
from parity.spec.schema import Spec

from ..context import Service
from ..store.columns import now
from ..store.records import Job, State
from ..store.tables import WAITING, cases, documents, jobs, logs, shards
from . import planning
from .lifecycle import finish, lock_job, publish_end, store_cases
from .needs import Needs, check_memory
from .queries import FOUND, without_found
from .routing import read_needs
from .submission import spec_columns

#: Replaces the start of a log that grew too long.
LOG_CUT_NOTE = "[Earlier output is left out: the limit is {limit:,} bytes.]\n"


class LeaseLost(Exception):
    """The shard is no longer this worker's: it was cancelled, or given to another worker."""


@dataclass
class Lease:
    service: Service
    job: Job
    shard_id: int
    token: str
    #: How often the shard has been started, this time included.
    starts: int
    #: Both are None until the job's specs are fetched. `remaining` has the cases with no result.
    specs: list[dict[str, Any]] | None
    remaining: list[int] | None
    #: The stage that the previous start had reached.
    last_stage: Stage | None

    def check(self) -> None:
        with self.service.database.read() as connection:
            self._check(connection)

    def save(
        self,
        *,
        environment: Environment | None = None,
        reports: Sequence[CaseReport] = (),
        stage: Stage | None = None,
        provisional: Provisional | None = None,
        log: str = "",
        last: bool = False,
    ) -> None:
        """Store what happened since the previous call. With `last`, also finish the shard, and
        finish the job if this was its last shard."""
        with self._transaction() as (connection, job):
            if reports:
                store_cases(
                    connection, job.id, self._with_environment(connection, environment, reports)
                )
            if log:
                self._append_log(connection, log)
            if stage and not last:
                found = provisional and provisional.model_dump_json(exclude={"tensors"})
                stored = asdict(stage) | {FOUND: found}
                connection.execute(shards.update().where(self._leased).values(stage=stored))
            if not last:
                return
            connection.execute(shards.delete().where(self._leased))
            if connection.scalar(sa.select(shards.c.id).where(shards.c.job_id == job.id).limit(1)):
                return
            ended = finish(self.service, connection, job)
        publish_end(self.service, ended)

    def fail_job(self, summary: str) -> None:
        """End a job that has no cases to put the error on."""
        with self._transaction() as (connection, job):
            ended = finish(self.service, connection, job, summary)
        publish_end(self.service, ended)

    def save_reproduction(self, upload_id: str) -> None:
        with self._transaction() as (connection, job):
            document = documents.c.job_id == job.id
            connection.execute(documents.update().where(document).values(bundle=upload_id))

    def release(self) -> None:
        """Give the shard back. This start does not count towards its limit of starts."""
        back = shards.update().where(self._leased).values(**WAITING, starts=shards.c.starts - 1)
        with self._transaction() as (connection, _):
            connection.execute(back)

    def plan(self, specs: Sequence[Spec]) -> Needs:
        """Store the fetched specs and split the job into shards. This shard becomes the first;
        returns what it needs from a worker."""
        expanded = expand(specs)
        limit = self.service.settings.max_case_memory
        check_memory(expanded, limit, "PARITY_MAX_CASE_MEMORY")
        first, *rest = planning.split(expanded)
        described = planning.describe_job(specs, expanded)
        described["name"] = self.job.name or described["name"]
        with self._transaction() as (connection, job):
            document = documents.c.job_id == job.id
            stored = connection.execute(documents.select().where(document)).one()
            needs = read_needs(stored.needs)
            columns = planning.shard_columns(needs, first)
            if stored.specs is None:
                connection.execute(documents.update().where(document).values(spec_columns(specs)))
                connection.execute(jobs.update().where(jobs.c.id == job.id).values(described))
                connection.execute(shards.update().where(self._leased).values(columns))
                planning.add_shards(connection, job.id, needs, rest)
        self.specs = [spec.to_data() for spec in specs]
        self.remaining = [case.index for case in first]
        return read_needs(columns["needs"])

    @property
    def _leased(self) -> sa.ColumnElement[bool]:
        return (shards.c.id == self.shard_id) & (shards.c.lease == self.token)

    def _check(self, connection: sa.Connection) -> None:
        if connection.scalar(sa.select(shards.c.id).where(self._leased)) is None:
            raise LeaseLost

    @contextmanager
    def _transaction(self) -> Iterator[tuple[sa.Connection, Job]]:
        """Locks the job, and raises `LeaseLost` unless the shard is still this worker's."""
        with self.service.database.write() as connection:
            if (job := lock_job(connection, self.job.id)) is None:
                raise LeaseLost
            self._check(connection)
            yield connection, job

    def _with_environment(
        self, connection: sa.Connection, here: Environment | None, reports: Sequence[CaseReport]
    ) -> Sequence[CaseReport]:
        """The first result sets the job's environment. Cases run elsewhere name their own."""
        if here is None:
            return reports
        document = documents.c.job_id == self.job.id
        first = connection.scalar(sa.select(documents.c.environment).where(document))
        if first is None:
            stored = documents.update().where(document).values(environment=here.model_dump_json())
            connection.execute(stored)
        if first is None or Environment.model_validate_json(first) == here:
            return reports
        return [_set_environment(case, here) for case in reports]

    def _append_log(self, connection: sa.Connection, text: str) -> None:
        """Over the size limit, drop the oldest chunks, since a log's end explains a crash."""
        limit = self.service.settings.max_log_size
        connection.execute(
            logs.insert(), {"job_id": self.job.id, "size": len(text.encode()), "text": text}
        )
        sizes = sa.select(logs.c.id, logs.c.size).where(logs.c.job_id == self.job.id)
        chunks = connection.execute(sizes.order_by(logs.c.id)).all()
        excess, dropped = sum(chunk.size for chunk in chunks) - limit, []
        for chunk in chunks[:-1]:
            if excess > 0:
                excess -= chunk.size
                dropped.append(chunk.id)
        if dropped:
            connection.execute(logs.delete().where(logs.c.id.in_(dropped[1:])))
            note = {"text": LOG_CUT_NOTE.format(limit=limit), "size": 0}
            connection.execute(logs.update().where(logs.c.id == dropped[0]).values(note))


def _set_environment(case: CaseReport, environment: Environment) -> CaseReport:
    sides = {"reference": case.reference, "candidate": case.candidate}
    update = {
        role: side.model_copy(update={"environment": side.environment or environment})
        for role, side in sides.items()
    }
    return case.model_copy(update=update)


def take_lease(service: Service, job_id: str, workflow_id: str, worker_id: str) -> Lease | None:
    """None if the workflow's shard has since been finished, cancelled or routed elsewhere."""
    with service.database.write() as connection:
        if (job := lock_job(connection, job_id)) is None:
            return None
        token = secrets.token_hex(8)
        take = (
            shards.update()
            .where(shards.c.job_id == job_id, shards.c.workflow_id == workflow_id)
            .values(state="running", worker_id=worker_id, lease=token, starts=shards.c.starts + 1)
        )
        if (shard := connection.execute(take.returning(shards)).first()) is None:
            return None
        if job.state == State.QUEUED:
            started = jobs.update().values(state=State.RUNNING, started_at=now())
            connection.execute(started.where(jobs.c.id == job_id))
        specs = connection.scalar(sa.select(documents.c.specs).where(documents.c.job_id == job_id))
        remaining = shard.cases
        if remaining and job.cases_done:
            done = set(connection.scalars(sa.select(cases.c.index).where(cases.c.job_id == job_id)))
            remaining = [index for index in remaining if index not in done]
    stage = Stage(**without_found(shard.stage)) if shard.stage else None
    return Lease(service, job, shard.id, token, shard.starts, specs, remaining, stage)
