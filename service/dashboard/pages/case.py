"""One case, with one of its tensors in a panel."""

from collections import Counter
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from ...errors import ApiError
from ...jobs import queries as stored
from ...web.guard import CurrentService, Reader
from ..links import ServedLinks
from ..responses import PageQuery, page, page_router, root
from ..views.tensors import Column, headline_tensor, ordered

router = page_router()
_TENSORS = 100


class TensorsQuery(PageQuery):
    tensor: int | None = Field(default=None, ge=0)
    kind: str | None = Field(default=None, max_length=100)
    sort: Column = "ratio"
    reverse: bool = False
    page: int = Field(default=1, ge=1, le=10**6)


@router.get("/jobs/{id}/cases/{index}")
def case_page(
    request: Request,
    service: CurrentService,
    caller: Reader,
    id: str,
    index: int,
    query: Annotated[TensorsQuery, Query()],
) -> Response:
    with service.database.read() as connection:
        job = stored.find_job(connection, id)
        case = stored.get_case(connection, job.id, index)
        cases = stored.list_cases(connection, job.id)
    if case is None:
        raise ApiError(404, "no-such-case", f"Job #{job.number} has no result for case {index}.")
    if query.tensor is None:
        chosen = headline_tensor(case)
    elif query.tensor < len(case.tensors):
        chosen = query.tensor, case.tensors[query.tensor]
    else:
        raise ApiError(404, "no-such-tensor", f"This case has no tensor number {query.tensor}.")
    not_passed = [each.index for each in cases if each.verdict != "pass"]
    rows = ordered(case.tensors, query.sort, query.reverse)
    rows = [entry for entry in rows if query.kind in (None, entry[1].kind)]
    return page(
        request,
        caller,
        "case.html",
        job=job,
        case=case,
        query=query,
        chosen=chosen,
        tensors=rows[(query.page - 1) * _TENSORS :][:_TENSORS],
        more=len(rows) > query.page * _TENSORS,
        kinds=Counter(row.kind for row in case.tensors),
        previous=max((other for other in not_passed if other < index), default=None),
        next=min((other for other in not_passed if other > index), default=None),
        links=ServedLinks(f"{root(request)}/jobs/{job.id}"),
    )
