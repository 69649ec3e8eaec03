"""The route that takes git's order of commits, for jobs that are tagged with one."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from parity.core.errors import shown

from ..errors import ApiError
from ..jobs.history.parents import Witness, store_parents
from ..web.guard import CurrentService, Submitter
from ..web.problems import documented
from ..web.requests import StrictQuery, read_body

router = APIRouter(prefix="/v1/commits", tags=["jobs"], responses=documented(401, 403, 422, 503))
# About 12,000 commits, which are stored within a second.
_MAX_BYTES = 2**20
_WHOLE_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class CommitsQuery(StrictQuery):
    repository: str | None = Field(default=None, max_length=300, description="As in jobs' tags.")


class Received(BaseModel):
    commits: int


@router.post(
    "",
    responses=documented(413),
    openapi_extra={"requestBody": {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def send_commits(
    request: Request, service: CurrentService, _: Submitter, query: Annotated[CommitsQuery, Query()]
) -> Received:
    """Takes the output of `git rev-list --parents`: on each line, a commit and then its parents."""
    parents = {}
    body = await read_body(request, _MAX_BYTES, "a list of commits")
    for names in filter(None, map(str.split, body.decode(errors="replace").splitlines())):
        if wrong := next((name for name in names if not _WHOLE_HASH.fullmatch(name)), None):
            raise ApiError(
                422,
                "invalid-request",
                f"{shown(wrong)} is not a commit's whole hash. Send the output of `git rev-list "
                "--parents -1000 HEAD` with `curl --data-binary @-`.",
            )
        parents[names[0]] = names[1:]

    def store() -> None:
        with service.database.write() as connection:
            store_parents(connection, query.repository, parents, Witness.CLIENT)

    await run_in_threadpool(store)
    return Received(commits=len(parents))
