"""Specs across time and commits."""

from contextlib import suppress
from functools import cache, partial
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Query, Request, Response
from pydantic import Field
from sqlalchemy.exc import OperationalError

from parity.core.errors import shown

from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.history import standings
from ...jobs.history.branch import Run, main_branch, on_branch, read_runs
from ...jobs.history.parents import read_graph
from ...store.tables import jobs, spec_runs
from ...web.guard import CurrentService, Reader
from ...web.requests import Cursor
from .. import queries
from ..charts.ratios import trend
from ..responses import PageQuery, page, page_router, redirect, root
from ..views.breaks import breaks
from ..views.commits import commit_grid, in_commit_order
from ..wording import NO_BRANCH
from .jobs import Search

router = page_router()
_SPECS, _STRIP, _RUNS, _BREAKS = 25, 20, 50, 5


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
    # A job that has only just ended counts too. The background task does any larger amount.
    with suppress(OperationalError):  # A database that is full can still be read.
        standings.refresh(service.database)
    with service.database.read() as connection:
        found = queries.list_specs(
            connection, query.q, query.before, _SPECS + 1, failing=query.failing
        )
        specs = {spec.history_key: spec for spec in found[:_SPECS]}
        graphs = cache(partial(read_graph, connection))
        strips, tagged = {}, {}
        for key, spec in sorted(specs.items(), key=lambda item: not item[1].troubled):
            own = spec_runs.c.history_key == key
            runs = read_runs(connection, [own, on_branch(spec.branch)], _STRIP)
            strips[key] = [run for commit in in_commit_order(runs, graphs) for run in commit.runs]
            if query.before is None:
                tagged[key] = [run for run in read_runs(connection, [own], _STRIP) if run.commit]
        grid = commit_grid(tagged, graphs, partial(standings.verdict_on, connection))
        waiting = queries.count_stale_specs(connection)
    return page(
        request,
        caller,
        "history.html",
        query=query,
        specs=specs,
        older=found[_SPECS - 1].place if found[_SPECS:] else None,
        strips=strips,
        grid=grid,
        columns=[specs[key] for key in grid.columns],
        waiting=waiting,
    )


@router.get("/history/{key}")
def one_spec(
    request: Request,
    service: CurrentService,
    caller: Reader,
    key: str,
    query: Annotated[SpecQuery, Query()],
) -> Response:
    spec = spec_runs.c.history_key == key
    with service.database.read() as connection:
        if (newest := queries.newest_run(connection, key)) is None:
            if listed := stored.list_jobs(connection, [jobs.c.history_key == key], 1):
                return redirect(request, f"/history?{urlencode({'q': f'#{listed[0].number}'})}")
            raise ApiError(404, "no-such-history", f"No job has the history key {shown(key)}.")
        # A failure on one branch does not break another, and a pass does not mend it.
        name = query.branch or main_branch(connection, spec)
        name = None if name == NO_BRANCH else name
        where = [spec, on_branch(name)] if query.branch else [spec]
        where += [] if query.before is None else [spec_runs.c.number < query.before]
        found = read_runs(connection, where, _RUNS + 1)
        runs = found[:_RUNS]
        branch = standings.read_branch(connection, key, name)
        standing = standings.standing_on(connection, key, branch) if branch.runs else None
        told, more_breaks = breaks(branch, standing.failures if standing else (), _BREAKS)
        case_names = [
            stored.case_rows(connection, each.last_fail.id, [index])[index].name
            for each in told
            for index in [each.failure.last.result.case]
        ]
        # A list's summary and label are of all its specs.
        alone = [jobs.c.number.in_([run.number for run in runs]), jobs.c.history_key == key]
        whole_jobs = stored.list_jobs(connection, alone)
        names = (run.branch or NO_BRANCH for run in read_runs(connection, [spec], 4 * _RUNS))
        ordered = in_commit_order(runs, cache(partial(read_graph, connection)))
        novelties = queries.novelties(service.database, whole_jobs)

    def link(run: Run) -> str:
        return f"{root(request)}/jobs/{run.id}"

    finished = [run for commit in ordered for run in commit.runs if run.verdict]
    blamed = [each.first_fail for each in told[:1] if each.failure.has_start]
    flagged = {run.id: f"first fail, #{run.number}" for run in blamed}
    return page(
        request,
        caller,
        "spec_history.html",
        query=query,
        newest=newest,
        branches=list(dict.fromkeys([name or NO_BRANCH, *names])),
        runs=runs,
        more=len(found) > _RUNS,
        standing=standing,
        breaks=list(zip(told, case_names, strict=True)),
        more_breaks=more_breaks,
        has_failed=any(run.verdict == "fail" for run in branch.runs),
        branch=name,
        other_branches=any(run.branch != name for run in runs),
        summaries={job.id: job.summary for job in whole_jobs},
        novelties=novelties,
        plot=trend(finished, flagged, link, name) if finished else None,
    )
