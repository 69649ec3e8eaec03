"""Specs across time and commits, and any two jobs side by side."""

from collections import Counter
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from parity.core.errors import shown

from ...errors import ApiError
from ...jobs import queries as stored
from ...store.records import Job
from ...store.tables import jobs
from ...web.guard import CurrentService, Reader
from ...web.requests import Cursor
from .. import queries
from ..charts.ratios import trend
from ..responses import PageQuery, page, page_router, root
from ..views.commits import commit_grid
from ..views.differences import CHANGES, case_changes, differences
from .jobs import Search

router = page_router()
_SPECS, _STRIP, _RUNS, _CHANGES = 25, 20, 50, 200
#: How many of the latest jobs with a commit the grid is drawn from.
_GRID_JOBS = 600


class OverviewQuery(PageQuery):
    q: Search = None
    failing: bool = False
    before: Cursor = None


class SpecQuery(PageQuery):
    branch: str | None = Field(default=None, max_length=300)
    before: Cursor = None


class CompareQuery(PageQuery):
    a: str | None = Field(default=None, max_length=100)
    b: str | None = Field(default=None, max_length=100)


@router.get("/history")
def overview(
    request: Request,
    service: CurrentService,
    caller: Reader,
    query: Annotated[OverviewQuery, Query()],
) -> Response:
    with service.database.read() as connection:
        if where := queries.matching(connection, query.q):
            where = queries.narrow_to_numbers(connection, where)
        failing = [jobs.c.verdict != "pass"] if query.failing else []
        latest = queries.latest_of_each_spec(connection, where + failing, _SPECS + 1, query.before)
        strips = {
            job.id: queries.recent_runs(connection, job.history_key, _STRIP)
            for job in latest[:_SPECS]
        }
        tagged = stored.list_jobs(connection, [*where, jobs.c.commit.is_not(None)], _GRID_JOBS)
    return page(
        request,
        caller,
        "history.html",
        query=query,
        latest=latest[:_SPECS],
        more=len(latest) > _SPECS,
        strips=strips,
        grid=commit_grid(tagged, hide_passing=query.failing),
    )


@router.get("/history/{key}")
def one_spec(
    request: Request,
    service: CurrentService,
    caller: Reader,
    key: str,
    query: Annotated[SpecQuery, Query()],
) -> Response:
    whole = [jobs.c.history_key == key]
    where = whole if query.branch is None else [*whole, jobs.c.branch == query.branch]
    with service.database.read() as connection:
        if not (recent := stored.list_jobs(connection, whole, 4 * _RUNS)):
            raise ApiError(404, "no-such-history", f"No job has the history key {shown(key)}.")
        found = stored.list_jobs(connection, where, _RUNS + 1, query.before)
        runs = found[:_RUNS]
        # A pull request's failure does not break the branch, and its pass does not mend it.
        mixed = query.branch is None and len({job.pull_request is None for job in recent}) == 2
        merged = [jobs.c.pull_request.is_(None)] if mixed else []
        streak = queries.latest_streak(connection, where + merged)

    def link(job: Job) -> str:
        return f"{root(request)}/jobs/{job.id}"

    finished = [job for job in reversed(runs) if job.verdict]
    flagged = {streak.first_fail.id: f"first fail, #{streak.first_fail.number}"} if streak else {}
    return page(
        request,
        caller,
        "spec_history.html",
        query=query,
        newest=recent[0],
        branches=list(dict.fromkeys(filter(None, (query.branch, *(j.branch for j in recent))))),
        runs=runs,
        more=len(found) > _RUNS,
        streak=streak,
        without_requests=mixed,
        novelties=queries.novelties(service.database, runs),
        plot=trend(finished, flagged, link) if finished else None,
    )


@router.get("/compare")
def compare(
    request: Request,
    service: CurrentService,
    caller: Reader,
    query: Annotated[CompareQuery, Query()],
) -> Response:
    if query.a is None or query.b is None:
        return page(request, caller, "compare.html", query=query, pair=None)
    with service.database.read() as connection:
        pair = [stored.find_job(connection, key) for key in (query.a, query.b)]
        changes = case_changes(*(stored.list_cases(connection, job.id) for job in pair))
        specs, environments = zip(*(queries.setup_of(connection, j.id) for j in pair), strict=True)
    counts = Counter(change.kind for change in changes)
    return page(
        request,
        caller,
        "compare.html",
        query=query,
        pair=pair,
        changes=changes[:_CHANGES],
        counts={kind: counts[kind] for kind in CHANGES if counts[kind]},
        specs=differences(*specs),
        environments=differences(*(each.model_dump() for each in environments)),
    )
