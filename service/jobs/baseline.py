"""Tells new failures from known ones, by comparing a job with an earlier run: its baseline."""

from typing import Literal

import sqlalchemy as sa

from parity.report.base import Verdict

from ..store.records import Job, Record
from ..store.tables import jobs
from .changes import case_changes
from .history import latest_result, main_branch, on_branch


class BaselineComparison(Record):
    baseline: Job
    #: Indices of the cases that do not pass. Known: the baseline has the same verdict and module,
    #: and about as large an error.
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
    new: list[int] = []
    known: list[int] = []
    fixed = []
    for change in case_changes(connection, baseline, job):
        if (after := change.after) and after.verdict != Verdict.PASS:
            (known if change.kind in ("known failure", "unchanged") else new).append(after.index)
        elif after and change.kind in ("fixed", "changed"):
            fixed.append(after.name)
    return BaselineComparison(baseline=baseline, new=new, known=known, fixed=fixed)


def find_baseline(connection: sa.Connection, job: Job) -> Job | None:
    """The run to compare `job` with. It does not change once the job has ended.

    For a webhook's job, it is that of the base branch's newest commit. For any other job, it is the
    one before it on its own branch or else on the main one. It is never of a later commit.
    """
    earlier = [jobs.c.number < job.number, jobs.c.cases_done > 0]
    if job.finished_at:
        earlier.append(jobs.c.finished_at <= job.finished_at)
    if job.source is not None:
        earlier.append(jobs.c.source.is_not(None))
        branches = [job.source["base_branch"]]
    else:
        branches = [job.branch, main_branch(connection, job.history_key)]
    for branch in dict.fromkeys(branches):
        where = [*on_branch(job.history_key, branch), *earlier]
        if baseline := latest_result(connection, where, job if branch == job.branch else None):
            return baseline
    return None
