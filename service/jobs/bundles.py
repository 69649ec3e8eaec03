"""Reproductions of failing cases. Making one runs users' code, so it is a job of its own."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from parity.spec.loading import specs_from_data

from ..context import Service
from ..store.columns import now
from ..store.records import Job
from ..store.tables import documents, jobs, uploads
from .queries import get_needs, select_job
from .submission import Submission, submit

# Long enough for whoever asked to read why it failed; after that, asking tries again.
_FAILURE_KEPT = timedelta(minutes=1)


def request_bundle(service: Service, job: Job, spec: dict[str, Any], index: int) -> Job:
    """The job that makes, or has made, the reproduction of case `index`. `spec` is that case's."""
    with service.database.write() as connection:
        if earlier := _maker(connection, job, index):
            stale = earlier.finished_at and now() - earlier.finished_at > _FAILURE_KEPT
            if not stale or bundle_of(connection, earlier):
                return earlier
            connection.execute(jobs.delete().where(jobs.c.id == earlier.id))
        needs = get_needs(connection, job.id)
    submission = Submission(
        specs=specs_from_data([spec]),
        source=job.source,
        name=f"Reproduction of {job.name}",
        needs=needs,
        reproduces=(job.id, index),
    )
    try:
        return submit(service, submission)
    except IntegrityError:  # Asked for twice at once.
        with service.database.read() as connection:
            if earlier := _maker(connection, job, index):
                return earlier
        raise


def bundle_of(connection: sa.Connection, maker: Job) -> str | None:
    """The id of the upload that holds it. If `maker` ended with none, its summary says why."""
    made = sa.select(uploads.c.id).join(documents, documents.c.bundle == uploads.c.id)
    upload_id: str | None = connection.scalar(made.where(documents.c.job_id == maker.id))
    return upload_id


def _maker(connection: sa.Connection, job: Job, index: int) -> Job | None:
    return select_job(connection, jobs.c.parent_id == job.id, jobs.c.parent_case == index)
