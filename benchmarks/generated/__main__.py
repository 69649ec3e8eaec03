"""Judge faults that are made by editing the source of real references, each run as a kernel."""

import argparse
import hashlib
import json
import multiprocessing
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.detection.results import default_path
from benchmarks.generated import tables
from benchmarks.generated.cases import Result, results_of
from benchmarks.generated.edits import Source, shuffled
from benchmarks.generated.further_references import FURTHER
from benchmarks.generated.references import HELD_OUT, TUNING, is_installed
from parity.engine import preload

SETS = {
    "tuning": list(filter(is_installed, TUNING)),
    "held-out": list(filter(is_installed, HELD_OUT)),
    "further": list(filter(is_installed, FURTHER)),
}
DTYPES = ("float32", "float16", "bfloat16")
#: Counted faults for each reference. The held-out set then has over 1,000 cases, even without fla.
EACH = 8
#: The inputs take kilobytes, so an edit that wants this much is a runaway.
MEMORY = 8 * 2**30


def _default_path() -> Path:
    """Named after the engine and this benchmark, so that stale results are never resumed."""
    engine, files = default_path(), sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return engine.parents[1] / "generated" / f"{engine.stem}-{digest[:8]}.jsonl"


def _read(path: Path) -> dict[tuple[str, str], Result]:
    results = []
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(ValueError):  # The run was stopped while it wrote this line.
            results.append(Result(**json.loads(line)))
    return {result.key: result for result in results}


def _work(pipe: Connection, *task: Any) -> None:
    limit = psutil.Process().memory_info().vms + MEMORY
    with suppress(ValueError):  # A lower limit is in force.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for result in results_of(*task):
        pipe.send(result)


def _perform(
    tasks: Sequence[tuple[Any, ...]], jobs: int, path: Path | None
) -> tuple[list[Result], list[str]]:
    """The results, and the references whose process died. A Pool would wait for those for ever."""
    context, known = multiprocessing.get_context("fork"), _read(path) if path else {}
    results: dict[str, list[Result]] = {task[0].reference.name: [] for task in tasks}
    waiting, running, died = list(tasks), {}, []
    while waiting or running:
        while waiting and len(running) < jobs:
            task, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
            args = theirs, *task, known, path is not None
            running[ours] = context.Process(target=_work, args=args, name=task[0].reference.name)
            running[ours].start()
            theirs.close()
        for pipe in wait(list(running)):
            try:
                result = pipe.recv()
            except EOFError:
                process = running.pop(pipe)
                process.join()
                died += [process.name] if process.exitcode else []
                print(f"{process.name} ended; {len(waiting) + len(running)} left", file=sys.stderr)
                continue
            results[result.reference].append(result)
            if path and result.key not in known:
                with path.open("a") as file:
                    file.write(f"\n{json.dumps(asdict(result))}")
    return [result for each in results.values() for result in each], died


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generated", description=__doc__)
    add = parser.add_argument
    add("--set", choices=list(SETS), default="tuning")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--names", nargs="+", default=["*"], help="patterns of references or faults: '*norm*'")
    add("--each", type=_positive, default=EACH, help="counted faults for each reference")
    add("--sample", type=_positive, help="in place of --each: this many edits, counted or not")
    add("--seed", type=int, default=0, help="chooses the edits")
    add("--jobs", type=_positive, default=1)
    add("--results", type=Path, help="the file to resume; default: under build/generated/")
    add("--list", action="store_true", help="count the faults, and judge none")
    options = parser.parse_args()

    def is_named(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in options.names)

    torch.set_num_threads(1)
    sources = {reference.name: Source(reference) for reference in SETS[options.set]}
    named = (f for n, s in sources.items() for f in s.faults() if is_named(n) or is_named(f.id))
    faults = shuffled(named, options.seed)[: options.sample]
    if not faults:
        parser.error(f"nothing in the set {options.set} has such a name")
    tasks = [
        (source, own, options.dtypes, options.sample or options.each)
        for name, source in sources.items()
        if (own := [fault for fault in faults if fault.id.startswith(f"{name}:")])
    ]
    path = None if options.list else options.results or _default_path()
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        preload()
    results, died = _perform(tasks, options.jobs, path)
    if options.list:
        print(tables.counts(results, options.dtypes))
    else:
        print(tables.scores(results, options.dtypes, {fault.id: fault for fault in faults}))
    if died:
        sys.exit(f"These results are incomplete. The process died for: {', '.join(died)}")


if __name__ == "__main__":
    main()
