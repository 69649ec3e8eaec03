"""Run the CUDA tests, real kernels and a slice of the detection benchmark, and write one file.

Without a GPU, the same run on the CPU and on Triton's interpreter.
"""

import argparse
import json
import os
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu import wheels
from benchmarks.gpu.processes import perform_all

# Leaves half a minute of eight for starting and writing.
_SECONDS = 450


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes")
    parser.add_argument("--only", default="*", help="a pattern for names, such as 'triton/*'")
    options, start = parser.parse_args(), time.monotonic()
    wheels.add_missing()
    from benchmarks.gpu.work import DEVICE, perform, work
    from parity.sides.environment import describe_environment

    names = [name for name in work() if fnmatchcase(name, options.only)]
    if not names:
        parser.error(f"No case's name matches {options.only!r}.")
    found = perform_all(perform, names, options.jobs, start + _SECONDS - time.monotonic())
    results = [{"name": name, "expected": work()[name][0], **found[name]} for name in names]
    wrong = [each for each in results if each["verdict"] != each["expected"]]
    seconds = round(time.monotonic() - start)
    environment = describe_environment().model_dump(mode="json")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    document = {"environment": environment, "seconds": seconds, "wrong": len(wrong)}
    options.out.write_text(json.dumps(document | {"results": results}, indent=1) + "\n")
    for each in wrong:
        print(f"{each['name']}: {each['verdict']}, not {each['expected']}. {each['summary']}")
    print(f"{len(results) - len(wrong)} of {len(results)} right on {DEVICE}, in {seconds} s.")
    print(f"The results are in {options.out}.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
