"""Specs across time and commits."""

from itertools import islice
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from parity.core.errors import shown

from ...errors import ApiError
from ...jobs import history
from ...jobs import queries as stored
from ...store.records import Job
from ...store.tables import jobs
from ...web.guard import CurrentService, Reader
from ...web.requests import Cursor
from .. import queries
from ..charts.ratios import trend
from ..responses import PageQuery, page, page_router, root
from ..views.commits import commit_grid, in_commit_order
from .jobs import Search

router = page_router()
_SPECS, _STRIP, _RUNS = 25, 20, 50
#: How many of the latest jobs with a commit the grid is drawn from.
_GRID_JOBS = 600


class OverviewQuery(PageQuery):
    q: Search = None
    failing: bool = False
    before: Cursor = None


class SpecQuery(PageQuery):
    branch: str | None = Field(default=None, max_length=300)
    before: Cursor = None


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
        found = queries.standings(connection, where, query.before, failing=query.failing)
        listed = list(islice(found, _SPECS + 1))
        latest = [job for _, job in listed[:_SPECS]]
        strips = {
            job.id: history.in_order(
                connection, history.on_branch(job.history_key, job.branch), _STRIP
            )
            for job in latest
        }
        tagged = stored.list_jobs(connection, [*where, jobs.c.commit.is_not(None)], _GRID_JOBS)
    return page(
        request,
        caller,
        "history.html",
        query=query,
        latest=latest,
        older=listed[_SPECS - 1][0] if listed[_SPECS:] else None,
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
        # A failure on one branch does not break another, and a pass does not mend it.
        branch = query.branch or history.main_branch(connection, key)
        streak = history.latest_streak(connection, history.on_branch(key, branch))
        evidence = history.latest_evidence(connection, history.on_branch(key, branch))

    def link(job: Job) -> str:
        return f"{root(request)}/jobs/{job.id}"

    finished = in_commit_order([job for job in reversed(runs) if job.verdict])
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
        cancelled=evidence if evidence and evidence.verdict is None else None,
        branch=branch,
        other_branches=any(job.branch != branch for job in runs),
        novelties=queries.novelties(service.database, runs),
        plot=trend(finished, flagged, link, branch) if finished else None,
    )
