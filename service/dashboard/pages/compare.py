"""Any two jobs side by side."""

from collections import Counter
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.changes import CHANGES, case_changes
from ...web.guard import CurrentService, Reader
from .. import queries
from ..responses import PageQuery, page, page_router
from ..views.differences import differences
from ..views.side_by_side import modules_beside, tensors_beside

router = page_router()
_CHANGES = 200


class CompareQuery(PageQuery):
    a: str | None = Field(default=None, max_length=100)
    b: str | None = Field(default=None, max_length=100)
    #: The index in B of the case whose tensors are shown.
    case: int | None = Field(default=None, ge=0)


@router.get("/compare")
def compare(
    request: Request,
    service: CurrentService,
    caller: Reader,
    query: Annotated[CompareQuery, Query()],
) -> Response:
    if query.a is None or query.b is None:
        return page(request, caller, "compare.html", query=query, pair=None, problem=None)
    with service.database.read() as connection:
        try:
            pair = [stored.find_job(connection, key) for key in (query.a, query.b)]
        except ApiError as error:
            values = {"query": query, "pair": None, "problem": error.detail}
            return page(request, caller, "compare.html", error.status, **values)
        changes = sorted(case_changes(connection, *pair), key=lambda c: CHANGES.index(c.kind))
        both = [(c.before, c.after) for c in changes if c.before and c.after]
        rows = min(both, key=lambda each: each[1].index != query.case, default=())
        reports = [
            stored.get_case(connection, job.id, row.index)
            for job, row in zip(pair, rows, strict=False)
        ]
        specs, environments = zip(*(queries.setup_of(connection, j.id) for j in pair), strict=True)
    counts, shown = Counter(change.kind for change in changes), list(filter(None, reports))
    return page(
        request,
        caller,
        "compare.html",
        query=query,
        pair=pair,
        problem=None,
        changes=changes[:_CHANGES],
        counts={kind: counts[kind] for kind in CHANGES if counts[kind]},
        shown=shown,
        tensors=tensors_beside(*shown) if shown else [],
        modules=modules_beside(*shown) if shown else [],
        specs=differences(*specs) if all(specs) else None,
        environments=differences(*(each.model_dump() for each in environments))
        if all(each.versions for each in environments)
        else None,
    )
