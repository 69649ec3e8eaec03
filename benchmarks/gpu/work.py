"""What there is to run, and one piece of it."""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

DEVICE = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
if DEVICE == "cpu":  # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"

import parity  # noqa: E402
from benchmarks.detection.cases import judge  # noqa: E402
from benchmarks.detection.catalogue import CATALOGUE  # noqa: E402
from benchmarks.gpu import habits, kernels  # noqa: E402

# Every so many entries of the catalogue. A GPU's machine has the cores for more.
_STRIDE = 9 if DEVICE == "cpu" else 3
_DTYPES = "bfloat16", "float32", "float16"


def _judged(run: Callable[[], parity.Report]) -> tuple[str, str]:
    report = run()
    return str(report.verdict), report.summary


def _tests() -> tuple[str, str]:
    files = [str(path) for path in Path("tests/engine").rglob("test_*.py") if _has_cuda(path)]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--tb=short", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    return "fail" if done.returncode else "pass", (done.stdout + done.stderr)[-6000:].strip()


def _has_cuda(path: Path) -> bool:
    return "mark.cuda" in path.read_text()


@cache
def work() -> dict[str, tuple[str, Callable[[], tuple[str, str]]]]:
    """By name, the right verdict and what gives it."""
    found = {"tests": ("pass", _tests)}
    for name, sound, faulty in (*kernels.cases(DEVICE), *habits.cases(DEVICE)):
        found[f"{name}/sound"] = "pass", partial(_judged, partial(sound, DEVICE))
        found[f"{name}/faulty"] = "fail", partial(_judged, partial(faulty, DEVICE))
    for number, entry in enumerate(list(CATALOGUE.values())[::_STRIDE]):
        dtypes = [dtype for dtype in _DTYPES if dtype in entry.dtypes]
        run = partial(judge, entry, dtype := dtypes[number % len(dtypes)], 100, device=DEVICE)
        found[f"detection/{entry.name}/{dtype}"] = entry.expected, partial(_judged, run)
    return found


def perform(name: str) -> tuple[dict[str, object], bool]:
    """Its result, and whether the device still works."""
    torch.set_num_threads(1)
    start = time.monotonic()
    try:
        verdict, summary = work()[name][1]()
    except Exception:
        verdict, summary = "error", traceback.format_exc()
    seconds = round(time.monotonic() - start, 1)
    return {"verdict": verdict, "summary": summary, "seconds": seconds}, _device_works()


def _device_works() -> bool:
    try:
        return torch.ones(2, device=DEVICE).sum().item() == 2
    except RuntimeError:
        return False
