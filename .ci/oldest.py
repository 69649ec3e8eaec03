"""Installs the lowest declared version of each dependency in front of .venv's, and runs a smoke
test. torch stays, since another build of it is gigabytes."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

TARGET = Path("build/oldest").resolve()
SMOKE = [
    "tests/engine/models/test_pretrained.py",
    "tests/service/test_smoke.py",
]

declared = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
lowest = [
    line.partition(",")[0].replace(">=", "==")
    for line in declared
    if Requirement(line).name != "torch"
]
pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
shutil.rmtree(TARGET, ignore_errors=True)
subprocess.run([*pip, "--target", TARGET, *lowest], check=True)
# transformers 4 would import .venv's JAX, which needs a newer NumPy.
(TARGET / "sitecustomize.py").write_text("import sys\nsys.modules.update(jax=None, flax=None)\n")
# The newer packages behind them declare pytest plug-ins that the older ones lack.
variables = os.environ | {
    "PYTHONPATH": str(TARGET),
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
sys.exit(
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "pytest_timeout",
            *SMOKE,
            *sys.argv[1:],
        ],
        env=variables,
    ).returncode
)
