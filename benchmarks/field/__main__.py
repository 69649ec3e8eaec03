"""Judge trained models with one opaque kernel, real library code, and a set written blind."""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "1"

import torch

import parity
from benchmarks.detection.results import default_path
from benchmarks.detection.tables import share, table
from benchmarks.field.entries import Entry
from parity.engine import preload

GROUPS = (
    "trained",
    "libraries",
    "unseen",
    "reported",
    "further",
    "hidden",
    "fresh",
    "engines",
    "recent",
    "third_party",
    "latest",
)


@dataclass(frozen=True)
class Result:
    name: str
    seed: int
    probes: str
    verdict: str
    #: Where the diagnosis put the fault.
    module: str | None
    summary: str
    margin: float | None
    seconds: float
    cause: str | None = None
    trigger: str | None = None


def entries_of(group: str) -> dict[str, Entry]:
    return {entry.name: entry for entry in import_module(f"benchmarks.field.{group}").ENTRIES}


def judge(entry: Entry, seed: int, probes: str = "auto") -> parity.Report:
    torch.manual_seed(seed)
    sides = entry.make()
    options = {"seed": seed, "probes": probes, **sides.options}
    return parity.compare(sides.reference, sides.candidate, sides.args, sides.kwargs, **options)


def _perform(task: tuple[str, int, str]) -> Result:
    name, seed, probes = task
    start = time.process_time()
    case = judge(entries_of(name.partition("/")[0])[name], seed, probes).cases[0]
    found, seconds = case.diagnosis, round(time.process_time() - start, 1)
    module, cause = (found.module, found.cause) if found else (None, None)
    margin = case.coverage.margin
    return Result(
        *task, str(case.verdict), module, case.summary, margin, seconds, cause, case.trigger
    )


def _in_own_process(task: tuple[str, int, str]) -> Result:
    """So that one large model's memory is gone before the next, and a crash ends only its case."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_perform, task).result()
        except Exception as error:
            return Result(*task, "error", None, repr(error), None, 0.0)


def _is_right(result: Result, entry: Entry) -> bool:
    return result.verdict == ("fail" if entry.fault else "pass")


def _is_located(result: Result, entry: Entry) -> bool:
    """At the module that holds the fault, or at one inside it."""
    inside = f"{result.module}.".startswith(f"{entry.module}.") or not entry.module
    return result.verdict == "fail" and result.module is not None and inside


def render(results: Sequence[Result], entries: dict[str, Entry]) -> str:
    rows = []
    for group, probes in dict.fromkeys((r.name.partition("/")[0], r.probes) for r in results):
        own = [
            (r, entries[r.name]) for r in results if r.name.startswith(group) and r.probes == probes
        ]
        faults, sound = [each for each in own if each[1].fault], [r for r, e in own if not e.fault]
        rows.append(
            [
                group + ", without probes" * (probes == "none"),
                share([_is_right(*each) for each in faults]),
                share([_is_located(*each) for each in faults]),
                share([result.verdict == "fail" for result in sound]),
                str(sum(result.verdict not in ("pass", "fail") for result, _ in own)),
            ]
        )
    return table(["Set", "Caught", "At the right module", "False alarms", "No verdict"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.field", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    add("--names", nargs="+", default=["*"], help="patterns, such as '*norm*'")
    add("--only", choices=("faults", "sound"))
    add("--seeds", nargs="+", type=int, default=[100])
    add("--probes", nargs="+", choices=("auto", "none"), default=["auto"])
    add("--jobs", type=int, default=1, help="processes; a trained model takes up to 9 GB in each")
    add("--results", type=Path, help="the file to resume; default: under build/detection/")
    options = parser.parse_args()
    entries = {name: entry for group in options.groups for name, entry in entries_of(group).items()}
    tasks = [
        (name, seed, probes)
        for probes in options.probes
        for seed in options.seeds
        for name, entry in entries.items()
        if any(fnmatchcase(name, pattern) for pattern in options.names)
        and options.only in (None, "faults" if entry.fault else "sound")
    ]
    path = options.results or default_path().with_suffix(".field.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = (
        Result(**json.loads(line))
        for line in (path.read_text().splitlines() if path.exists() else ())
    )
    known = {(result.name, result.seed, result.probes): result for result in stored}
    torch.set_num_threads(1)
    preload()
    with ThreadPoolExecutor(options.jobs) as pool:
        for result in pool.map(_in_own_process, [task for task in tasks if task not in known]):
            known[result.name, result.seed, result.probes] = result
            with path.open("a") as file:
                print(json.dumps(asdict(result)), file=file)
    results = [known[task] for task in tasks]
    print(render(results, entries))
    for result in results:
        entry = entries[result.name]
        if not _is_right(result, entry) or (entry.fault and not _is_located(result, entry)):
            print(f"\n{result.name}, seed {result.seed}: {result.verdict}. {result.summary}")


if __name__ == "__main__":
    main()
