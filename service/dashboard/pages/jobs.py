"""The list of jobs."""

from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import Field

from ...jobs.progress import stalled_jobs
from ...jobs.queries import JobFilter, count_jobs, list_jobs
from ...store.records import Tags
from ...store.tables import jobs
from ...web.guard import CurrentService, Reader
from ...web.requests import Cursor
from .. import queries
from ..examples import EXAMPLES
from ..responses import PageQuery, page, page_router, public_address
from ..views.form import curl

router = page_router()
PAGE = 50
Status = Literal[
    "fail", "error", "inconclusive", "pass", "running", "stalled", "queued", "cancelled"
]
Search = Annotated[str | None, Field(max_length=200)]


class ListQuery(PageQuery, Tags):
    status: Status | None = None
    q: Search = None
    model: str | None = Field(default=None, max_length=300)
    before: Cursor = None
    after: Cursor = None

    @property
    def exact(self) -> dict[str, object]:
        """The filters that links set, and that the page offers to remove."""
        return self.model_dump(include={"model", *Tags.model_fields}, exclude_none=True)


@router.get("/")
def jobs_page(
    request: Request, service: CurrentService, caller: Reader, query: Annotated[ListQuery, Query()]
) -> Response:
    with service.database.read() as connection:
        if not queries.has_jobs(connection):
            command = curl(public_address(request), EXAMPLES[1].text, token=bool(caller.name))
            return page(request, caller, "welcome.html", examples=EXAMPLES, command=command)
        where = JobFilter.model_validate(query.exact).conditions()
        if words := queries.matching(query.q):
            where = queries.narrow_to_numbers(connection, where + words)
        counts = count_jobs(connection, where, stalled := stalled_jobs(service, connection))
        where += queries.with_status(query.status, stalled)
        if query.after is not None:
            where.append(jobs.c.number > query.after)
        forwards = query.after is None
        found = list_jobs(connection, where, PAGE + 1, query.before, newest_first=forwards)
        shown = found[:PAGE] if forwards else found[:PAGE][::-1]
    more = len(found) > PAGE
    return page(
        request,
        caller,
        "jobs.html",
        query=query,
        counts=counts,
        stalled=stalled,
        examples=EXAMPLES,
        jobs=shown,
        novelties=queries.novelties(service.database, shown),
        older=more if forwards else True,
        newer=query.before is not None if forwards else more,
    )
