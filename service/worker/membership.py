"""Workers' heartbeats, and recovering the shards of workers that have died. DBOS can requeue a dead
worker's workflows, but we must detect the death."""

import socket
import time
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from dbos import DBOS

from ..context import Service
from ..jobs.lifecycle import lock_job
from ..jobs.routing import list_workers
from ..logs import job_context, log
from ..store.columns import now
from ..store.records import Offer
from ..store.tables import WAITING, shards, workers


class Membership:
    def __init__(self, service: Service, worker_id: str, pool: str, offer: Offer) -> None:
        self.service, self.id, self.pool, self.offer = service, worker_id, pool, offer
        self.draining = False
        self._started_at = now()
        self._healthy_since = self._last_beat = time.monotonic()
        self._suspects: set[str] = set()

    def heartbeat(self) -> None:
        columns = {
            "host": socket.gethostname(),
            "pool": self.pool,
            "offer": self.offer.model_dump(),
            "draining": self.draining,
            "started_at": self._started_at,
            "heartbeat": self.service.database.clock,
        }
        with self.service.database.write() as connection:
            update = workers.update().where(workers.c.id == self.id)
            if not connection.execute(update.values(columns)).rowcount:
                connection.execute(workers.insert().values(id=self.id, **columns))
        if not self._has_recent_heartbeat:
            self._healthy_since = time.monotonic()
        self._last_beat = time.monotonic()
        if self.service.settings.health_file:
            self.service.settings.health_file.touch()

    @property
    def _has_recent_heartbeat(self) -> bool:
        return time.monotonic() - self._last_beat < self.service.settings.worker_timeout / 2

    def leave(self) -> None:
        with self.service.database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == self.id))

    def requeue_own_shards(self) -> None:
        """After a restart with the same id, requeue our shards before any timeout."""
        self._move(shards.c.worker_id == self.id, WAITING, "Its worker was restarted")

    def recover_dead_workers(self) -> None:
        # After an outage or our own pause, every worker looks dead. Give them time to report first.
        healthy = time.monotonic() - self._healthy_since
        if not self._has_recent_heartbeat or healthy < self.service.settings.worker_timeout:
            return
        with self.service.database.read() as connection:
            everyone = list_workers(self.service, connection)
        for dead in (worker for worker in everyone if not worker.live and worker.id != self.id):
            log.warning("Worker %s has been silent for %.0f s", dead.id, dead.silent_seconds)
            requeued = {"state": "queued", "worker_id": None, "lease": None}
            self._move(shards.c.worker_id == dead.id, requeued, f"Worker {dead.id} is dead")
            DBOS.recover_workflows([dead.id])
            # That call swallows errors, so the worker stays listed until it owns nothing.
            if not DBOS.list_workflows(executor_id=dead.id, status="PENDING", limit=1):
                still_silent = (
                    self.service.database.clock - workers.c.heartbeat >= dead.silent_seconds
                )
                with self.service.database.write() as connection:
                    connection.execute(
                        workers.delete().where(workers.c.id == dead.id, still_silent)
                    )

    def requeue_stranded_shards(self, active: Collection[str]) -> None:
        """Requeue the shards that nothing would run: their pool has no workers, or DBOS has dropped
        or lost their workflow. `active` has the ids of this worker's workflows."""
        with self.service.database.read() as connection:
            held = connection.execute(shards.select().where(shards.c.state != "waiting")).all()
            everyone = list_workers(self.service, connection)
        pools = {worker.pool for worker in everyone if not worker.draining}
        others = {worker.id for worker in everyone} - {self.id}
        queued = [shard.workflow_id for shard in held if shard.state == "queued"]
        found = DBOS.list_workflows(workflow_ids=queued, status="ENQUEUED") if queued else []
        enqueued = {status.workflow_id for status in found}
        suspects = set()
        for shard in held:
            if shard.state == "queued":
                will_run = shard.workflow_id in enqueued and shard.pool in pools
            else:
                will_run = shard.worker_id in others or shard.workflow_id in active
            if will_run:
                continue
            # Our table and DBOS's change a moment apart, so wait for a second disagreement.
            suspects.add(suspect := f"{shard.workflow_id} {shard.state} {shard.lease}")
            if suspect in self._suspects or shard.pool not in pools | {self.pool}:
                unchanged = (shards.c.workflow_id == shard.workflow_id) & (
                    shards.c.lease.is_not_distinct_from(shard.lease)
                )
                self._move(unchanged, WAITING, "Nothing was running it")
        self._suspects = suspects

    def _move(self, which: sa.ColumnElement[bool], columns: Mapping[str, Any], why: str) -> None:
        with self.service.database.read() as connection:
            job_ids = set(connection.scalars(sa.select(shards.c.job_id).where(which)))
        for job_id in job_ids:
            with self.service.database.write() as connection, job_context(job_id):
                lock_job(connection, job_id)
                moved = shards.update().where(which, shards.c.job_id == job_id).values(**columns)
                if connection.execute(moved).rowcount:
                    log.warning("%s: queued again", why)
