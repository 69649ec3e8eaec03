"""Tells new failures from known ones, by comparing a job with an earlier run: its baseline."""

from typing import Any, Literal

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import Job, Record, State, by_name
from ..store.tables import cases, jobs
from .queries import select_job


class BaselineComparison(Record):
    baseline: Job
    #: Indices of the cases that do not pass. Known: the baseline has the same verdict and module.
    new: list[int]
    known: list[int]
    #: Names of the cases that pass now and did not in the baseline.
    fixed: list[str]

    @property
    def label(self) -> Literal["new", "known", "fixed"] | None:
        return "new" if self.new else "known" if self.known else "fixed" if self.fixed else None


def compare_with_baseline(connection: sa.Connection, job: Job) -> BaselineComparison | None:
    if (baseline := find_baseline(connection, job)) is None:
        return None
    before = _results(connection, baseline)
    new: list[int] = []
    known: list[int] = []
    fixed = []
    for key, (index, verdict, module, name) in _results(connection, job).items():
        _, earlier, earlier_module, _ = before.get(key, (None, Verdict.PASS, None, None))
        if verdict != Verdict.PASS:
            (known if (verdict, module) == (earlier, earlier_module) else new).append(index)
        elif earlier != Verdict.PASS:
            fixed.append(name)
    return BaselineComparison(baseline=baseline, new=new, known=known, fixed=fixed)


def find_baseline(connection: sa.Connection, job: Job) -> Job | None:
    """The run to compare `job` with. It does not change once the job has ended.

    For a webhook's job, it is the latest run on the base branch. For any other job, it is the
    previous run of the same spec, on the same branch if there is one.
    """
    earlier = [
        jobs.c.history_key == job.history_key,
        jobs.c.number < job.number,
        jobs.c.state == State.DONE,
        jobs.c.cases_done > 0,
    ]
    if job.finished_at:
        earlier.append(jobs.c.finished_at <= job.finished_at)
    choices: list[sa.ColumnElement[bool]]
    if job.source is not None:
        choices = [(jobs.c.branch == job.source["base_branch"]) & jobs.c.source.is_not(None)]
    else:
        choices = [jobs.c.branch == job.branch, jobs.c.pull_request.is_(None)]
    for choice in choices:
        if baseline := select_job(connection, *earlier, choice):
            return baseline
    return None


def _results(connection: sa.Connection, job: Job) -> dict[tuple[str, int], Any]:
    query = sa.select(cases.c.index, cases.c.verdict, cases.c.module, cases.c.name)
    query = query.where(cases.c.job_id == job.id).order_by(cases.c.index)
    return by_name(connection.execute(query))
