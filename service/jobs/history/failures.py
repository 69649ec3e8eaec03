"""Follows each case along a branch: which failures stand, and which commits brought them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sqlalchemy as sa

from parity.report.base import Verdict

from ...store.records import State
from ...store.tables import results
from ..queries import Condition
from .branch import Branch, Commit
from .results import Ending, Result, ending, is_same_fault, mends, shared_keys

# How far back a case is followed. Reading this many results takes about a fifth of a second.
_COMMITS, _RESULTS = 200, 50_000
CaseKey = tuple[str, str, str]


class Entry(NamedTuple):
    """The verdict that stands for a case on a commit."""

    commit: Commit
    result: Result


@dataclass(frozen=True)
class Failure:
    """A case's latest series of failing commits."""

    first: Entry
    #: The first with the fault that it ends with.
    same_fault: Entry
    last: Entry
    last_pass: Entry | None
    #: False if, for lack of parents, it is not known what came before `first`.
    has_start: bool
    #: None while it fails. If the order is unknown, a commit passes that may be older or newer.
    ending: Ending | Literal["order unknown"] | None
    #: The number of the job that shows the ending.
    ended_by: int | None

    @property
    def is_mended(self) -> bool:
        return self.ending in ("fixed", "accepted")


class Cases:
    """The cases that, on some of `commits`, did not pass. Those that always pass are not read."""

    def __init__(
        self,
        connection: sa.Connection,
        specs: Condition,
        branch: Branch,
        commits: Sequence[Commit],
        beside: Iterable[Result] = (),
    ) -> None:
        """`specs` is a condition on `results`. `beside` are results to be looked up in this."""
        self.branch, self.commits = branch, _latest(commits)
        self.is_whole = len(self.commits) == len(commits)
        runs = {run.number: run for commit in self.commits for run in commit.runs}
        found = _read(connection, [specs, results.c.number.in_(runs)])
        self._shared = shared_keys([*found, *beside])
        stands: dict[tuple[CaseKey, int, str], Entry] = {}
        for result in found:
            # In a cancelled job, the case that was stopped says nothing.
            if _is_decided(result) or runs[result.number].state == State.DONE:
                commit = branch.commit_of[result.number]
                key = self._key(result), commit.bit, result.variant
                if key not in stands or _overturns(stands[key].result, result):
                    stands[key] = Entry(commit, result)
        self._places = {commit.bit: at for at, commit in enumerate(self.commits)}
        self._entries: dict[CaseKey, list[Entry]] = defaultdict(list)
        for key, entry in sorted(stands.items(), key=lambda item: self._places[item[0][1]]):
            self._entries[key[0]].append(entry)

    def _key(self, result: Result) -> CaseKey:
        key = result.history_key, result.key
        return *key, result.variant if key in self._shared else ""

    def entries(self, result: Result) -> list[Entry]:
        """Those of the case that `result` is of, oldest first."""
        return self._entries.get(self._key(result), [])

    def not_passing(self, commit: Commit) -> list[Result]:
        every = (entry for entries in self._entries.values() for entry in entries)
        return [e.result for e in every if e.commit is commit and e.result.verdict != Verdict.PASS]

    def failures(self) -> list[Failure]:
        return list(filter(None, map(self.failure, self._entries.values())))

    def failure(self, entries: Sequence[Entry]) -> Failure | None:
        failing = [entry for entry in entries if entry.result.verdict == Verdict.FAIL]
        followed = 0
        for entry in failing:
            followed |= entry.commit.ancestors
        mended: tuple[Entry, Entry] | None = None
        for last in reversed([entry for entry in failing if not entry.commit.bit & followed]):
            later = (entry for entry in entries if entry.commit.follows(last.commit))
            if not (mender := next((e for e in later if mends(last.result, e.result)), None)):
                return Failure(*_series(entries, last), *self._doubt(entries, last))
            mended = mended or (last, mender)
        if mended is None:
            return None
        last, mender = mended
        how = ending(last.result, mender.result)
        return Failure(*_series(entries, last), how, mender.result.number)

    def _doubt(
        self, entries: Sequence[Entry], last: Entry
    ) -> tuple[Literal["no longer checked", "order unknown"] | None, int | None]:
        """Why a failure that nothing has mended may yet be gone, and the job that shows it."""
        after = self.commits[self._places[last.commit.bit] + 1 :]
        ended = [c for c in after if c.follows(last.commit) and self.branch.has_ended(c)]
        if ended and all(_is_decided(e.result) for e in entries if e.commit is ended[-1]):
            return "no longer checked", ended[0].runs[-1].number
        for entry in reversed(entries):
            if entry.commit is last.commit:
                break
            if mends(last.result, entry.result):
                return "order unknown", entry.result.number
        return None, None


def _series(
    entries: Sequence[Entry], last: Entry
) -> tuple[Entry, Entry, Entry, Entry | None, bool]:
    """The first five fields of the `Failure` that ends with `last`."""
    past = [entry for entry in entries if last.commit.follows(entry.commit)]
    series: list[Entry] = []
    for entry in past:
        if entry.result.verdict == Verdict.FAIL:
            series.append(entry)
        elif series and entry.commit.follows(series[-1].commit):
            series = [] if mends(series[-1].result, entry.result) else series
    series.append(last)
    same = len(series) - 1
    while same and is_same_fault(series[same - 1].result, series[same].result):
        same -= 1
    first = series[0]
    passes = (e for e in reversed(past) if e.result.verdict == Verdict.PASS)
    last_pass = next((entry for entry in passes if first.commit.follows(entry.commit)), None)
    unordered = (entry.commit.is_unordered_with(first.commit) for entry in entries)
    return first, series[same], last, last_pass, bool(last_pass) or not any(unordered)


def _is_decided(result: Result) -> bool:
    return result.verdict in (Verdict.PASS, Verdict.FAIL)


def _overturns(earlier: Result, later: Result) -> bool:
    """Of two runs of one case, with one spec, on one commit."""
    if earlier.verdict != Verdict.FAIL:
        return later.verdict != earlier.verdict and (_is_decided(later) or not _is_decided(earlier))
    if later.verdict == Verdict.FAIL:
        return not is_same_fault(earlier, later)
    return later.number != earlier.number and mends(earlier, later)


def _latest(commits: Sequence[Commit]) -> Sequence[Commit]:
    total = 0
    for count, commit in enumerate(reversed(commits)):
        if count == _COMMITS or total >= _RESULTS:
            return commits[-count:]
        total += sum(run.cases for run in commit.runs)
    return commits


def _read(connection: sa.Connection, where: Sequence[Condition]) -> list[Result]:
    case = results.c.history_key, results.c.key
    troubled = sa.select(*case).where(*where, results.c.verdict != Verdict.PASS).correlate(None)
    query = sa.select(*(results.c[name] for name in Result._fields))
    rows = connection.execute(query.where(*where, sa.tuple_(*case).in_(troubled)))
    return sorted(map(Result._make, rows), key=lambda result: (result.number, result.case))
