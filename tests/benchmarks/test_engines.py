"""Kernel tests in the manner of inference engines, each as one call with no tolerance."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_each_passes_and_fails_with_its_planted_fault(tmp_path):
    """In another process, since Triton must be imported with its interpreter on."""
    path = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks.field", "--groups", "engines", "--results", path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    verdicts = [json.loads(line)["verdict"] for line in path.read_text().splitlines()]
    assert verdicts == ["pass", "fail"] * 25, done.stdout
