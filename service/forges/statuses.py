"""A job, worded as the status of its commit."""

import json
import re
from typing import cast

import sqlalchemy as sa

from parity.report.base import Verdict

from ..context import Service
from ..jobs.baseline import against_baseline
from ..jobs.planning import digest
from ..jobs.queries import list_jobs
from ..notify.outbox import Claimed, Outgoing, enqueue
from ..notify.sender import Request, send_due
from ..store.records import Job, State
from ..store.tables import jobs
from .protocols.base import Outcome, Status
from .repositories import Repository, find_repository, get_repository
from .source import Source


def jobs_of_commit(connection: sa.Connection, repository: Repository, commit: str) -> list[Job]:
    """Those that hooks made and that were not cancelled, newest first."""
    from_hook = [jobs.c.repository == repository.name, jobs.c.source.is_not(None)]
    wanted = [jobs.c.commit == commit, jobs.c.state != State.CANCELLED]
    return list_jobs(connection, from_hook + wanted)


def announce(connection: sa.Connection, repository: Repository, job: Job) -> None:
    source = Source.model_validate(job.source)
    if job.state == State.CANCELLED:
        # The commit may be on another branch too, whose verdict must not be overwritten.
        others = jobs_of_commit(connection, repository, source.commit)
        if repository.protocol.status_per_ref:
            others = [other for other in others if other.branch == job.branch]
        if others and others[0].state != State.DONE:
            return
        job = others[0] if others else job
    outcome: Outcome
    if job.state == State.DONE:
        outcome = cast(Outcome, job.verdict)
        text = _verdict(connection, job, repository.protocol.description_length)
    elif job.state == State.CANCELLED:
        outcome, text = "cancelled", job.summary or "Cancelled."
    else:
        outcome, text = "pending", f"Running {repository.spec}."
    _post(connection, repository, source, outcome, text, job)


def announce_held(connection: sa.Connection, repository: Repository, source: Source) -> None:
    text = "This commit is from a fork, and runs once an operator approves it."
    _post(connection, repository, source, "pending", text, None)


def queue_final_status(connection: sa.Connection, job: Job) -> None:
    """For a job that has ended, if it came from a repository that is still registered."""
    source = Source.of(job)
    if source and (repository := find_repository(connection, source.repository)):
        announce(connection, repository, job)


def send_statuses(service: Service) -> None:
    def make_request(message: Claimed) -> Request:
        with service.database.read() as connection:
            repository = get_repository(connection, str(message.repository))
        token = repository.token.get_secret_value()
        return Request(
            url=repository.api_url + message.address,
            headers=repository.protocol.api_headers(token),
            secret=token,
            # Not 401, 403 or 404: a new token may cure those.
            permanent_errors=(400, 410, 422),
            is_duplicate=repository.protocol.already_holds,
        )

    send_due(service, "status", make_request)


def fitted(text: str, length: int) -> str:
    """One line of at most `length` characters. GitHub refuses any that takes four bytes."""
    line = re.sub("[^\x20-\x7e\xa0-\ud7ff\ue000-\uffff]", "?", " ".join(text.split()))
    return line if len(line) <= length else f"{line[: length - 3]}..."


def _verdict(connection: sa.Connection, job: Job, length: int) -> str:
    lead, summary = str(job.verdict).upper(), job.summary or ""
    note = ""
    if job.verdict != Verdict.PASS and (standing := against_baseline(connection, job)):
        base = fitted(standing.baseline.branch or "", 30)
        if standing.new:
            counts = f"{len(standing.new)} new, {len(standing.known)} known on {base}"
            note = f" ({counts})" if standing.known else " (new)"
        elif standing.known:
            note = f" (known on {base})"
    if job.module and f" at {job.module}" not in fitted(f"{lead}{note}: {summary}", length):
        lead += f" at {job.module}"
    return f"{lead}{note}: {summary}"


def _post(
    connection: sa.Connection,
    repository: Repository,
    source: Source,
    outcome: Outcome,
    text: str,
    job: Job | None,
) -> None:
    forge = repository.protocol
    status = Status(
        outcome=outcome,
        description=fitted(text, forge.description_length),
        url=f"{source.site}/jobs/{job.id}" if job else f"{source.site}/ops",
        context=repository.context,
        ref=source.ref,
    )
    message = Outgoing(
        kind="status",
        job_id=job.id if job else None,
        title=f"{repository.name}@{source.commit[:7]} {outcome}",
        subject=digest([repository.key, source.commit, forge.status_per_ref and source.ref]),
        # Forges count requests by token.
        destination=digest([repository.api_url, repository.token.get_secret_value()])[:16],
        address=forge.status_path(repository.name, source.commit),
        repository=repository.key,
        body=json.dumps(forge.status_body(status)),
    )
    enqueue(connection, message)
