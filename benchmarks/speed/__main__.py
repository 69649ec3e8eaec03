"""`python -m benchmarks.speed [NAME ...]` prints the table of docs/speed.md."""

import argparse

from benchmarks.speed import engine, service

_GROUPS = (
    service.small_job,
    service.long_jobs,
    engine.overhead,
    engine.judging,
    service.peak_memory,
    engine.reuse,
    service.next_commit,
    engine.growth,
    service.command_line,
    service.busy_reads,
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
        for work, figure in groups[name](options.repeats):
            print(f"| {work} | {figure} |", flush=True)


main()
