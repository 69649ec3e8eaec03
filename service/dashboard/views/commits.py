"""Commits against specs, to see at a glance which commit broke what."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...jobs.history import deciding_run
from ...store.records import Job

_COMMITS, _SPECS = 15, 24


@dataclass(frozen=True)
class CommitGrid:
    #: The newest job of each spec shown.
    columns: list[Job]
    #: Each commit's first job, and its latest run of each spec.
    rows: list[tuple[Job, list[Job | None]]]
    #: How many specs have no column, for lack of room.
    left_out: int


def _by_spec(runs: Sequence[Job]) -> dict[str, Job]:
    """A run that is cancelled, or still waits, does not hide the verdict of an earlier one."""
    own: dict[str, list[Job]] = {}
    for job in reversed(runs):
        own.setdefault(job.history_key, []).append(job)
    return {
        key: deciding_run([j for j in each if j.verdict] or each[-1:]) for key, each in own.items()
    }


def commit_grid(jobs: Sequence[Job], *, hide_passing: bool) -> CommitGrid:
    """`jobs` have commits, and are newest first."""
    commits: dict[tuple[str | None, ...], list[Job]] = {}
    for job in jobs:
        commits.setdefault((job.repository, job.branch, job.commit), []).append(job)
    # Sort commits by their first run, so that running an old one again does not move it to the top.
    shown = sorted(commits.values(), key=lambda runs: -runs[-1].number)[:_COMMITS]
    latest = [_by_spec(runs) for runs in shown]
    specs: dict[str, list[Job]] = {}
    for line in latest:
        for key, job in line.items():
            specs.setdefault(key, []).append(job)
    passing = {key for key, runs in specs.items() if all(j.verdict in ("pass", None) for j in runs)}
    # Specs that fail now come first, so that they are never the ones left out.
    keys = sorted(
        specs, key=lambda k: (specs[k][0].verdict == "pass", k in passing, specs[k][0].name)
    )
    keys = [key for key in keys if not (hide_passing and key in passing)]
    return CommitGrid(
        columns=[specs[key][0] for key in keys[:_SPECS]],
        rows=[
            (runs[-1], [line.get(key) for key in keys[:_SPECS]])
            for runs, line in zip(shown, latest, strict=True)
        ],
        left_out=len(keys[_SPECS:]),
    )


def in_commit_order(runs: Sequence[Job]) -> list[Job]:
    """`runs` are oldest first. A commit's reruns follow its first run."""
    first: dict[object, int] = {}
    return sorted(runs, key=lambda j: first.setdefault((j.branch, j.commit or j.id), j.number))
