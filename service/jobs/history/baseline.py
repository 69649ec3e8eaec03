"""Tells a job's new failures from known ones, by what its cases did on earlier commits."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal, get_args

import sqlalchemy as sa

from parity.report.base import Verdict

from ...store.records import Job
from ...store.tables import jobs, results, spec_runs
from ..queries import Condition
from .branch import RUNS, Branch, Commit, Run, in_order, main_branch, of_job, on_branch, read_runs
from .failures import Cases
from .index import results_of
from .results import Result, ending, is_same_fault

Label = Literal["new", "known", "fixed"]


@dataclass(frozen=True)
class BaselineComparison:
    #: The run that the label refers to. None if no other commit is known to be earlier.
    baseline: Run | None
    #: Indices of cases. Known: it did not pass before either, at the same module and by about as
    #: much. A case is in none of these if the order of commits would decide, and is not known.
    new: Set[int] = frozenset()
    known: Set[int] = frozenset()
    fixed: Set[int] = frozenset()
    #: The commits since the baseline, besides the job's own, that may have brought a new failure.
    suspects: Sequence[tuple[str | None, Run | None]] = ()

    @property
    def label(self) -> Label | None:
        return "new" if self.new else "known" if self.known else "fixed" if self.fixed else None


def compare_with_baseline(connection: sa.Connection, job: Job) -> BaselineComparison | None:
    """None if there is nothing to compare it with.

    A webhook's job on another branch than its base is compared with that, as it was when the job
    ended. Any other is compared with its commit's ancestors or, failing those, the main branch.
    """
    if not job.cases_done:
        return None
    own = spec_runs.alias("own")
    keys = sa.select(own.c.history_key).where(own.c.number == job.number)
    specs = spec_runs.c.history_key.in_(keys)
    # Whoever may submit could otherwise decide what a commit's status says.
    where = [specs, of_job(jobs.c.source.is_not(None))] if job.source else [specs]
    base = job.source["base_branch"] if job.source else main_branch(connection, specs)
    compared = results.c.history_key.in_(keys)
    unordered = False
    if job.source is None or job.branch == base:
        branch = around(connection, job, [*where, on_branch(job.branch)])
        commit = branch.commit_of[job.number]
        tested = [each for each in branch.commits if each.has_cases]
        if earlier := [each for each in tested if commit.follows(each)]:
            return _compare(connection, job, compared, branch, earlier, commit)
        unordered = any(each.is_unordered_with(commit) for each in tested)
    if job.branch != base:
        ended = of_job(jobs.c.finished_at <= job.finished_at)
        branch = in_order(connection, read_runs(connection, [*where, on_branch(base), ended], RUNS))
        if earlier := _not_after(job, branch):
            return _compare(connection, job, compared, branch, earlier, None)
    return BaselineComparison(None) if unordered else None


def around(connection: sa.Connection, job: Job, where: Sequence[Condition]) -> Branch:
    """With the runs before the job, and enough after it to hold commits that came late."""
    later = sa.select(spec_runs.c.number).where(*where, spec_runs.c.number >= job.number).distinct()
    numbers = connection.scalars(later.order_by(spec_runs.c.number).limit(RUNS // 5)).all()
    up_to = spec_runs.c.number <= max(numbers, default=job.number)
    return in_order(connection, read_runs(connection, [*where, up_to], RUNS))


def _not_after(job: Job, branch: Branch) -> list[Commit]:
    commits = [commit for commit in branch.current() if commit.has_cases]
    own = branch.graph.whole_names([job.commit or ""])[job.commit or ""]
    names = [own, *(commit.name or "" for commit in commits if commit.name != own)]
    ancestors = dict(zip(names, branch.graph.ancestors_among(names), strict=True))
    return [commit for commit in commits if not ancestors[commit.name or ""] & 1]


def _compare(
    connection: sa.Connection,
    job: Job,
    specs: Condition,
    branch: Branch,
    earlier: Sequence[Commit],
    own: Commit | None,
) -> BaselineComparison:
    found = results_of(connection, job)
    cases = Cases(connection, specs, branch, earlier, found)
    labelled: dict[Label | None, set[int]] = {key: set() for key in (*get_args(Label), None)}
    against: dict[Label | None, int | None] = {}
    for result in found:
        label, number = _label(cases, result)
        labelled[label].add(result.case)
        against.setdefault(label, number)
    label = next((each for each in labelled if labelled[each]), None)
    if label in (None, "fixed") and any(each.verdict != Verdict.PASS for each in found):
        return BaselineComparison(None)
    latest = [run for commit in earlier for run in commit.runs if run.cases]
    baseline = next((run for run in latest if run.number == against.get(label)), latest[-1])
    since = branch.commit_of[baseline.number]
    suspects = list(branch.between(since, own)) if own and label == "new" else []
    return BaselineComparison(
        baseline, labelled["new"], labelled["known"], labelled["fixed"], suspects
    )


def _label(cases: Cases, result: Result) -> tuple[Label | None, int | None]:
    """And the number of the job that has the case's earlier result."""
    entries = cases.entries(result)
    failure = cases.failure(entries) if entries else None
    if failure and failure.ending == "order unknown":
        return None, None
    standing = failure.last.result if failure and not failure.is_mended else None
    latest = entries[-1].result if entries else None
    if result.verdict == Verdict.PASS:
        if standing:
            return "fixed" if ending(standing, result) == "fixed" else None, standing.number
        if latest and latest.verdict != Verdict.PASS:
            return "fixed", latest.number
        return None, None
    if result.verdict != Verdict.FAIL:
        is_known = latest and latest.verdict == result.verdict
        return "known" if is_known else "new", latest.number if latest else None
    if standing:
        return "known" if is_same_fault(standing, result) else "new", standing.number
    passes = (entry.result.number for entry in entries if entry.result.verdict == Verdict.PASS)
    return "new", next(reversed(list(passes)), None)
