"""Pairs the cases of any two jobs, and says how each changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from parity.report.base import Verdict

from ...store.records import Job, State
from .index import results_of
from .results import Result, ending, is_same_fault, shared_keys

Item = TypeVar("Item")
#: How a case can change from one job to another, the most pressing first.
CHANGES = (
    "new failure",
    "worse",
    "changed",
    "known failure",
    "no longer checked",
    "accepted",
    "fixed",
    "added",
    "removed",
    "not run",
    "unchanged",
)


@dataclass(frozen=True)
class CaseChange:
    kind: str
    before: Result | None
    after: Result | None


def paired(
    old: Sequence[Item], new: Sequence[Item], *keys: Callable[[Item], Hashable]
) -> list[tuple[Item | None, Item | None]]:
    """In the order of `new`, then the rest of `old`. Items pair by the first of `keys`, and what is
    left by each further one, if there it has only one possible partner."""
    partners: dict[int, int] = {}
    for key in keys:
        taken = set(partners.values())
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (items, used) in enumerate(((old, taken), (new, partners))):
            for at, item in enumerate(items):
                if at not in used:
                    groups[key(item)][side].append(at)
        for left, right in groups.values():
            if key is keys[0] or len(left) == len(right) == 1:
                partners |= zip(right, left, strict=False)
    taken = set(partners.values())
    return [
        *((old[partners[at]] if at in partners else None, item) for at, item in enumerate(new)),
        *((item, None) for at, item in enumerate(old) if at not in taken),
    ]


def case_changes(connection: sa.Connection, earlier: Job, later: Job) -> list[CaseChange]:
    """In the order of the later job's cases."""
    old, new = (results_of(connection, job) for job in (earlier, later))
    # As in history, other settings are an edit unless a job runs several beside each other.
    shared = shared_keys([*old, *new])
    pairs = paired(
        old,
        new,
        lambda r: (r.key, r.variant),
        lambda r: (r.key, (r.history_key, r.key) in shared and r.variant),
    )
    # Two single cases of one model are what was asked to be compared, however they differ.
    singles = earlier.cases_total == later.cases_total == len(old) == len(new) == 1
    if singles and earlier.model == later.model:
        pairs = [(old[0], new[0])]
    return [CaseChange(_kind(*pair, earlier, later), *pair) for pair in pairs]


def _kind(before: Result | None, after: Result | None, earlier: Job, later: Job) -> str:
    if after is None:
        if later.state != State.DONE:
            return "not run"
        return "no longer checked" if before and before.verdict == Verdict.FAIL else "removed"
    if before is None:
        if earlier.state != State.DONE:
            return "not run"
        return "new failure" if after.verdict == Verdict.FAIL else "added"
    if after.verdict == Verdict.FAIL:
        same_case = before.key == after.key or before.setup == after.setup
        if not same_case or (before.verdict, before.module) != (after.verdict, after.module):
            return "new failure"
        return "known failure" if is_same_fault(before, after) else "worse"
    if before.verdict == Verdict.FAIL and after.verdict == Verdict.PASS:
        return ending(before, after)
    return "unchanged" if before.verdict == after.verdict else "changed"
