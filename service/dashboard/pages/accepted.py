"""A failing case's difference, as the file that `parity accept` would write."""

from typing import Annotated

from fastapi import Query, Response

from parity.report.accepted import file_text, merged
from parity.report.accepting import to_accept

from ...jobs import queries as stored
from ...web.guard import CurrentService, Reader
from ..responses import PageQuery, page_router

router = page_router()


class ReasonQuery(PageQuery):
    reason: str = ""
    case: int | None = None


@router.get("/jobs/{id}/known.json")
def accepted_file(
    service: CurrentService, _: Reader, id: str, query: Annotated[ReasonQuery, Query()]
) -> Response:
    """With the entries that the job already had, so that it can replace their file."""
    with service.database.read() as connection:
        cases = stored.get_outlines(connection, stored.find_job(connection, id).id)
    earlier = [each.difference for case in cases for each in case.accepted]
    text = file_text(merged([*earlier, *to_accept(cases, query.reason, query.case).values()]))
    headers = {"Content-Disposition": 'attachment; filename="known.json"'}
    return Response(text, headers=headers, media_type="application/json")
