"""Judge the catalogue's faults and sound rewrites with parity and with other tools' rules."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks.detection import results, tables
from benchmarks.detection.cases import CONDITIONS, VARIED, rewrites_beside
from benchmarks.detection.catalogue import CATALOGUE, FAMILIES
from benchmarks.detection.entries import DTYPES
from benchmarks.detection.results import PEERS, Task

TUNING_SEEDS, REPORTED_SEEDS = (0, 1), (100, 101, 102, 103, 104)
PAGE = Path(__file__).parents[2] / "docs" / "measurements.md"
START, END = "<!-- detection:start -->", "<!-- detection:end -->"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.detection", description=__doc__)
    add = parser.add_argument
    add("--tuning", action="store_true", help="seeds 0 and 1, without fairseq-mha and convnet")
    add("--families", nargs="+", choices=FAMILIES)
    add("--names", nargs="+", default=["*"], help="patterns, such as '*epsilon*'")
    add("--only", choices=("faults", "sound"))
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--seeds", nargs="+", type=int)
    conditions = (*CONDITIONS, *VARIED, PEERS)
    add("--conditions", nargs="+", choices=conditions, default=conditions)
    add("--jobs", type=int, default=2, help="processes, of one thread each")
    add("--results", type=Path, help="the file to resume; default: under build/detection/")
    add("--explain", action="store_true", help="print parity's summary of each wrong verdict")
    add("--list", action="store_true", help="print the chosen entries and stop")
    add("--update-docs", action="store_true", help="write the tables to docs/measurements.md")
    return parser


def _tasks(options: argparse.Namespace) -> list[Task]:
    usual = [name for name, family in FAMILIES.items() if not (options.tuning and family.held_out)]
    entries = [
        entry
        for entry in CATALOGUE.values()
        if entry.family.name in (options.families or usual)
        and any(fnmatchcase(entry.name, pattern) for pattern in options.names)
        and options.only in (None, "faults" if entry.kind else "sound")
    ]
    return [
        Task(entry.name, dtype, seed, condition)
        for seed in options.seeds or (TUNING_SEEDS if options.tuning else REPORTED_SEEDS)
        for entry in entries
        for dtype in options.dtypes
        if dtype in entry.dtypes
        for condition in options.conditions
        if rewrites_beside(entry) or not condition.endswith("crossed")
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not (tasks := _tasks(options)):
        parser.error("no entry matches; --list prints their names")
    if options.jobs < 1 or min(task.seed for task in tasks) < 0:
        parser.error("--jobs must be 1 or more, and --seeds 0 or more")
    if options.list:
        for entry in map(CATALOGUE.get, dict.fromkeys(task.name for task in tasks)):
            print(f"{entry.name} ({entry.kind or 'sound'}): {entry.summary}")
        return
    if options.update_docs and {t.name for t in tasks} != CATALOGUE.keys():
        parser.error("--update-docs needs the whole catalogue; leave the filters out")
    torch.set_num_threads(1)
    path = options.results or results.default_path()
    print(f"Results go to {path}", file=sys.stderr)
    found = results.complete(tasks, path, options.jobs)
    print(text := tables.render(found))
    for result in found if options.explain else ():
        if result.task.condition != PEERS and not result.is_right(result.task.condition):
            print(*result.task, result.summary)
    if options.update_docs:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(f"{before}{START}\n\n{text}\n\n{END}{rest.partition(END)[2]}")


if __name__ == "__main__":
    main()
