"""Commits in git's order, and against specs, to see at a glance which commit broke what."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...jobs.history.branch import Branch, Commit, Run
from ...jobs.history.graph import Graph

_COMMITS = 15
Graphs = Callable[[str | None], Graph]
Cell = tuple[str | None, Run]


@dataclass(frozen=True)
class CommitGrid:
    #: History keys.
    columns: list[str]
    #: Each commit's first run; and each spec's verdict on it, with the run that shows it.
    rows: list[tuple[Run, list[Cell | None]]]


def in_commit_order(runs: Iterable[Run], graphs: Graphs) -> list[Commit]:
    """Oldest first. Branches are interleaved by when their commits were first seen."""
    by_branch: dict[tuple[str | None, str | None], list[Run]] = defaultdict(list)
    for run in runs:
        by_branch[run.repository, run.branch].append(run)
    placed = []
    for (repository, _), own in by_branch.items():
        seen = 0
        for commit in Branch(own, graphs(repository)).commits:
            seen = max(seen, commit.runs[0].number)
            placed.append((seen, commit))
    return [commit for _, commit in sorted(placed, key=lambda each: each[0])]


def commit_grid(
    runs: Mapping[str, Sequence[Run]], graphs: Graphs, verdict: Callable[[str, list[Run]], Cell]
) -> CommitGrid:
    """`runs` are by history key, and have commits."""
    distinct = {run.number: run for own in runs.values() for run in own}
    shown = in_commit_order(distinct.values(), graphs)[::-1][:_COMMITS]
    lines = []
    for commit in shown:
        numbers = {run.number for run in commit.runs}
        on_it = {key: [run for run in own if run.number in numbers] for key, own in runs.items()}
        lines.append({key: verdict(key, own) for key, own in on_it.items() if own})
    columns = [key for key in runs if any(key in line for line in lines)]
    return CommitGrid(
        columns,
        [
            (commit.runs[0], [line.get(key) for key in columns])
            for commit, line in zip(shown, lines, strict=True)
        ],
    )
