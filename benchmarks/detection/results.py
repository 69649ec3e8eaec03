"""Verdicts, made on demand and kept in a file so that a run can be resumed."""

import hashlib
import json
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch

import parity
from benchmarks.detection import peers
from benchmarks.detection.cases import judge
from benchmarks.detection.catalogue import CATALOGUE
from parity.engine import preload

#: In the place of a condition: the other tools' rules never run the candidate in float64.
PEERS = "peers"


class Task(NamedTuple):
    name: str
    dtype: str
    seed: int
    condition: str


@dataclass(frozen=True)
class Result:
    task: Task
    #: By judge: the condition for parity, and its name for a peer's rule.
    verdicts: dict[str, str]
    summary: str = ""
    margin: float | None = None
    seconds: float = 0.0

    def is_right(self, judge: str) -> bool:
        expected, verdict = CATALOGUE[self.task.name].expected, self.verdicts[judge]
        if expected != "inconclusive":
            return verdict == expected
        if self.task.condition == PEERS:
            return verdict == "fail"
        return verdict == expected and "dropout" in self.summary


def perform(task: Task) -> Result:
    start, entry = time.process_time(), CATALOGUE[task.name]
    if task.condition == PEERS:
        return Result(task, peers.verdicts(entry, task.dtype, task.seed))
    report = judge(entry, task.dtype, task.seed, task.condition)
    return Result(
        task,
        {task.condition: str(report.verdict)},
        report.summary,
        report.cases[0].coverage.margin,
        round(time.process_time() - start, 2),
    )


def default_path() -> Path:
    """Named after the code under test, so that an older engine's results are never resumed."""
    here, digest = Path(__file__).parent, hashlib.sha256(torch.__version__.encode())
    for folder in (Path(parity.__file__).parent, here):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return here.parents[1] / "build" / "detection" / f"{digest.hexdigest()[:12]}.jsonl"


def read(path: Path) -> dict[Task, Result]:
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            data = json.loads(line)
        except ValueError:  # The run was stopped while it wrote this line.
            continue
        task = Task(*data.pop("task"))
        results[task] = Result(task, **data)
    return results


def complete(tasks: Sequence[Task], path: Path, jobs: int) -> list[Result]:
    """A result for each task: from the file if it is there, and otherwise added to it."""
    known = read(path)
    missing = [task for task in tasks if task not in known]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for count, result in enumerate(_performed(missing, jobs), 1):
            known[result.task] = result
            file.write(f"\n{json.dumps(asdict(result))}")
            file.flush()
            if count % 100 == 0:
                print(f"{count} of {len(missing)}", file=sys.stderr)
    return [known[task] for task in tasks]


def _performed(tasks: Sequence[Task], jobs: int) -> Iterator[Result]:
    if jobs == 1:
        yield from map(perform, tasks)
        return
    preload()
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    try:
        yield from pool.map(perform, tasks, chunksize=4)
    finally:
        pool.shutdown(cancel_futures=True)
