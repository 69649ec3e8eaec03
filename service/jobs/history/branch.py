"""The runs of a spec on one branch, by commit and in git's order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from operator import or_
from typing import NamedTuple

import sqlalchemy as sa

from ...store.records import State
from ...store.tables import jobs, spec_runs
from ..queries import Condition
from .graph import Graph
from .parents import read_graph

_MAIN_NAMES = ("main", "master")
# Enough runs to see a spec's usual branch.
_RECENT = 40
#: How many of a branch's runs are put in order: enough to reach past any bisection's reruns.
RUNS = 500


class Run(NamedTuple):
    number: int
    id: str
    state: str
    #: Of this spec's cases. A cancelled run has one only if it had found a failure.
    verdict: str | None
    margin: float | None
    cases: int
    repository: str | None
    commit: str | None
    branch: str | None
    pull_request: int | None
    created_at: datetime
    #: For a webhook's job, where its branch was before the push.
    replaces: str | None


@dataclass(frozen=True)
class Commit:
    """A run that names no commit counts as one of its own, after the last such run."""

    name: str | None
    #: Oldest first.
    runs: list[Run]
    #: In a set of commits, which is an int, this commit's bit; and the set of its ancestors.
    bit: int
    ancestors: int

    def follows(self, other: "Commit") -> bool:
        return bool(self.ancestors & other.bit)

    def is_unordered_with(self, other: "Commit") -> bool:
        return not (self is other or self.follows(other) or other.follows(self))

    @property
    def is_tested(self) -> bool:
        return any(run.verdict or run.cases for run in self.runs)

    @property
    def has_cases(self) -> bool:
        return any(run.cases for run in self.runs)


class Branch:
    def __init__(self, runs: Iterable[Run], graph: Graph) -> None:
        self.graph, self.runs = graph, sorted(runs)
        whole = graph.whole_names({run.commit for run in self.runs if run.commit})
        grouped: dict[str | int, list[Run]] = defaultdict(list)
        for run in self.runs:
            grouped[whole[run.commit] if run.commit else run.number].append(run)
        names = [name if isinstance(name, str) else None for name in grouped]
        ancestors = graph.ancestors_among([name or "" for name in names])
        commits, unnamed = [], 0
        for at, (name, own) in enumerate(zip(names, grouped.values(), strict=True)):
            commits.append(Commit(name, own, 1 << at, ancestors[at] if name else unnamed))
            unnamed |= 0 if name else 1 << at
        #: Each after its ancestors, and otherwise in the order in which they were first seen.
        self.commits = sorted(
            commits, key=lambda c: ((c.bit | c.ancestors).bit_length(), c.ancestors.bit_count())
        )
        self.commit_of = {run.number: commit for commit in commits for run in commit.runs}

    def among(self, bits: int) -> list[Commit]:
        return [commit for commit in self.commits if commit.bit & bits]

    def current(self) -> list[Commit]:
        """Its tested commits, without those that a forced push has taken off it."""
        tested = [commit for commit in self.commits if commit.is_tested]
        tips = _tips(tested)
        # A push may also take the branch back to an ancestor.
        by_name = {tip.name: tip for tip in tips if tip.name}
        for commit in tested:
            if (tip := by_name.get(commit.runs[-1].replaces or "")) and tip.follows(commit):
                others = [each for each in tips if each is not tip]
                kept = _with_ancestors([commit, *others])
                tested = [each for each in tested if each.bit & kept]
                tips = _tips(tested)
        if not tips[1:]:
            return tested
        replaced = {run.replaces for run in self.runs} - {None}
        head = max(tips, key=lambda tip: (tip.name not in replaced, tip.bit))

        def has_left(commit: Commit) -> bool:
            apart = self.graph.have_one_past(commit.name or "", head.name or "")
            return commit.is_unordered_with(head) and (apart or commit.name in replaced)

        return [commit for commit in tested if not has_left(commit)]

    def between(self, older: Commit, newer: Commit) -> Iterator[tuple[str | None, Run | None]]:
        """The commits between two, newest first, each with its last run here if it has one."""
        if older.name and newer.name:
            runs = {commit.name: commit.runs[-1] for commit in self.commits}
            return ((name, runs.get(name)) for name in self.graph.between(older.name, newer.name))
        within = [commit for commit in self.among(newer.ancestors) if commit.follows(older)]
        return ((None, commit.runs[-1]) for commit in reversed(within))

    def has_ended(self, commit: Commit) -> bool:
        """Whether its results are all there will be: a case that is not among them was left out."""
        done = any(run.state == State.DONE and run.cases for run in commit.runs)
        return done and all(State(run.state).final for run in commit.runs)


def _with_ancestors(commits: Iterable[Commit]) -> int:
    return reduce(or_, (commit.bit | commit.ancestors for commit in commits), 0)


def _tips(commits: Sequence[Commit]) -> list[Commit]:
    """Those that none of the others descends from."""
    followed = reduce(or_, (commit.ancestors for commit in commits), 0)
    return [commit for commit in commits if not commit.bit & followed]


def read_runs(connection: sa.Connection, where: Sequence[Condition], limit: int) -> list[Run]:
    """The newest first. Where a job has several specs that meet `where`, they count as one."""
    spec = (
        sa.select(
            spec_runs.c.number,
            sa.func.min(spec_runs.c.verdict).label("verdict"),
            sa.func.max(spec_runs.c.margin).label("margin"),
            sa.func.sum(spec_runs.c.cases).label("cases"),
        )
        .where(*where)
        .group_by(spec_runs.c.number)
        .order_by(spec_runs.c.number.desc())
        .limit(limit)
        .subquery()
    )
    columns = [(spec.c if name in spec.c else jobs.c)[name] for name in Run._fields[:-1]]
    query = sa.select(*columns, jobs.c.source["replaces"].as_string())
    query = query.join_from(spec, jobs, jobs.c.number == spec.c.number)
    return list(map(Run._make, connection.execute(query.order_by(spec.c.number.desc()))))


def of_job(*where: Condition) -> Condition:
    """For `read_runs`: a condition on the job."""
    return sa.exists().where(jobs.c.number == spec_runs.c.number, *where)


def on_branch(branch: str | None) -> Condition:
    return spec_runs.c.branch == (branch or "")


def in_order(connection: sa.Connection, runs: Sequence[Run]) -> Branch:
    named = next((run for run in runs if run.commit), None)
    return Branch(runs, read_graph(connection, named.repository) if named else Graph({}))


def main_branch(connection: sa.Connection, specs: Condition) -> str | None:
    """Their repository's default branch; else main or master; else the one with most runs."""
    query = sa.select(spec_runs.c.branch, jobs.c.pull_request, jobs.c.source).join(jobs)
    rows = connection.execute(
        query.where(specs).order_by(spec_runs.c.number.desc()).limit(_RECENT)
    ).all()
    rows = [row for row in rows if row.pull_request is None] or rows
    defaults = [row.source["base_branch"] for row in rows[:1] if row.source]
    name: str
    for name in filter(None, (*defaults, *_MAIN_NAMES)):
        if connection.scalar(sa.select(sa.exists().where(specs, on_branch(name)))):
            return name
    counts = Counter(row.branch or None for row in rows)
    return max(counts, key=counts.__getitem__, default=None)
