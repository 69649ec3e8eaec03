"""Runs tests in a process that has the simulated device, where `auto` therefore means it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device.building import built
from tests.programs import require

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "files",
    [
        "device/on_device/habits.py engine/sides/test_conformance.py engine/sides/test_cuda.py",
        "device/on_device/verdicts.py",
    ],
    ids=["runners", "verdicts"],
)
def test_on_the_simulated_device(files):
    require("g++")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            *(f"tests/{f}" for f in files.split()),
        ],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(built())},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
