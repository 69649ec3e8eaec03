"""A slice of the field benchmark: real kernels and libraries, and a trained model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

EXPECTED = {
    "libraries/triton-matmul-float16": "pass",
    "libraries/liger-cross-entropy-float32": "pass",
    "libraries/lora-merge-wrong-scale-bfloat16": "fail",
    "trained/minilm-norm-epsilon": "fail",
}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
def test_real_code_passes_and_its_faults_fail(tmp_path):
    # In another process, since Triton must be told to interpret before it is first imported.
    results = tmp_path / "results.jsonl"
    command = ["-m", "benchmarks.field", "--groups", "trained", "libraries", "--probes", "none"]
    subprocess.run(
        [sys.executable, *command, "--results", results, "--names", *EXPECTED],
        cwd=Path(__file__).parents[3],
        check=True,
    )
    found = [json.loads(line) for line in results.read_text().splitlines()]
    assert {each["name"]: each["verdict"] for each in found} == EXPECTED, found
