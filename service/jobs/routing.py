"""Chooses each shard's pool, and hands it to DBOS on that pool's queue.

A pool is a set of workers with equal offers. A worker listens only to its pool's queue, so DBOS's
concurrency limit for that queue is the worker's limit. A shard gets its pool only when a slot is
free. Different machines can then share one backlog, and no shard waits on a queue without workers.
"""

import secrets
import time
from collections import Counter
from functools import lru_cache

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from ..context import Service
from ..logs import log
from ..store.database import DISPATCH_LOCK, reason
from ..store.records import WorkerRow
from ..store.tables import jobs, shards, workers
from ..store.vault import missing_key, without_key
from ..store.workflows import WORKFLOW, WORKFLOW_VERSION, assignments, move_to_pool
from .needs import Needs


def list_workers(service: Service, connection: sa.Connection) -> list[WorkerRow]:
    assigned = assignments(connection)
    silence = (service.database.clock - workers.c.heartbeat).label("silent_seconds")
    return [
        WorkerRow(
            **row._mapping,
            live=row.silent_seconds < service.settings.worker_timeout,
            jobs=[each.job_id for each in assigned if each.worker_id == row.id],
        )
        for row in connection.execute(sa.select(workers, silence).order_by(workers.c.started_at))
    ]


def live_workers(service: Service, connection: sa.Connection) -> list[WorkerRow]:
    """The workers that take new work."""
    return [each for each in list_workers(service, connection) if each.live and not each.draining]


@lru_cache(maxsize=1024)
def read_needs(text: str) -> Needs:
    return Needs.model_validate_json(text)


def waiting_for_key(connection: sa.Connection) -> dict[str, str]:
    """The jobs whose commits cannot be fetched for lack of the secret key, each with the reason."""
    if not (names := without_key(connection)):
        return {}
    from_hook = jobs.c.source.is_not(None), jobs.c.repository.in_(names)
    query = sa.select(jobs.c.id, jobs.c.repository).join(shards).where(*from_hook)
    return {job_id: missing_key([name]) for job_id, name in connection.execute(query)}


def dispatch(service: Service) -> None:
    """Fill the free slots. Workers call it every second too, so a failure only delays a job."""
    try:
        with service.database.read() as connection:
            running = [each.shard_id for each in assignments(connection) if each.worker_id]
            if not connection.scalar(sa.select(shards.c.id).where(shards.c.id.not_in(running))):
                return
        with service.database.write(DISPATCH_LOCK) as connection:
            pools = _fill(service, connection)
    except SQLAlchemyError as error:
        log.warning("Cannot hand out work: %s", reason(error))
        return
    for pool in pools:
        for wake in service.on_enqueued:
            wake(pool)


def _fill(service: Service, connection: sa.Connection) -> set[str]:
    live = live_workers(service, connection)
    free: Counter[str] = Counter()
    for worker in live:
        free[worker.pool] += worker.offer.slots - len(worker.jobs)
    # A shard that is queued for a pool which has no workers left needs another.
    assigned = assignments(connection)
    stranded = {a.shard_id: a.workflow_id for a in assigned if not (a.worker_id or a.pool in free)}
    placed = [each.shard_id for each in assigned if each.shard_id not in stranded]
    free.subtract(each.pool for each in assigned if not each.worker_id)
    if not +free:
        return set()
    if held := waiting_for_key(connection):
        placed += connection.scalars(sa.select(shards.c.id).where(shards.c.job_id.in_(held)))
    kinds = connection.scalars(
        sa.select(shards.c.needs).where(shards.c.id.not_in(placed)).distinct()
    ).all()
    offers = {worker.pool: worker.offer for worker in live}
    suited = {
        pool: [kind for kind in kinds if not read_needs(kind).unmet(offers[pool])] for pool in +free
    }
    filled = set()
    # The pool with the fewest choices goes first, to keep GPUs free of work that CPUs can do.
    for pool in sorted(suited, key=lambda pool: (len(suited[pool]), -free[pool])):
        for _ in range(free[pool] if suited[pool] else 0):
            waiting = shards.c.id.not_in(placed), shards.c.needs.in_(suited[pool])
            first = sa.select(shards.c.id, shards.c.job_id).where(*waiting).limit(1)
            if not (
                shard := connection.execute(first.order_by(shards.c.turn, shards.c.id)).first()
            ):
                break
            if shard.id in stranded:
                move_to_pool(connection, stranded[shard.id], pool)
            else:
                _enqueue(service, connection, shard.id, shard.job_id, pool)
            placed.append(shard.id)
            filled.add(pool)
    return filled


def _enqueue(
    service: Service, connection: sa.Connection, shard_id: int, job_id: str, pool: str
) -> None:
    connection.execute(sa.select(jobs.c.id).where(jobs.c.id == job_id).with_for_update())
    workflow_id = f"{job_id}-{secrets.token_hex(4)}"
    taken = shards.update().where(shards.c.id == shard_id).values(workflow_id=workflow_id)
    if not connection.execute(taken).rowcount:
        return
    # The job's other shards go to the back of the line, so a sweep takes turns with the rest.
    others = shards.c.job_id == job_id, shards.c.workflow_id.is_(None)
    connection.execute(shards.update().where(*others).values(turn=time.time()))
    service.database.queue.enqueue_in_transaction(
        connection,
        {
            "workflow_name": WORKFLOW,
            "workflow_id": workflow_id,
            "queue_name": pool,
            "app_version": WORKFLOW_VERSION,
        },
        job_id,
        workflow_id,
    )
