"""Decides what to do with a delivered commit: run it, hold it for approval, or ignore it.

Callers hold the repository's lock, so one repository's changes are decided one at a time.
"""

from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from ..context import Service
from ..jobs.history.parents import Witness, read_graph, store_parents
from ..jobs.history.standings import note_change
from ..jobs.lifecycle import cancel_within, lock_job
from ..jobs.needs import Needs
from ..jobs.submission import Submission, submit_within
from ..store.columns import now
from ..store.records import Job, State
from ..store.tables import jobs, pull_requests
from .protocols.base import Closed
from .repositories import Repository
from .source import Source
from .statuses import jobs_of_commit, queue_held_status, queue_status

DeliveryOutcome = Literal["queued", "duplicate", "held", "deferred", "ignored"]


@dataclass(frozen=True)
class Decision:
    outcome: DeliveryOutcome
    detail: str
    job_id: str | None = None


def decide(
    service: Service, connection: sa.Connection, repository: Repository, source: Source
) -> Decision:
    """Raises `ApiError` (429) if the queue is full; it can then be called again."""
    commit = source.commit[:7]
    if source.pull_request is not None:
        head = _head(connection, repository, source.pull_request)
        if head and _is_older(source, head):
            return Decision("ignored", f"{commit} arrived late: the pull request has moved on.")
        _set_head(connection, repository, source)
        cancel_unfinished(
            service,
            connection,
            repository,
            (jobs.c.pull_request == source.pull_request) & (jobs.c.commit != source.commit),
            f"Cancelled: the pull request has moved on to {commit}.",
        )
    earlier = jobs_of_commit(connection, repository, source.commit)
    # A branch gets its own run of a commit, since that is the baseline for its pull requests.
    if source.branch is not None and not source.fork:
        earlier = [job for job in earlier if job.branch == source.tags.branch]
    if earlier:
        if source.pull_request is not None and not source.fork:
            _link_pull_request(connection, repository, earlier[0], source)
        elif source.replaces and source.pull_request is None:
            _note_return(connection, repository, source)
        return Decision("duplicate", f"{commit} already has a job.", earlier[0].id)
    if source.fork:
        _update(connection, repository, source.pull_request, held_since=now())
        queue_held_status(connection, repository, source)
        return Decision("held", f"{commit} is from a fork, and runs once an operator approves it.")
    job = start(service, connection, repository, source, None)
    return Decision("queued", f"{commit} is queued.", job.id)


def start(
    service: Service,
    connection: sa.Connection,
    repository: Repository,
    source: Source,
    submitter: str | None,
) -> Job:
    submission = Submission(
        source=source.model_dump(),
        name=repository.name,
        tags=source.tags,
        needs=Needs(labels=sorted(repository.labels)),
        submitter=submitter,
        callback=repository.callback or None,
    )
    job = submit_within(service, connection, submission)
    if source.replaces:
        # Until a worker has fetched the commit, or if none ever does.
        store_parents(connection, repository.name, {source.commit: [source.replaces]}, Witness.PUSH)
    queue_status(connection, repository, job)
    return job


def close(connection: sa.Connection, repository: Repository, event: Closed) -> None:
    """A running job is left to finish, since its commit is still on its branch."""
    head = _head(connection, repository, event.pull_request)
    if head and head.updated_at <= event.updated_at:
        _set_head(connection, repository, head.model_copy(update={"updated_at": event.updated_at}))


def cancel_unfinished(
    service: Service,
    connection: sa.Connection,
    repository: Repository,
    which: sa.ColumnElement[bool],
    summary: str,
) -> None:
    query = sa.select(jobs.c.id).where(
        which,
        jobs.c.repository == repository.name,
        jobs.c.source.is_not(None),
        jobs.c.state.in_([State.QUEUED, State.RUNNING]),
    )
    for job_id in connection.scalars(query).all():
        cancel_within(service, connection, job_id, summary)


def _is_older(source: Source, head: Source) -> bool:
    """Deliveries arrive in any order. Their times have whole seconds, so `replaces` breaks ties."""
    if source.updated_at != head.updated_at:
        return source.updated_at < head.updated_at
    return source.commit == head.replaces and source.replaces != head.commit


def _note_return(connection: sa.Connection, repository: Repository, source: Source) -> None:
    """A push has taken a branch to a commit that has a job there, perhaps by going back."""
    graph, left = read_graph(connection, repository.name), source.replaces or ""
    for commit in (source.commit, left):
        for listed in jobs_of_commit(connection, repository, commit):
            job = lock_job(connection, listed.id) or listed
            stored = Source.model_validate(job.source)
            # What the commit that is left had pushed off the branch may be on it again.
            older = stored.replaces or left
            went_back = older == source.commit or graph.ancestors_among([left, older])[1]
            if job.branch == source.tags.branch and (commit != left or went_back):
                replaces = {"replaces": None if commit == left else left}
                update = jobs.update().values(source=stored.model_dump() | replaces)
                connection.execute(update.where(jobs.c.id == job.id))
                note_change(connection, job.history_key)


def _link_pull_request(
    connection: sa.Connection, repository: Repository, job: Job, source: Source
) -> None:
    """Attach a pull request to the job that the push to its branch already started."""
    current = lock_job(connection, job.id) or job
    earlier = Source.model_validate(current.source)
    linked = {"pull_request": source.pull_request, "base_branch": source.base_branch}
    columns = {"pull_request": source.pull_request, "source": earlier.model_dump() | linked}
    connection.execute(jobs.update().where(jobs.c.id == job.id).values(columns))
    # On GitLab, a new merge request has a new pipeline, which lacks the status.
    new_pipeline = repository.protocol.status_per_ref and earlier.pull_request is None
    if new_pipeline or (current.state == State.DONE and earlier.base_branch != source.base_branch):
        queue_status(connection, repository, current.model_copy(update=columns))


def _head(connection: sa.Connection, repository: Repository, number: int) -> Source | None:
    stored = connection.scalar(sa.select(pull_requests.c.source).where(_row(repository, number)))
    return None if stored is None else Source.model_validate(stored)


def _set_head(connection: sa.Connection, repository: Repository, source: Source) -> None:
    columns = {"source": source.model_dump(), "held_since": None}
    if not _update(connection, repository, source.pull_request, **columns):
        key = {"repository": repository.key, "number": source.pull_request}
        connection.execute(pull_requests.insert(), columns | key)


def _update(
    connection: sa.Connection, repository: Repository, number: int | None, **columns: object
) -> int:
    update = pull_requests.update().where(_row(repository, number)).values(columns)
    return connection.execute(update).rowcount


def _row(repository: Repository, number: int | None) -> sa.ColumnElement[bool]:
    return (pull_requests.c.repository == repository.key) & (pull_requests.c.number == number)
