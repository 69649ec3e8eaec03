"""Checks a new job, and stores it in one transaction."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from parity.core.errors import SpecError, shown
from parity.report.assembly import resolved
from parity.spec.cases import Case, expand
from parity.spec.paths import LocalPath
from parity.spec.schema import Spec

from ..context import Service
from ..errors import ApiError
from ..logs import job_context, log
from ..store.columns import now
from ..store.records import Job, Offer, State, Tags
from ..store.tables import callbacks, documents, jobs
from ..store.uploads import PREFIX, mark_used
from . import planning
from .attachments import Files, claim_files
from .confinement import access_needed, check_hosts, check_paths
from .history.index import index_job
from .model_sizes import check_sizes
from .needs import Access, Needs, check_memory
from .routing import dispatch, live_workers

# A worker needs this long at worst to import torch and find its devices.
_WORKER_START_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class Submission:
    """Either `specs`, or a `source` from which a worker will get them, with a `name`."""

    specs: Sequence[Spec] = ()
    source: Mapping[str, Any] | None = None
    files: Files = field(default_factory=dict)
    #: The specs' cases, if the caller has them already.
    cases: Sequence[Case] | None = None
    name: str = ""
    tags: Tags = field(default_factory=Tags)
    needs: Needs = field(default_factory=Needs)
    idempotency_key: str | None = None
    submitter: str | None = None
    #: A URL to notify when the job ends. The caller runs `check_callback` on it first.
    callback: str | None = None
    #: For a job that makes a reproduction: the id of the job, and the index of the case.
    reproduces: tuple[str, int] | None = None

    @property
    def fingerprint(self) -> str:
        specs = [spec.to_data() for spec in self.specs]
        needs = self.needs.model_dump(exclude=set(Access.model_fields))
        routing = [self.tags.model_dump(), needs, self.callback]
        return planning.digest([specs, self.source, *routing, *filter(None, [dict(self.files)])])


class _Checked(NamedTuple):
    cases: list[Case]
    uploaded: list[LocalPath]
    sizes_known: bool


def submit(service: Service, submission: Submission) -> Job:
    """The new job, or the one that its idempotency key already made.

    Raises `SpecError` for what the service may not or cannot run, and `ApiError`.
    """
    checked = _check(service, submission)
    try:
        with service.database.write() as connection:
            job = _store(service, connection, submission, checked)
    except IntegrityError:  # The same key, from two requests at once.
        with service.database.read() as connection:
            if (earlier := _job_with_same_key(connection, submission)) is None:
                raise
        return earlier
    dispatch(service)
    return job


def submit_within(service: Service, connection: sa.Connection, submission: Submission) -> Job:
    """`submit` inside the caller's transaction. Call `dispatch` after it, or the job waits 1 s."""
    return _store(service, connection, submission, _check(service, submission))


class Outlook(NamedTuple):
    #: Why the job would have to wait for a worker, if so.
    waits: str | None = None
    #: False if the model's own sizes are left for the worker to check the spec against.
    sizes_known: bool = True


def check_specs(service: Service, submission: Submission) -> Outlook:
    """Raises what `submit` would."""
    cases, _, sizes_known = _check(service, submission)
    with service.database.read() as connection:
        offers = [worker.offer for worker in live_workers(service, connection)]
    needs = _needs(service, submission, cases, offers)
    return Outlook(needs.with_cases(cases).why_blocked(offers) if offers else None, sizes_known)


def _needs(
    service: Service, submission: Submission, cases: Sequence[Case], offers: Sequence[Offer]
) -> Needs:
    if submission.source is not None:
        return submission.needs
    folders, start = service.settings.allowed_folders, _start(service, submission)
    access = access_needed(cases, start, offers, folders, uploads=bool(submission.files))
    return submission.needs.model_copy(update=dict(access))


def _check(service: Service, submission: Submission) -> _Checked:
    cases = list(submission.cases or expand(submission.specs))
    if submission.source is not None:
        return _Checked(cases, [], sizes_known=False)
    settings, one_host = service.settings, service.database.is_sqlite
    uploaded = check_paths(
        cases, settings.allowed_folders, exist=one_host, attached=submission.files
    )
    check_hosts(cases, settings.allowed_hosts)
    check_memory(cases, settings.max_case_memory, "PARITY_MAX_CASE_MEMORY")
    sizes_known = bool(submission.reproduces) or check_sizes(
        cases, _start(service, submission), submission.files
    )
    if one_host:
        _check_host(service, cases)
    return _Checked(cases, uploaded, sizes_known)


def _start(service: Service, submission: Submission) -> Path | None:
    """Where its relative paths start, unless that is among its own files."""
    folders = service.settings.allowed_folders
    return folders[0].expanduser().absolute() if folders and not submission.files else None


def _check_host(service: Service, cases: Sequence[Case]) -> None:
    """Refuse a job that needs hardware this host lacks: with SQLite, no other host can join."""
    needs = Needs().with_cases(cases)
    if set(needs.devices) <= {"cpu"} and not needs.memory:
        return
    if service.worker_ready:
        service.worker_ready.wait(_WORKER_START_SECONDS)
    with service.database.read() as connection:
        offers = [worker.offer for worker in live_workers(service, connection)]
    if not offers:
        return
    for device in needs.devices:
        if all(device in needs.absent_devices(offer) for offer in offers):
            present = sorted({"cpu"}.union(*(offer.devices for offer in offers)))
            raise SpecError.at(
                "device",
                f"This machine has no {device!r}. Write auto, or one of: {', '.join(present)}.",
            )
    if not any(needs.fits(offer) for offer in offers):
        check_memory(cases, max(offer.memory for offer in offers), "PARITY_JOB_MEMORY")


def _store(
    service: Service, connection: sa.Connection, submission: Submission, checked: _Checked
) -> Job:
    cases, uploaded, _ = checked
    if earlier := _job_with_same_key(connection, submission):
        return earlier
    _check_queue_length(service, connection)
    for local in uploaded:
        if not mark_used(connection, local.text.removeprefix(PREFIX)):
            raise SpecError.at(
                local.field,
                f"There is no {shown(local.text)}. Send the file to POST /v1/uploads, and write "
                "the `path` that it answers with.",
            )
    claim_files(connection, submission.files)
    offers = [each.offer for each in live_workers(service, connection)] if cases else []
    needs = _needs(service, submission, cases, offers)
    insert = jobs.insert().returning(jobs)
    job = Job.model_validate(connection.execute(insert, _columns(submission, cases)).one())
    document = {
        "job_id": job.id,
        "needs": needs.model_dump_json(),
        "files": submission.files or None,
    }
    connection.execute(documents.insert(), document | spec_columns(submission.specs))
    index_job(connection, job.id)
    parts = planning.split(cases)
    planning.add_shards(connection, job.id, needs, parts if parts else [None])
    if submission.callback is not None:
        site = submission.source["site"] if submission.source else service.settings.base_url
        row = {"job_id": job.id, "url": submission.callback, "site": site}
        connection.execute(callbacks.insert(), row)
    with job_context(job.id):
        log.info("Accepted %s", job.name)
    return job


def spec_columns(specs: Sequence[Spec]) -> dict[str, Any]:
    if not specs:
        return {"specs": None, "resolved": None}
    return {"specs": [spec.to_data() for spec in specs], "resolved": resolved(specs)}


def _columns(submission: Submission, cases: Sequence[Case]) -> dict[str, Any]:
    specs, repository = submission.specs, submission.tags.repository
    if cases:
        described = planning.describe_job(specs, cases)
        history = planning.history_key(specs, repository)
    else:
        described = {"model": "", "reference": "", "candidate": "", "cases_total": 0}
        history = planning.digest([repository, submission.name])[:16]
    parent_id, parent_case = submission.reproduces or (None, None)
    if parent_id is not None:
        # Below zero, so that it takes none of the numbers that people see.
        described |= {"cases_total": 0, "number": -1 - secrets.randbelow(2**53)}
        history = parent_id
    return {
        **described,
        "parent_id": parent_id,
        "parent_case": parent_case,
        **submission.tags.model_dump(),
        "id": secrets.token_hex(8),
        "name": submission.name or described.get("name", ""),
        "state": State.QUEUED,
        "cases_done": 0,
        "history_key": history,
        "submitter": submission.submitter,
        "created_at": now(),
        "source": submission.source,
        "idempotency_key": submission.idempotency_key,
        "request_hash": submission.idempotency_key and submission.fingerprint,
    }


def _job_with_same_key(connection: sa.Connection, submission: Submission) -> Job | None:
    if (key := submission.idempotency_key) is None:
        return None
    row = connection.execute(jobs.select().where(jobs.c.idempotency_key == key)).first()
    if row is None:
        return None
    if row.request_hash != submission.fingerprint:
        raise ApiError(
            409,
            "idempotency-conflict",
            f"The Idempotency-Key {shown(key)} already made job {row.id} from another spec or "
            "other tags. Use a new key for each distinct job.",
        )
    return Job.model_validate(row)


def _check_queue_length(service: Service, connection: sa.Connection) -> None:
    limit = service.settings.max_queued_jobs
    queued = sa.select(sa.func.count()).where(jobs.c.state == State.QUEUED)
    if connection.execute(queued).scalar_one() >= limit:
        raise ApiError(
            429,
            "queue-full",
            f"The queue is at its limit of {limit:,} jobs (PARITY_MAX_QUEUED_JOBS). "
            "Try again later, or add workers.",
            {"Retry-After": "5"},
        )
