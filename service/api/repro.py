"""A failing case as a zip file, which a worker makes when it is first asked for."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from ..context import Service
from ..errors import ApiError
from ..jobs.reproductions import reproduction_upload, request_reproduction
from ..store.records import Job, State
from ..store.uploads import read_upload
from ..web.guard import CurrentService, Submitter
from ..web.problems import documented
from ..web.requests import StrictQuery

router = APIRouter(tags=["jobs"], responses=documented(401, 403, 404, 409, 422, 429, 503))
_ZIP = "application/zip"
_RETRY_SECONDS = "2"


class ReproQuery(StrictQuery):
    # Under the minute after which proxies commonly give up on a silent request.
    wait: float = Field(default=50, ge=0, le=3600, description="Seconds to wait for the file.")


class Pending(BaseModel):
    state: State
    detail: str = "The reproduction is being made and confirmed. Ask again."


@router.get(
    "/v1/jobs/{id}/cases/{index}/repro.zip",
    response_class=Response,
    responses={
        200: {"content": {_ZIP: {"schema": {"type": "string", "format": "binary"}}}},
        202: {"model": Pending, "description": "Not ready within `wait`."},
    },
)
async def get_reproduction(
    request: Request,
    service: CurrentService,
    _: Submitter,
    id: str,
    index: Annotated[int, Path(ge=0)],
    query: Annotated[ReproQuery, Query()],
) -> Response:
    """The case's spec, tensors, code and a script, confirmed to fail in a fresh process.

    This needs the submit scope, because it runs a job and returns the candidate's source code.
    """
    repro_job = await run_in_threadpool(request_reproduction, service, id, index)
    repro_job = await request.app.state.waiters.wait(request, repro_job, query.wait)
    if not repro_job.state.final:
        # `Refresh` makes a browser that followed a plain link try again by itself.
        headers = {"Retry-After": _RETRY_SECONDS, "Refresh": _RETRY_SECONDS}
        return JSONResponse(Pending(state=repro_job.state).model_dump(), 202, headers)
    upload_id = await run_in_threadpool(_upload_of, service, repro_job)
    name = f"reproduction-{id}-{index}.zip"
    return StreamingResponse(
        read_upload(service.database, upload_id),
        media_type=_ZIP,
        headers={"Content-Disposition": f'attachment; filename="{name}"'},
    )


def _upload_of(service: Service, repro_job: Job) -> str:
    with service.database.read() as connection:
        upload_id = reproduction_upload(connection, repro_job)
    if upload_id is None:
        raise ApiError(409, "not-reproduced", repro_job.summary or "No reproduction was made.")
    return upload_id
