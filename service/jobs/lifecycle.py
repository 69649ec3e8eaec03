"""How a job ends. Every change to a job or its shards first locks the job's row. So if a cancel
races with a finish, or two finishes race, exactly one takes effect."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from parity.report.assembly import assemble
from parity.report.base import Verdict
from parity.report.progress import Provisional
from parity.report.schema import CaseReport, Environment, Report
from parity.report.tensors import TensorRow

from ..context import Service
from ..logs import job_context, log
from ..store.columns import now
from ..store.records import Job, State
from ..store.tables import cases, documents, jobs, shards
from .history.index import index_job
from .progress import FOUND
from .queries import get_case, get_outlines, list_cases, no_such_job, select_job
from .routing import dispatch

_ROWS = TypeAdapter(list[TensorRow])


def lock_job(connection: sa.Connection, job_id: str) -> Job | None:
    return select_job(connection, jobs.c.id == job_id, lock=True)


def cancel(service: Service, job_id: str, caller: str | None = None) -> Job:
    """Returns the job afterwards. A job that has already ended is left unchanged."""
    summary = f"Cancelled by {caller}." if caller else "Cancelled."
    with service.database.write() as connection:
        job = cancel_within(service, connection, job_id, summary)
    publish_end(service, job)
    dispatch(service)
    return job


def cancel_within(service: Service, connection: sa.Connection, job_id: str, summary: str) -> Job:
    if (job := lock_job(connection, job_id)) is None:
        raise no_such_job(job_id)
    if job.state.final:
        return job
    stages = connection.scalars(sa.select(shards.c.stage).where(shards.c.job_id == job_id))
    if unfinished := [stage[FOUND] for stage in stages if stage and stage.get(FOUND)]:
        stopped = [Provisional.model_validate_json(each).stopped(summary) for each in unfinished]
        store_cases(connection, job_id, stopped)
    found = outcome_columns(_assembled(connection, job))
    if found.pop("verdict") != Verdict.FAIL:
        return _end(service, connection, job, state=State.CANCELLED, summary=summary)
    found["summary"] = f"{summary} Of those that ran: {found['summary']}"
    return _end(service, connection, job, state=State.CANCELLED, **found)


def report_so_far(connection: sa.Connection, job: Job) -> Report:
    """Of a cancelled job. It fails if a case did, and is never a pass."""
    found = (get_case(connection, job.id, row.index) for row in list_cases(connection, job.id))
    report = _assembled(connection, job, list(filter(None, found)))
    verdict = Verdict.FAIL if report.verdict == Verdict.FAIL else Verdict.INCONCLUSIVE
    summary = f"Only {len(report.cases)} of {job.cases_total} cases ran. {job.summary}"
    return report.model_copy(update={"verdict": verdict, "summary": summary})


def _assembled(
    connection: sa.Connection, job: Job, whole: Sequence[CaseReport] | None = None
) -> Report:
    """From the `whole` cases, or else from the stored ones without their tensors."""
    document = connection.execute(documents.select().where(documents.c.job_id == job.id)).one()
    return assemble(
        document.resolved or {},
        whole or get_outlines(connection, job.id),
        Environment.model_validate_json(document.environment or "{}"),
        ((job.finished_at or now()) - (job.started_at or job.finished_at or now())).total_seconds(),
    )


def store_cases(connection: sa.Connection, job_id: str, reports: Sequence[CaseReport]) -> None:
    """Results that are already stored are kept, so a write may be tried again."""
    indices = [case.index for case in reports]
    stored = sa.select(cases.c.index).where(cases.c.job_id == job_id, cases.c.index.in_(indices))
    known = set(connection.scalars(stored))
    if rows := [case_columns(job_id, case) for case in reports if case.index not in known]:
        connection.execute(cases.insert(), rows)
        counted = jobs.update().values(cases_done=jobs.c.cases_done + len(rows))
        connection.execute(counted.where(jobs.c.id == job_id))


def case_columns(job_id: str, case: CaseReport) -> dict[str, Any]:
    return {
        "job_id": job_id,
        "index": case.index,
        "name": case.name,
        "verdict": case.verdict,
        "summary": case.summary,
        "margin": _margin([case]),
        "module": case.diagnosis and case.diagnosis.module,
        "parameters": case.parameters,
        "seconds": case.seconds,
        "outline": case.model_dump_json(exclude={"tensors"}),
        "tensors": zlib.compress(_ROWS.dump_json(case.tensors), 1),
    }


def finish(service: Service, connection: sa.Connection, job: Job, error: str | None = None) -> Job:
    """Merge the stored cases into the job's report. Pass `error` if the job could not run."""
    report = _assembled(connection, job)
    if error is None and len(report.cases) < job.cases_total:
        error = f"Only {len(report.cases)} of {job.cases_total} cases gave a result."
    if error is not None:
        report = report.model_copy(update={"verdict": Verdict.ERROR, "summary": error})
    elif job.parent_id is not None:
        report = report.model_copy(update={"summary": f"Reproduced a case of job {job.parent_id}."})
    head = documents.update().values(head=report.model_dump_json(exclude={"cases"}))
    connection.execute(head.where(documents.c.job_id == job.id))
    return _end(service, connection, job, state=State.DONE, **outcome_columns(report))


def outcome_columns(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "summary": report.summary[:1000],
        "margin": _margin(report.cases),
        "module": report.diagnosis and report.diagnosis.module,
    }


def publish_end(service: Service, job: Job) -> None:
    """Log the end and wake waiting requests. Call it after the transaction has committed."""
    with job_context(job.id):
        log.info("Ended as %s: %s", job.verdict or job.state, job.summary)
    for listener in service.on_finished:
        listener(job.id)


def _end(service: Service, connection: sa.Connection, job: Job, **columns: Any) -> Job:
    connection.execute(shards.delete().where(shards.c.job_id == job.id))
    update = jobs.update().where(jobs.c.id == job.id).values(finished_at=now(), **columns)
    ended = Job.model_validate(connection.execute(update.returning(jobs)).one())
    index_job(connection, job.id)
    for hook in service.finish_hooks if job.parent_id is None else ():
        hook(connection, ended)
    return ended


def _margin(reports: Iterable[CaseReport]) -> float | None:
    """SQLite stores NaN as null, which would read as nothing measured, so it counts as infinite."""
    margins = (case.coverage.margin for case in reports)
    return max((math.inf if math.isnan(m) else m for m in margins if m is not None), default=None)
