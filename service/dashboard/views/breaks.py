"""Groups the cases of a spec whose failures began, and ended, with the same commits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...jobs.history.branch import Branch, Run
from ...jobs.history.failures import Failure


@dataclass(frozen=True)
class Break:
    #: Of the first of its cases.
    failure: Failure
    cases: int
    last_pass: Run | None
    first_fail: Run
    same_fault: Run
    last_fail: Run
    ended_by: Run | None
    #: The commits between `last_pass` and `first_fail`, with their runs, if any.
    suspects: list[tuple[str | None, Run | None]]


def breaks(branch: Branch, failures: Sequence[Failure], most: int) -> tuple[list[Break], int]:
    """Those that stand or, if none does, the one mended last; and how many more stand."""
    alike: dict[object, list[Failure]] = defaultdict(list)
    for each in [failure for failure in failures if not failure.is_mended] or failures:
        entries = each.last_pass, each.first, each.same_fault
        where = [entry and entry.commit.bit for entry in entries]
        alike[*where, each.last.result.module, each.ending, each.ended_by].append(each)
    groups = list(alike.values())
    if groups and groups[0][0].is_mended:
        groups = groups[:1]
    return [_break(branch, group) for group in groups[:most]], len(groups[most:])


def _break(branch: Branch, group: Sequence[Failure]) -> Break:
    failure, runs = group[0], {run.number: run for run in branch.runs}
    passed = failure.last_pass
    return Break(
        failure=failure,
        cases=len(group),
        last_pass=runs[passed.result.number] if passed else None,
        first_fail=runs[failure.first.result.number],
        same_fault=runs[failure.same_fault.result.number],
        last_fail=runs[failure.last.result.number],
        ended_by=runs[failure.ended_by] if failure.ended_by else None,
        suspects=list(branch.between(passed.commit, failure.first.commit)) if passed else [],
    )
