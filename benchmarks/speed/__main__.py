"""`python -m benchmarks.speed [NAME ...]` prints the speed table of docs/measurements.md."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.speed import engine, large, service
from benchmarks.speed.work import rows_of

_GROUPS = (
    service.small_job,
    service.long_jobs,
    engine.overhead,
    engine.judging,
    engine.reuse,
    engine.growth,
    service.command_line,
    service.busy_reads,
    service.submissions,
    large.pretrained,
    large.depth,
    large.many_comparisons,
    large.llama_1b,
    large.llama_8b,
)


def main():
    groups = {group.__name__: group for group in _GROUPS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(groups)}")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - groups.keys():
        parser.error(f"no group named {', '.join(sorted(unknown))}")
    print("| Work | Measured |\n|---|---|")
    for name in options.names or groups:
        # What one group leaves in the heap would change the next one's times and peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for work, figure in pool.submit(rows_of, groups[name], options.repeats).result():
                print(f"| {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
