"""Resolves the pins for each platform and Python that we support, and installs nothing.

The CPU build of torch that CI installs has fewer requirements than PyPI's, so a pin that conflicts
with PyPI's would go unseen there. Usage: resolve.py [CONSTRAINTS]
"""

import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin")
# The oldest that pyproject.toml allows, and the newest for which torch has wheels.
PYTHONS = ("3.11", "3.14")
MAKE_INSTALL = ("dev", "onnx", "int8", "jax", "postgres")
CUDA_IMAGE = ("postgres", "onnx-gpu")

constraints = Path(sys.argv[1] if sys.argv[1:] else "constraints.txt")
(torch_version,) = re.findall(r"^torch==(.+)$", constraints.read_text(), re.MULTILINE)
targets = [*product(PLATFORMS, PYTHONS, [MAKE_INSTALL]), (PLATFORMS[0], PYTHONS[0], CUDA_IMAGE)]
failed = False
for platform, python, extras in targets:
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "pyproject.toml", "-"]
    command += ["--constraints", str(constraints), "--only-binary", ":all:"]
    command += ["--python-platform", platform, "--python-version", python]
    command += [f"--extra={extra}" for extra in extras]
    done = subprocess.run(
        command,
        input=f"torch==={torch_version}",  # With three signs, a build such as +cpu does not match.
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},  # torch's wheels need it.
        capture_output=True,
        text=True,
    )
    failed |= done.returncode != 0
    outcome = done.stderr if done.returncode else "resolves"
    print(f"{platform}, Python {python}, [{','.join(extras)}]: {outcome}")
sys.exit(failed)
