"""The route that takes users' files."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from ..errors import ApiError
from ..store.uploads import Upload, store_upload
from ..web.guard import CurrentService, Submitter
from ..web.problems import documented
from ..web.requests import StrictQuery, body_file

router = APIRouter(tags=["uploads"], responses=documented(401, 403, 413, 422, 503, 507))
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class UploadQuery(StrictQuery):
    name: str | None = Field(
        default=None, max_length=255, description="The file's name, whose suffix gives its type."
    )


@router.post(
    "/v1/uploads",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": _BYTES}},
)
async def upload(
    request: Request, service: CurrentService, _: Submitter, query: Annotated[UploadQuery, Query()]
) -> Upload:
    """The body is the file itself: tensors, an ONNX model or a bundle. It is never run as code."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        detail = "Send the file as the whole body, not as a form: curl --data-binary @FILE."
        raise ApiError(422, "invalid-request", detail)
    limit = service.settings.max_upload_size
    async with body_file(request, limit, "an upload (PARITY_MAX_UPLOAD_SIZE)") as file:
        if not file.tell():
            raise ApiError(422, "invalid-request", "The body is empty. Send the file's bytes.")
        file.seek(0)
        return await run_in_threadpool(store_upload, service.database, file, query.name)
