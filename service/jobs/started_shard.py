"""A shard that DBOS has started on this worker. Each write first checks that it still is ours."""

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
from ..store.tables import cases, documents, jobs, logs, shards
from ..store.workflows import Assignment, assignments
from . import planning
from .attachments import Files, get_files
from .history.index import index_job
from .lifecycle import finish, lock_job, publish_end, store_cases
from .needs import Access, Needs, check_memory
from .progress import FOUND, without_found
from .queries import get_specs
from .routing import read_needs
from .submission import spec_columns

#: Replaces the start of a log that grew too long.
LOG_CUT_NOTE = "[Earlier output is left out: the limit is {limit:,} bytes.]\n"


class ShardLost(Exception):
    """The shard is no longer this worker's: it was cancelled, or given to another worker."""


@dataclass
class StartedShard:
    service: Service
    job: Job
    #: As it was at this start, which is counted in it.
    assignment: Assignment
    #: `specs` and `remaining`, the cases with no result, are None until the specs are fetched.
    specs: list[dict[str, Any]] | None
    files: Files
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
                connection.execute(shards.update().where(self._row).values(stage=stored))
            if not last:
                return
            connection.execute(shards.delete().where(self._row))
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
        """Give the shard back. It gets a new workflow, whose starts are counted afresh."""
        back = shards.update().where(self._row).values(workflow_id=None)
        with self._transaction() as (connection, _):
            connection.execute(back)

    def plan(self, specs: Sequence[Spec], access: Access) -> Needs:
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
            needs = read_needs(stored.needs).model_copy(update=dict(access))
            columns = planning.shard_columns(needs, first)
            if stored.specs is None:
                connection.execute(
                    documents.update()
                    .where(document)
                    .values(**spec_columns(specs), needs=needs.model_dump_json())
                )
                connection.execute(jobs.update().where(jobs.c.id == job.id).values(described))
                connection.execute(shards.update().where(self._row).values(columns))
                planning.add_shards(connection, job.id, needs, rest)
                index_job(connection, job.id)
        self.specs = [spec.to_data() for spec in specs]
        self.remaining = [case.index for case in first]
        return read_needs(columns["needs"])

    @property
    def _row(self) -> sa.ColumnElement[bool]:
        return shards.c.id == self.assignment.shard_id

    def _check(self, connection: sa.Connection) -> None:
        if assignments(connection, self._row) != [self.assignment]:
            raise ShardLost

    @contextmanager
    def _transaction(self) -> Iterator[tuple[sa.Connection, Job]]:
        """Locks the job, and raises `ShardLost` unless the shard is still this worker's."""
        with self.service.database.write() as connection:
            if (job := lock_job(connection, self.job.id)) is None:
                raise ShardLost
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


def start_shard(
    service: Service, job_id: str, workflow_id: str, worker_id: str
) -> StartedShard | None:
    """None if the workflow's shard has since been finished, cancelled or moved."""
    with service.database.write() as connection:
        job = lock_job(connection, job_id)
        found = assignments(connection, shards.c.workflow_id == workflow_id)
        if job is None or not found or found[0].worker_id != worker_id:
            return None
        if job.state == State.QUEUED:
            started = jobs.update().values(state=State.RUNNING, started_at=now())
            connection.execute(started.where(jobs.c.id == job_id))
        shard = connection.execute(shards.select().where(shards.c.id == found[0].shard_id)).one()
        specs, files = get_specs(connection, job_id), get_files(connection, job_id)
        remaining = shard.cases
        if remaining and job.cases_done:
            done = set(connection.scalars(sa.select(cases.c.index).where(cases.c.job_id == job_id)))
            remaining = [index for index in remaining if index not in done]
    stage = Stage(**without_found(shard.stage)) if shard.stage else None
    return StartedShard(service, job, found[0], specs, files, remaining, stage)
