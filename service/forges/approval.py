"""Jobs that a person starts: approving a fork's commit, and running a commit again."""

from datetime import datetime

import sqlalchemy as sa

from parity.core.errors import shown

from ..context import Service
from ..errors import ApiError
from ..jobs.routing import dispatch
from ..store.records import Job, Record
from ..store.tables import pull_requests
from .changes import start
from .repositories import get_repository
from .source import Source

_HELD = pull_requests.select().where(pull_requests.c.held_since.is_not(None))


class Held(Record):
    repository: str
    pull_request: int
    commit: str
    branch: str | None
    since: datetime


def list_held(connection: sa.Connection) -> list[Held]:
    """The commits from forks that wait for approval, newest first."""
    rows = connection.execute(_HELD.order_by(pull_requests.c.held_since.desc()))
    return [Held(**row.source, since=row.held_since) for row in rows]


def approve(service: Service, repository: str, commit: str, approver: str | None = None) -> Job:
    """`commit` is the full hash: making another commit with the same short hash is easy."""
    with service.database.write() as connection:
        registered = get_repository(connection, repository, lock=True)
        in_repo = pull_requests.c.repository == registered.key
        held = (
            Source.model_validate(row.source) for row in connection.execute(_HELD.where(in_repo))
        )
        if not (sources := [source for source in held if source.commit == commit.lower()]):
            raise ApiError(
                404,
                "not-held",
                f"{shown(commit)} is not waiting for approval in {registered.name}. Give the whole "
                "hash of a pull request's newest commit; `parity repo held` lists them.",
            )
        released = pull_requests.c.number.in_([source.pull_request for source in sources])
        connection.execute(pull_requests.update().where(in_repo, released).values(held_since=None))
        job = start(service, connection, registered, sources[0], approver)
    dispatch(service)
    return job


def rerun(service: Service, job: Job, submitter: str | None = None) -> Job:
    """Run the commit of a webhook's job again. The new verdict becomes the commit's status."""
    if (source := Source.of(job)) is None:
        raise ApiError(409, "not-from-a-hook", f"Job {job.id} has no commit to fetch. Submit it.")
    with service.database.write() as connection:
        repository = get_repository(connection, source.repository, lock=True)
        again = start(service, connection, repository, source, submitter)
    dispatch(service)
    return again
