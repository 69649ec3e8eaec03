"""Where unfinished jobs stand: who is running them, or why nobody is."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from ..context import Service
from ..store.records import Activity, Job, Progress, State
from ..store.tables import jobs, shards
from ..store.workflows import assignments
from .routing import list_workers, read_needs, waiting_for_key

#: In a shard's stored stage, the key of what its case has found so far.
FOUND = "found"


def without_found(stage: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stage.items() if key != FOUND}


class Standing:
    """Of one job's shards, or of all. It goes by heartbeats, so no worker need be alive to tell."""

    def __init__(
        self, service: Service, connection: sa.Connection, job_id: str | None = None
    ) -> None:
        where = [shards.c.job_id == job_id] if job_id else []
        self.workers = list_workers(service, connection)
        live = {worker.id for worker in self.workers if worker.live}
        started = [each for each in assignments(connection, *where) if each.worker_id]
        #: The shards that live workers are running.
        self.running = [each for each in started if each.worker_id in live]
        offers = [worker.offer for worker in self.workers if worker.live and not worker.draining]
        idle = shards.c.id.not_in([each.shard_id for each in self.running])
        kinds = connection.execute(
            sa.select(shards.c.job_id, shards.c.needs).where(idle, *where).distinct()
        ).all()
        reasons = {
            needs: read_needs(needs).why_blocked(offers) for needs in {k.needs for k in kinds}
        }
        #: By job, why some of it cannot go on.
        self.blocked = {job: why for job, needs in kinds if (why := reasons[needs])}
        self.blocked |= waiting_for_key(connection)
        for each in started:
            if each.worker_id not in live:
                why = self.blocked.get(each.job_id, "It will move to another.")
                self.blocked[each.job_id] = f"Its worker, {each.worker_id}, has gone silent. {why}"
        if service.worker_ready and not service.worker_ready.is_set():
            self.blocked = {}

    def stalled(self, running: Collection[str]) -> set[str]:
        """Those of the jobs in the state `running` that nothing is running, or could."""
        return (self.blocked.keys() & running) - {each.job_id for each in self.running}


def stalled_jobs(service: Service, connection: sa.Connection) -> set[str]:
    running = set(connection.scalars(sa.select(jobs.c.id).where(jobs.c.state == State.RUNNING)))
    return Standing(service, connection).stalled(running) if running else set()


def get_progress(service: Service, connection: sa.Connection, job: Job) -> Progress | None:
    """None once the job has ended."""
    if job.state.final:
        return None
    standing, position = Standing(service, connection, job.id), None
    if job.state == State.QUEUED:
        ahead = (jobs.c.state == State.QUEUED, jobs.c.created_at < job.created_at)
        position = connection.scalar(sa.select(sa.func.count()).where(*ahead))
    workers = {each.shard_id: str(each.worker_id) for each in standing.running}
    stages = connection.execute(
        sa.select(shards.c.id, shards.c.stage).where(shards.c.id.in_(workers))
    )
    return Progress(
        position=position,
        blocked=standing.blocked.get(job.id),
        stalled=job.state == State.RUNNING and bool(standing.stalled([job.id])),
        running=[
            Activity(worker=workers[id], **without_found(stage or {})) for id, stage in stages
        ],
    )
