"""Takes the packages that a plain PyTorch image lacks to a machine with no network.

Run it where there is one; its arguments go to `pip download`. It imports only Python's own modules.
"""

import os
import platform
import subprocess
import sys
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

WHEELS = Path("build/wheels")
# By module, what the check needs besides torch, Triton, transformers and what those bring.
_NEEDED = {
    "cloudpickle": "cloudpickle",
    "httpx": "httpx",
    "platformdirs": "platformdirs",
    "psutil": "psutil",
    "pydantic": "pydantic",
    "pygments": "pygments",
    "pytest": "pytest",
    "pytest_timeout": "pytest-timeout",
    "rich": "rich",
}
_PYTHONS = "3.11", "3.12", "3.13", "3.14"
_PIP = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"


def download(options: list[str]) -> None:
    """For Linux on this kind of processor, and every Python, unless `options` name others."""
    if not any(each.startswith("--platform") for each in options):
        tags = ("manylinux2014", "manylinux_2_28")
        options = [*options, *(f"--platform={tag}_{platform.machine()}" for tag in tags)]
    named = any(each.startswith("--python-version") for each in options)
    command = [*_PIP, "download", "--only-binary=:all:", "-c", "constraints.txt", "-d", WHEELS]
    for python in _PYTHONS[:1] if named else _PYTHONS:
        wanted = [f"--python-version={python}", *options, *_NEEDED.values()]
        subprocess.run([*command, *wanted], check=True)


def add_missing() -> None:
    """They go in a folder that only this process and its children see."""
    if not (missing := [name for module, name in _NEEDED.items() if not find_spec(module)]):
        return
    if not any(WHEELS.glob("*.whl")):
        sys.exit(
            f"This Python lacks {', '.join(missing)}. Install them, or run `make gpu-wheels` on a "
            f"machine with a network and bring {WHEELS} along."
        )
    folder = WHEELS.with_name(f"packages-{sys.implementation.cache_tag}").absolute()
    command = [*_PIP, "install", "--no-index", "--find-links", WHEELS, "--upgrade"]
    subprocess.run([*command, "--no-warn-conflicts", "--target", folder, *missing], check=True)
    # First, since pydantic may need a newer typing_extensions than the machine's.
    sys.path.insert(0, str(folder))
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{before}" if before else str(folder)
    invalidate_caches()


if __name__ == "__main__":
    download(sys.argv[1:])
