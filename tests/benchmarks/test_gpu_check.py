"""What `make gpu-check` does on a machine that lacks packages, or whose device fails."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from benchmarks.gpu.processes import perform_all


def perform(name):
    if name == "crashes":
        os._exit(1)
    time.sleep(600 * (name == "hangs"))
    return {"verdict": "pass", "process": os.getpid()}, name != "breaks the device"


def test_a_process_is_kept_until_it_breaks_its_device_or_dies():
    names = ["first", "breaks the device", "second", "crashes", "third"]
    found = perform_all(perform, names, jobs=1, seconds=120)
    first, breaks, second, crashes, third = (found[name].get("process") for name in names)
    assert first == breaks and len({first, second, third} - {None}) == 3
    assert (crashes, found["crashes"]["verdict"]) == (None, None)


def test_work_that_outlasts_the_time_has_no_verdict():
    found = perform_all(perform, ["hangs", "never starts"], jobs=1, seconds=1)
    assert [each["verdict"] for each in found.values()] == [None, None]


def test_a_missing_package_is_named_and_then_taken_from_the_wheels(tmp_path):
    script = (
        "import subprocess, sys\n"
        "from benchmarks.gpu import wheels\n"
        "wheels._NEEDED['brought'] = 'brought'\n"
        "wheels.add_missing()\n"
        "import brought\n"
        "subprocess.run([sys.executable, '-c', 'import brought'])\n"
    )
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}

    def run():
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    assert "lacks brought. Install them, or run `make gpu-wheels`" in run().stderr
    (folder := tmp_path / "build/wheels").mkdir(parents=True)
    with zipfile.ZipFile(folder / "brought-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("brought.py", "print('here')")
        about = "brought-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: brought\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    assert run().stdout.split() == ["here", "here"]
