"""One job: its page, its log, what can be done to it, and its downloads."""

from collections import Counter
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from fastapi import Query, Request, Response
from pydantic import Field

from parity.report.base import Verdict
from parity.report.junit import render_junit
from parity.report.schema import Report
from parity.spec.loading import specs_from_data

from ...context import Service
from ...errors import ApiError
from ...forges import approval
from ...jobs import attachments, lifecycle
from ...jobs import queries as stored
from ...jobs.data_files import describe_files, uploads_in
from ...jobs.history.baseline import compare_with_baseline
from ...jobs.history.results import origins
from ...jobs.progress import get_progress
from ...jobs.submission import Submission
from ...store.records import Job, State, Tags
from ...web.guard import CurrentService, Reader, Submitter, check_may_attach
from .. import queries
from ..export import standalone_page
from ..links import ServedLinks
from ..responses import (
    PageQuery,
    PostedForm,
    page,
    page_router,
    public_address,
    redirect,
    root,
    submit_form,
)
from ..views.cases import headline_case, worst_first
from ..views.log import last_lines

router = page_router()
_CASES, _LOG_TAIL, _LOG_PAGE = 25, 100, 5000
# Of a longer list, the page shows only the spec of the case that it details.
_SPECS = 20
_MEDIA_TYPES = {"json": "application/json", "xml": "application/xml", "html": "text/html"}


class CasesQuery(PageQuery):
    verdict: Verdict | None = None
    page: int = Field(default=1, ge=1, le=10**6)


@router.get("/jobs/{id}")
def job_page(
    request: Request,
    service: CurrentService,
    caller: Reader,
    id: str,
    query: Annotated[CasesQuery, Query()],
) -> Response:
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
        values = _progress_values(request, service, connection, job)
        rows = values["rows"]
        matching = worst_first([row for row in rows if query.verdict in (None, row.verdict)])
        listed = matching[(query.page - 1) * _CASES :][:_CASES]
        first = headline_case(rows) if job.state.final else None
        environment = queries.environment_of(connection, job.id)
        submitted = stored.get_specs(connection, job.id)
        attached = attachments.get_files(connection, job.id)
        position = None
        if submitted and submitted[_SPECS:]:
            position = origins(submitted)[first.index].position if first else 0
            spec = queries.spec_at(connection, job.id, position)
        else:
            spec = queries.spec_of(connection, job.id)
        values.update(
            case=first and stored.get_case(connection, job.id, first.index),
            comparison=compare_with_baseline(connection, job) if job.verdict else None,
            measured=queries.measurements(connection, job.id, [row.index for row in listed]),
            submitted=submitted,
            sandboxed=bool(attached),
            attached=describe_files(connection, {**uploads_in(connection, submitted), **attached}),
        )
    return page(
        request,
        caller,
        "job.html",
        **values,
        query=query,
        listed=listed,
        more=len(matching) > query.page * _CASES,
        counts=Counter(row.verdict for row in rows),
        spec=spec,
        spec_position=position,
        environment=environment,
    )


@router.get("/jobs/{id}/progress")
def progress(request: Request, service: CurrentService, caller: Reader, id: str) -> Response:
    """What the page of an unfinished job polls."""
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
        if job.state.final:
            return redirect(request, f"/jobs/{job.id}")
        values = _progress_values(request, service, connection, job)
    return page(request, caller, "progress.html", **values)


def _progress_values(
    request: Request, service: Service, connection: sa.Connection, job: Job
) -> dict[str, Any]:
    return {
        "job": job,
        "progress": get_progress(service, connection, job),
        "rows": stored.list_cases(connection, job.id),
        "log": last_lines(stored.get_log(connection, job.id), _LOG_TAIL),
        "links": ServedLinks(f"{root(request)}/jobs/{job.id}"),
    }


@router.get("/jobs/{id}/log")
def log_page(request: Request, service: CurrentService, caller: Reader, id: str) -> Response:
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
        lines = last_lines(stored.get_log(connection, job.id), _LOG_PAGE)
    return page(request, caller, "log.html", job=job, log=lines)


@router.post("/jobs/{id}/cancel")
def cancel(request: Request, service: CurrentService, caller: Submitter, id: str) -> Response:
    return redirect(request, f"/jobs/{lifecycle.cancel(service, id, caller.name).id}")


@router.post("/jobs/{id}/again")
def run_again(
    request: Request, service: CurrentService, caller: Submitter, id: str, posted: PostedForm
) -> Response:
    with service.database.read() as connection:
        job = stored.get_job(connection, id)
        specs, needs = stored.get_specs(connection, id), stored.get_needs(connection, id)
        files = attachments.get_files(connection, id)
    if files:
        check_may_attach(service, caller)
    if job.source is not None:
        again = approval.rerun(service, job, submitter=caller.name)
    else:
        submission = Submission(
            specs=specs_from_data(specs or []),
            tags=Tags.model_validate(job.model_dump()),
            needs=needs,
            files=files,
            submitter=caller.name,
        )
        again = submit_form(service, posted, submission)
    return redirect(request, f"/jobs/{again.id}")


@router.get("/jobs/{id}/report.{suffix}")
def download(
    request: Request,
    service: CurrentService,
    _: Reader,
    id: str,
    suffix: Literal["json", "xml", "html"],
) -> Response:
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
        content = stored.report_json(connection, job.id)
        if job.state == State.CANCELLED and job.cases_done:
            content = lifecycle.report_so_far(connection, job).model_dump_json().encode()
    if content is None:
        raise ApiError(409, "no-report", f"Job #{job.number} is {job.state}, and has no report.")
    if suffix != "json":
        report = Report.model_validate_json(content)
        url = f"{public_address(request)}/jobs/{job.id}"
        tags = job.model_dump(include=set(Tags.model_fields), exclude_none=True)
        text = standalone_page(report, job) if suffix == "html" else render_junit(report, url, tags)
        content = text.encode()
    headers = {"Content-Disposition": f'attachment; filename="parity-{job.number}.{suffix}"'}
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[suffix])
