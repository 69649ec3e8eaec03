"""Routes under /v1/jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError

from parity.report.schema import CaseReport, Report
from parity.spec.reader import MAX_BYTES

from ..context import Service
from ..errors import ApiError
from ..jobs import attachments, lifecycle, queries
from ..jobs.data_files import code_among, data_as_uploads
from ..jobs.needs import Label, Needs, VersionRange
from ..jobs.progress import get_progress
from ..jobs.submission import Submission, submit
from ..notify.callbacks import check_callback
from ..store.records import CaseRow, Job, Progress, State, Tags
from ..web.guard import CurrentService, Reader, Submitter, check_may_attach
from ..web.multipart import read_multipart, spec_of
from ..web.problems import documented
from ..web.requests import Cursor, Page, StrictQuery, read_body, specs_in

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=documented(401, 403, 422, 503))


class JobDetail(Job):
    progress: Progress | None = Field(description="Null once the job has ended.")
    report: Report | None = Field(description="Null until the job is done.")


class JobPage(BaseModel):
    jobs: list[Job]
    next: int | None = Field(description="The `before` of the next page; null on the last.")


class WaitQuery(StrictQuery):
    wait: float = Field(default=0, ge=0, le=3600, description="Seconds to wait for the job's end.")


class SubmitQuery(WaitQuery, Tags):
    callback: str | None = Field(default=None, description="A URL to notify when the job ends.")
    label: list[Label] = Field(default=[], max_length=20, description="What a worker must have.")
    requires: list[VersionRange] = Field(
        default=[], max_length=20, description="A worker's versions, such as torch>=2.13."
    )


class ListQuery(Page, queries.JobFilter):
    before: Cursor = Field(default=None, description="A page's `next`.")


_SPEC = {"$ref": "#/components/schemas/Spec"}
_BODY = {
    "schema": {"anyOf": [_SPEC, {"type": "array", "items": _SPEC}]},
    "example": {"model": "bert-attention", "config": {"hidden_size": 64, "num_attention_heads": 4}},
}
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "schema": {
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": {"type": "string"}, "file": {"type": "array", "items": _FILE}},
    }
}


@router.post(
    "",
    status_code=202,
    response_model=JobDetail,
    response_description="Accepted, and not ended yet.",
    responses={200: {"model": JobDetail, "description": "It ended within `wait`."}}
    | documented(409, 413, 429, 507),
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {
                "application/json": _BODY,
                "application/yaml": _BODY,
                "multipart/form-data": _FORM,
            },
        }
    },
)
async def submit_job(
    request: Request,
    service: CurrentService,
    caller: Submitter,
    query: Annotated[SubmitQuery, Query()],
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Response:
    """Takes a spec, or a list of them, as JSON or YAML under any content type. In a multipart
    form it is the field `spec`, and any other files are attached to it."""
    content_type, attached = request.headers.get("content-type", ""), []
    if content_type.startswith("multipart/"):
        form = await read_multipart(request)
        body, content_type, attached = (
            spec_of(form),
            "",
            [f for f in form.files if f.field != "spec"],
        )
    else:
        body = await read_body(request, MAX_BYTES, "a spec")

    def accept() -> Job:
        specs, cases = specs_in(body, content_type)
        if code_among(attachments.checked_names(f.name for f in attached), cases):
            check_may_attach(service, caller)
        if query.callback is not None:
            check_callback(query.callback)
        submission = Submission(
            specs=specs,
            cases=cases,
            files=attachments.store_files(service, ((f.name, f.content) for f in attached)),
            tags=Tags.model_validate(query.model_dump()),
            needs=Needs(labels=sorted(query.label), versions=sorted(query.requires)),
            idempotency_key=idempotency_key,
            submitter=caller.name,
            callback=query.callback,
        )
        return submit(service, data_as_uploads(submission))

    job = await request.app.state.waiters.wait(request, await run_in_threadpool(accept), query.wait)
    response = await run_in_threadpool(_detail, service, job)
    response.status_code = 200 if job.state.final and query.wait else 202
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return response


@router.get("")
def list_jobs(service: CurrentService, _: Reader, query: Annotated[ListQuery, Query()]) -> JobPage:
    """Newest first, without their reports."""
    with service.database.read() as connection:
        found = queries.list_jobs(connection, query.conditions(), query.limit + 1, query.before)
    page = found[: query.limit]
    return JobPage(jobs=page, next=page[-1].number if len(found) > len(page) else None)


@router.get("/{id}", response_model=JobDetail, responses=documented(404))
async def get_job(
    request: Request,
    service: CurrentService,
    _: Reader,
    id: str,
    query: Annotated[WaitQuery, Query()],
) -> Response:
    """The job, with its progress or its report."""
    job = await run_in_threadpool(queries.read_job, service, id)
    job = await request.app.state.waiters.wait(request, job, query.wait)
    return await run_in_threadpool(_detail, service, job)


@router.post("/{id}/cancel", response_model=JobDetail, responses=documented(404))
def cancel_job(service: CurrentService, caller: Submitter, id: str) -> Response:
    """Returns the job afterwards. A job that has already ended is left unchanged."""
    return _detail(service, lifecycle.cancel(service, id, caller.name))


@router.get("/{id}/cases", responses=documented(404))
def list_cases(service: CurrentService, _: Reader, id: str) -> list[CaseRow]:
    """The results so far, in brief."""
    with service.database.read() as connection:
        return queries.list_cases(connection, queries.get_job(connection, id).id)


@router.get("/{id}/cases/{index}", responses=documented(404))
def get_case(
    service: CurrentService, _: Reader, id: str, index: Annotated[int, Path(ge=0)]
) -> CaseReport:
    """One case's whole result, as soon as it has one."""
    with service.database.read() as connection:
        case = queries.get_case(connection, queries.get_job(connection, id).id, index)
    if case is None:
        raise ApiError(404, "no-such-case", f"Job {id} has no result for case {index}.")
    return case


@router.get("/{id}/log", response_class=PlainTextResponse, responses=documented(404))
def get_log(service: CurrentService, _: Reader, id: str) -> str:
    """What the job's processes have printed."""
    with service.database.read() as connection:
        return queries.get_log(connection, queries.get_job(connection, id).id)


def _detail(service: Service, job: Job) -> Response:
    progress = report = None
    try:
        with service.database.read() as connection:
            progress = get_progress(service, connection, job)
            if job.state == State.DONE:
                report = queries.report_json(connection, job.id)
    except SQLAlchemyError:
        if job.state.final:  # Otherwise answer anyway: the caller needs the new job's id.
            raise
    body = job.model_dump_json().encode()
    body = queries.with_member(
        body, "progress", progress.model_dump_json().encode() if progress else b"null"
    )
    body = queries.with_member(body, "report", report or b"null")
    return Response(body + b"\n", media_type="application/json")
