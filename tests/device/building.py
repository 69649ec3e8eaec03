"""Builds the simulated device into a folder. With that on PYTHONPATH, torch finds the device.

PYTHONPATH=$(python -m tests.device.building) parity run spec.yaml
"""

import hashlib
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[1] / "build" / "simulated-device"


def built() -> Path:
    """It is built once for each torch and each state of the sources."""
    source, plug_in = _HERE / "backend.cpp", _HERE / "plug_in.py"
    torch = Path(find_spec("torch").origin).parent
    key = f"{torch} {version('torch')}".encode() + source.read_bytes() + plug_in.read_bytes()
    folder = _BUILDS / hashlib.sha256(key).hexdigest()[:16]
    if folder.exists():
        return folder
    _BUILDS.mkdir(parents=True, exist_ok=True)
    draft = Path(mkdtemp(dir=_BUILDS))
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", source, "-o", draft / "backend.so"]
    command += ["-isystem", torch / "include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, f"-Wl,-rpath,{torch}/lib"], check=True)
    shutil.copy(plug_in, draft / "simulated_device.py")
    (record := draft / "simulated_device-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-device\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[torch.backends]\nsimulated = simulated_device:load\n"
    )
    draft.chmod(0o755)
    with suppress(OSError):  # Another process has built it meanwhile.
        draft.rename(folder)
    return folder


if __name__ == "__main__":
    print(built())
