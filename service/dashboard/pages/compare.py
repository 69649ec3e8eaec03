"""Any two jobs side by side."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.history.changes import CHANGES, CaseChange, case_changes
from ...jobs.history.results import Result
from ...web.guard import CurrentService, Reader
from .. import queries
from ..responses import PageQuery, page, page_router
from ..views.differences import between_specs, differences
from ..views.side_by_side import modules_beside, tensors_beside

router = page_router()
_CHANGES = 200


class CompareQuery(PageQuery):
    a: str | None = Field(default=None, max_length=100)
    b: str | None = Field(default=None, max_length=100)
    #: The index in B of the case whose tensors are shown.
    case: int | None = Field(default=None, ge=0)


def _sides(changes: Sequence[CaseChange]) -> tuple[list[Result | None], list[Result | None]]:
    return [each.before for each in changes], [each.after for each in changes]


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
        listed = changes[:_CHANGES]
        rows = [
            stored.case_rows(connection, job.id, [each.case for each in own if each])
            for job, own in zip(pair, _sides(listed), strict=True)
        ]
        chosen = (each for each in changes if each.after and each.after.case == query.case)
        detailed = [*islice(chosen, 1), *listed][:1]
        shown = [
            stored.get_case(connection, job.id, each.case) if each else None
            for job, own in zip(pair, _sides(detailed), strict=True)
            for each in own
        ]
        specs = [stored.get_specs(connection, job.id) for job in pair]
        # Filled in, a default that changed between two releases shows too. That is slow for a list.
        if not any(each and each[1:] for each in specs):
            specs = [queries.spec_of(connection, job.id) for job in pair]
        environments = [queries.environment_of(connection, job.id) for job in pair]
    counts = Counter(change.kind for change in changes)
    return page(
        request,
        caller,
        "compare.html",
        query=query,
        pair=pair,
        problem=None,
        changes=listed,
        rows=rows,
        counts={kind: counts[kind] for kind in CHANGES if counts[kind]},
        shown=shown,
        tensors=tensors_beside(*shown) if shown else [],
        modules=modules_beside(*shown) if shown else [],
        specs=between_specs(*specs) if all(specs) else None,
        environments=differences(*(each.model_dump() for each in environments))
        if all(each.versions for each in environments)
        else None,
    )
