"""A failing case's reproduction: where its making stands, and then the file."""

from typing import Annotated, Any

from fastapi import Path, Request, Response

from ...jobs import queries as stored
from ...jobs.progress import get_progress
from ...jobs.reproductions import reproduction_upload, request_reproduction
from ...web.guard import CurrentService, Submitter
from ..responses import is_htmx, page, page_router

router = page_router()


@router.get("/jobs/{id}/cases/{index}/reproduction")
def reproduction(
    request: Request,
    service: CurrentService,
    caller: Submitter,
    id: str,
    index: Annotated[int, Path(ge=0)],
) -> Response:
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
    making = request_reproduction(service, job.id, index)
    with service.database.read() as connection:
        progress = get_progress(service, connection, making)
        ready = reproduction_upload(connection, making) is not None
    values: dict[str, Any] = {
        "job": job,
        "index": index,
        "making": making,
        "progress": progress,
        "ready": ready,
    }
    template = "parts/making.html" if is_htmx(request) else "reproduction.html"
    return page(request, caller, template, **values)
