"""Reports a job's state to its forge, as the status of its commit."""

import json
import re
from typing import Any, cast

import sqlalchemy as sa

from parity.report.base import Verdict

from ..context import Service
from ..jobs.history.baseline import BaselineComparison, around, compare_with_baseline
from ..jobs.history.branch import on_branch
from ..jobs.history.index import HISTORY_LOCK
from ..jobs.planning import digest
from ..jobs.queries import get_job, list_jobs
from ..notify.exchange import Rejected, ask
from ..notify.outbox import ClaimedMessage, NewMessage, enqueue
from ..notify.sender import Request, pause_asked, send_due
from ..store.records import Job, State
from ..store.tables import jobs, messages, spec_runs, stale_statuses
from .app_tokens import token_for
from .protocols.base import Status, StatusOutcome
from .repositories import Repository, find_repository, get_repository
from .source import Source


def jobs_of_commit(connection: sa.Connection, repository: Repository, commit: str) -> list[Job]:
    """The commit's jobs that came from webhooks and were not cancelled, newest first."""
    from_hook = [jobs.c.repository == repository.name, jobs.c.source.is_not(None)]
    wanted = [jobs.c.commit == commit, jobs.c.state != State.CANCELLED]
    return list_jobs(connection, from_hook + wanted)


def queue_status(connection: sa.Connection, repository: Repository, job: Job) -> None:
    source = Source.model_validate(job.source)
    if job.state == State.CANCELLED:
        # The commit may be on another branch too, whose verdict must not be overwritten.
        others = jobs_of_commit(connection, repository, source.commit)
        if repository.protocol.status_per_ref:
            others = [other for other in others if other.branch == job.branch]
        if others and others[0].state != State.DONE:
            return
        job = others[0] if others else job
    outcome: StatusOutcome
    if job.state == State.DONE:
        outcome = cast(StatusOutcome, job.verdict)
        text = _verdict(connection, job, repository.protocol.description_length)
    elif job.state == State.CANCELLED:
        outcome, text = "cancelled", job.summary or "Cancelled."
    else:
        outcome, text = "pending", f"Running {repository.spec}."
    _add_to_outbox(connection, repository, source, outcome, text, job)


def queue_held_status(connection: sa.Connection, repository: Repository, source: Source) -> None:
    text = "This commit is from a fork, and runs once an operator approves it."
    _add_to_outbox(connection, repository, source, "pending", text, None)


def queue_final_status(connection: sa.Connection, job: Job) -> None:
    """For a job that has ended, if it came from a repository that is still registered."""
    source = Source.of(job)
    if source and (repository := find_repository(connection, source.repository)):
        queue_status(connection, repository, job)
        connection.execute(stale_statuses.insert(), {"job_id": job.id})


def revise_statuses(service: Service) -> None:
    """A commit that ends after its descendants may turn out to have brought their failure. This
    follows the job's own transaction, which cannot see a job that ends at the same moment."""
    oldest = sa.select(stale_statuses.c.job_id).limit(1)
    while True:
        with service.database.read() as connection:
            if connection.scalar(oldest) is None:
                return
        with service.database.write(HISTORY_LOCK) as connection:
            if job_id := connection.scalar(oldest):
                connection.execute(stale_statuses.delete().where(stale_statuses.c.job_id == job_id))
                _revise_from(connection, get_job(connection, job_id))


def _revise_from(connection: sa.Connection, ended: Job) -> None:
    source = Source.model_validate(ended.source)
    repository = find_repository(connection, source.repository)
    # Any other branch's commits are compared with the base, not with each other.
    if repository is None or ended.branch != source.base_branch:
        return
    spec = spec_runs.c.history_key == ended.history_key
    branch = around(connection, ended, [spec, on_branch(ended.branch)])
    own = branch.commit_of[ended.number]
    for commit in branch.commits:
        run = commit.runs[-1]
        if (commit is own or commit.follows(own)) and run.verdict not in (None, Verdict.PASS):
            job = get_job(connection, run.id)
            if job.source and job.state == State.DONE:
                text = _verdict(connection, job, repository.protocol.description_length)
                if _is_outdated(connection, repository, job, text):
                    queue_status(connection, repository, job)


def _is_outdated(connection: sa.Connection, repository: Repository, job: Job, text: str) -> bool:
    """Whether the commit's status is this job's, and says something else."""
    subject = _subject(repository, Source.model_validate(job.source))
    query = messages.select().where(messages.c.subject == subject).order_by(messages.c.id.desc())
    last = connection.execute(query.limit(1)).first()
    wanted = fit_line(text, repository.protocol.description_length)
    return bool(last and last.job_id == job.id and json.loads(last.body)["description"] != wanted)


def send_statuses(service: Service) -> None:
    def make_request(message: ClaimedMessage) -> Request:
        with service.database.read() as connection:
            repository = get_repository(connection, str(message.repository))
        api, token = repository.api_url, token_for(repository)
        headers = repository.protocol.api_headers(token)

        def listed(path: str) -> Any:
            try:
                return ask(api + path, headers)
            except Rejected as error:
                # A project with its pipelines or merge requests turned off says one of these.
                if error.reply.status in (403, 404) and not pause_asked(*error.reply):
                    return []
                raise

        posts = repository.protocol.status_posts(message.address, json.loads(message.body), listed)
        return Request(
            posts=[(api + path, json.dumps(body)) for path, body in posts],
            headers=headers,
            secret=token,
            # Not 401, 403 or 404: a new token may cure those.
            permanent_errors=(400, 410, 422),
            is_duplicate=repository.protocol.is_duplicate_status,
        )

    send_due(service, "status", make_request)
    revise_statuses(service)


def fit_line(text: str, length: int) -> str:
    """One line of at most `length` characters. GitHub rejects characters of four UTF-8 bytes."""
    line = re.sub("[^\x20-\x7e\xa0-\ud7ff\ue000-\uffff]", "?", " ".join(text.split()))
    return line if len(line) <= length else f"{line[: length - 3]}..."


def _verdict(connection: sa.Connection, job: Job, length: int) -> str:
    lead, summary = str(job.verdict).upper(), job.summary or ""
    note = ""
    if job.verdict != Verdict.PASS and (comparison := compare_with_baseline(connection, job)):
        note = _label(comparison)
    if job.module and f" at {job.module}" not in fit_line(f"{lead}{note}: {summary}", length):
        lead += f" at {job.module}"
    return f"{lead}{note}: {summary}"


def _label(comparison: BaselineComparison) -> str:
    if comparison.baseline is None:
        return " (order of commits unknown)"
    base, count = fit_line(comparison.baseline.branch or "", 30), len(comparison.suspects) + 1
    new = f"new in the last {count} commits" if comparison.suspects else "new"
    if comparison.new and comparison.known:
        return f" ({len(comparison.new)} {new}, {len(comparison.known)} known on {base})"
    return f" ({new})" if comparison.new else f" (known on {base})" if comparison.known else ""


def _subject(repository: Repository, source: Source) -> str:
    return digest(
        [repository.key, source.commit, repository.protocol.status_per_ref and source.ref]
    )


def _add_to_outbox(
    connection: sa.Connection,
    repository: Repository,
    source: Source,
    outcome: StatusOutcome,
    text: str,
    job: Job | None,
) -> None:
    forge = repository.protocol
    status = Status(
        outcome=outcome,
        description=fit_line(text, forge.description_length),
        url=f"{source.site}/jobs/{job.id}" if job else f"{source.site}/ops",
        context=repository.context,
        ref=source.ref,
    )
    message = NewMessage(
        kind="status",
        job_id=job.id if job else None,
        title=f"{repository.name}@{source.commit[:7]} {outcome}",
        subject=_subject(repository, source),
        # Forges apply their rate limits per token.
        destination=digest([repository.api_url, repository.token.get_secret_value()])[:16],
        address=forge.status_path(repository.name, source.commit),
        repository=repository.key,
        body=json.dumps(forge.status_body(status)),
    )
    enqueue(connection, message)
