"""Reproductions of failing cases. Making one runs users' code, so it is a job of its own."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from parity.report.base import Verdict
from parity.spec.cases import expand
from parity.spec.loading import specs_from_data

from ..context import Service
from ..errors import ApiError
from ..store.columns import now
from ..store.records import Job
from ..store.tables import documents, jobs, uploads
from .attachments import get_files
from .queries import get_case, get_job, get_needs, get_specs, select_job
from .submission import Submission, submit

# How long a failed attempt is kept, so that its error can be read. Later requests try again.
_FAILURE_KEPT = timedelta(minutes=1)


def request_reproduction(service: Service, job_id: str, index: int) -> Job:
    """Find or submit the job that reproduces case `index`. Raises `ApiError`."""
    with service.database.read() as connection:
        job = get_job(connection, job_id)
        case, specs = get_case(connection, job.id, index), get_specs(connection, job.id)
    if case is None or specs is None:
        raise ApiError(404, "no-such-case", f"Job {job.id} has no result for case {index}.")
    if case.verdict != Verdict.FAIL:
        detail = f"The verdict on case {index} is {case.verdict}; only a failure can be reproduced."
        raise ApiError(409, "nothing-to-reproduce", detail)
    with service.database.write() as connection:
        if earlier := _find_repro_job(connection, job, index):
            stale = earlier.finished_at and now() - earlier.finished_at > _FAILURE_KEPT
            if not stale or reproduction_upload(connection, earlier):
                return earlier
            connection.execute(jobs.delete().where(jobs.c.id == earlier.id))
        needs, files = get_needs(connection, job.id), get_files(connection, job.id)
    submission = Submission(
        specs=specs_from_data([expand(specs_from_data(specs), [index])[0].spec.to_data()]),
        source=job.source,
        name=f"Reproduction of {job.name}",
        files=files,
        needs=needs,
        reproduces=(job.id, index),
    )
    try:
        return submit(service, submission)
    except IntegrityError:  # Asked for twice at once.
        with service.database.read() as connection:
            if earlier := _find_repro_job(connection, job, index):
                return earlier
        raise


def reproduction_upload(connection: sa.Connection, repro_job: Job) -> str | None:
    """The id of the upload that holds the zip file. If None, the job's summary says why."""
    made = sa.select(uploads.c.id).join(documents, documents.c.bundle == uploads.c.id)
    upload_id: str | None = connection.scalar(made.where(documents.c.job_id == repro_job.id))
    return upload_id


def _find_repro_job(connection: sa.Connection, job: Job, index: int) -> Job | None:
    return select_job(connection, jobs.c.parent_id == job.id, jobs.c.parent_case == index)
