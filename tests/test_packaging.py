"""The package as users install it, run away from the checkout."""

import json
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tracked(*folders):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return run("git", "-C", ROOT, "ls-files", *folders).splitlines()


def wheel(folder):
    files = tracked("parity", "service")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    expected = {"parity_" + name if name.startswith("service/") else name for name in files}
    assert expected <= set(zipfile.ZipFile(built).namelist())
    return built


def git_url(folder):
    tracked()
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_main_job(tmp_path, source):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path))
    # It borrows our dependencies. A path in a .pth file does not bring our editable install along.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import parity_service as s; print(s.__file__)", cwd=tmp_path)
    assert where.startswith(str(home))
    page = tmp_path / "report.html"
    command = home / "bin" / "parity", "run", "-", "--json", "--html", page
    assert (
        json.loads(run(*command, input="model: bert-attention", cwd=tmp_path))["verdict"] == "pass"
    )
    assert "<svg" in page.read_text()


def test_a_pin_that_conflicts_with_pypis_torch_does_not_resolve(tmp_path):
    pins = tmp_path / "constraints.txt"
    pins.write_text(re.sub(r"triton==.*", "triton==3.9.0", (ROOT / "constraints.txt").read_text()))
    command = [sys.executable, ".ci/resolve.py", pins]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "triton" in done.stdout
    assert "darwin, Python 3.11, [dev,onnx,int8,jax,postgres]: resolves" in done.stdout
