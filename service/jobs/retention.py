"""Deletes old jobs, uploads, sessions and DBOS workflows."""

from datetime import timedelta

import sqlalchemy as sa

from ..context import Service
from ..logs import log
from ..store.columns import now
from ..store.deadline import without_deadline
from ..store.tables import jobs, sessions, shards, uploads
from ..store.uploads import delete_unfinished
from .history.standings import note_deleted_jobs

# Rows per transaction: few, so that the first run on a large database blocks nobody for long.
_BATCH = 200
# Once no shard refers to a DBOS workflow, its rows add nothing to ours.
_WORKFLOWS_KEPT = timedelta(hours=1)
# Since their last chunk, which waits at most 30 s for SQLite's lock.
_UNFINISHED_UPLOADS_KEPT = timedelta(minutes=2)


def expire(service: Service) -> None:
    """The clean-up that each worker runs hourly."""
    if days := service.settings.retention_days:
        jobs_removed, uploads_removed = prune(service, days)
        if jobs_removed or uploads_removed:
            log.info("Removed %d old jobs and %d old uploads", jobs_removed, uploads_removed)
    with service.database.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.expires_at < now()))
    _delete_old_workflows(service)


@without_deadline()
def delete_abandoned_uploads(service: Service) -> None:
    """Those whose request could not clean up: its process was killed, or the database was down."""
    delete_unfinished(service.database, uploads.c.used_at < now() - _UNFINISHED_UPLOADS_KEPT)


@without_deadline()
def prune(service: Service, days: float) -> tuple[int, int]:
    """Delete jobs that ended, and uploads last used, more than `days` ago. Returns both counts."""
    cutoff = now() - timedelta(days=days)
    removed = _delete(service, jobs, jobs.c.finished_at < cutoff)
    if removed:
        with service.database.write() as connection:
            note_deleted_jobs(connection)
    with service.database.read() as connection:
        unfinished = sa.select(jobs.c.created_at).where(jobs.c.finished_at.is_(None))
        oldest = connection.scalar(unfinished.order_by(jobs.c.created_at).limit(1))
    # Keep its uploads, which were marked as used just before it was created.
    if oldest is not None:
        cutoff = min(cutoff, oldest - timedelta(minutes=1))
    return removed, _delete(service, uploads, uploads.c.used_at < cutoff)


def _delete(service: Service, table: sa.Table, old: sa.ColumnElement[bool]) -> int:
    batch = table.delete().where(table.c.id.in_(sa.select(table.c.id).where(old).limit(_BATCH)))
    total = 0
    while True:
        with service.database.write() as connection:
            if not (count := connection.execute(batch).rowcount):
                return total
        total += count


def _delete_old_workflows(service: Service) -> None:
    queue, before = service.database.queue, (now() - _WORKFLOWS_KEPT).isoformat()
    while True:
        old = queue.list_workflows(
            end_time=before, limit=10 * _BATCH, load_input=False, load_output=False
        )
        with service.database.read() as connection:
            in_use = set(connection.scalars(sa.select(shards.c.workflow_id)))
        if not (unused := [each.workflow_id for each in old if each.workflow_id not in in_use]):
            return
        queue.delete_workflows(unused)
