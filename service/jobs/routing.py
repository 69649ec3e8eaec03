"""Hands waiting shards to DBOS, on the queue of a pool that can run them and has a free slot.

A pool is a set of workers with equal offers. A worker listens only to its pool's queue, so DBOS's
concurrency limit for that queue is the worker's limit. A shard gets its pool only when a slot is
free. Different machines can then share one backlog, and no shard waits on a queue without workers.
"""

import secrets
import time
from collections import Counter, defaultdict
from functools import lru_cache

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from ..context import Service
from ..logs import log
from ..store.database import DISPATCH_LOCK, reason
from ..store.records import WorkerRow
from ..store.tables import jobs, shards, workers
from .needs import Needs

WORKFLOW = "run_shard"
# DBOS ties a workflow to a version, which by default changes with the source and would strand jobs
# at each upgrade. This workflow is one step that reads its work from our tables, so it is fixed.
WORKFLOW_VERSION = "1"


def list_workers(service: Service, connection: sa.Connection) -> list[WorkerRow]:
    running: dict[str, list[str]] = defaultdict(list)
    owners = sa.select(shards.c.worker_id, shards.c.job_id).where(shards.c.state == "running")
    for worker_id, job_id in connection.execute(owners):
        running[worker_id].append(job_id)
    silence = (service.database.clock - workers.c.heartbeat).label("silent_seconds")
    return [
        WorkerRow(
            **row._mapping,
            live=row.silent_seconds < service.settings.worker_timeout,
            jobs=running[row.id],
        )
        for row in connection.execute(sa.select(workers, silence).order_by(workers.c.started_at))
    ]


def live_workers(service: Service, connection: sa.Connection) -> list[WorkerRow]:
    """The workers that take new work."""
    return [each for each in list_workers(service, connection) if each.live and not each.draining]


@lru_cache(maxsize=1024)
def read_needs(text: str) -> Needs:
    return Needs.model_validate_json(text)


def dispatch(service: Service) -> None:
    """Fill the free slots. Workers call it every second too, so a failure only delays a job."""
    try:
        with service.database.read() as connection:
            if not connection.scalar(_WAITING.limit(1)):
                return
        with service.database.write(DISPATCH_LOCK) as connection:
            pools = _fill(service, connection)
    except SQLAlchemyError as error:
        log.warning("Cannot hand out work: %s", reason(error))
        return
    for pool in pools:
        for wake in service.on_enqueued:
            wake(pool)


_WAITING = sa.select(shards.c.needs).where(shards.c.state == "waiting")
_QUEUED = sa.select(shards.c.pool).where(shards.c.state == "queued")


def _fill(service: Service, connection: sa.Connection) -> set[str]:
    live = live_workers(service, connection)
    free: Counter[str] = Counter()
    for worker in live:
        free[worker.pool] += worker.offer.slots - len(worker.jobs)
    free.subtract(connection.scalars(_QUEUED))
    if not +free:
        return set()
    kinds = connection.scalars(_WAITING.distinct()).all()
    offers = {worker.pool: worker.offer for worker in live}
    suited = {
        pool: [kind for kind in kinds if not read_needs(kind).unmet(offers[pool])] for pool in +free
    }
    filled = set()
    # The pool with the fewest choices goes first, to keep GPUs free of work that CPUs can do.
    for pool in sorted(suited, key=lambda pool: (len(suited[pool]), -free[pool])):
        for _ in range(free[pool]):
            if not _enqueue_next(service, connection, pool, suited[pool]):
                break
            filled.add(pool)
    return filled


def _enqueue_next(service: Service, connection: sa.Connection, pool: str, kinds: list[str]) -> bool:
    waiting = shards.c.state == "waiting"
    first = sa.select(shards.c.id, shards.c.job_id).where(waiting, shards.c.needs.in_(kinds))
    shard = connection.execute(first.order_by(shards.c.turn, shards.c.id).limit(1)).first()
    if shard is None:
        return False
    connection.execute(sa.select(jobs.c.id).where(jobs.c.id == shard.job_id).with_for_update())
    workflow_id = f"{shard.job_id}-{secrets.token_hex(4)}"
    taken = shards.update().where(waiting, shards.c.id == shard.id)
    if connection.execute(
        taken.values(state="queued", pool=pool, workflow_id=workflow_id)
    ).rowcount:
        # The job's other shards go to the back of the line, so a sweep takes turns with the rest.
        others = shards.update().where(waiting, shards.c.job_id == shard.job_id)
        connection.execute(others.values(turn=time.time()))
        service.database.queue.enqueue_in_transaction(
            connection,
            {
                "workflow_name": WORKFLOW,
                "workflow_id": workflow_id,
                "queue_name": pool,
                "app_version": WORKFLOW_VERSION,
            },
            shard.job_id,
            workflow_id,
        )
    return True
