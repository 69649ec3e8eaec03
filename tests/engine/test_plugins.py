"""What other packages and tools meet: entry points, the pytest plugin and the public names."""

import json
import os
import subprocess
import sys

import pytest

import parity

pytestmark = pytest.mark.long

PLUGIN = """
from parity.plugins import Family, Implementation, Probe, Settings

class Inputs(Settings):
    batch: int = 4

FAMILY = Family(
    name="affine", summary="", model="acme_code:Affine", config=Settings, inputs=Inputs,
    implementations=(Implementation(name="plain", summary="", build="acme_code:same"),),
    reference="plain", candidate="clipped",
)
CLIPPED = Implementation(name="clipped", summary="", build="acme_code:clipped")
HUGE = Probe(name="huge", summary="", run="acme_code:huge")
"""
CODE = """
import torch
from parity.plugins import Example, Model, Trial

class Affine(Model):
    def module(self, overrides):
        return torch.nn.Linear(8, 8)

    def example(self, inputs):
        return Example(args=(torch.randn(inputs.batch, 8),), names=("x",), data=("x",))

def same(module, context):
    return module

def clipped(module, context):
    return lambda x: module(x.clamp(-1000, 1000))

def huge(pair):
    yield Trial(example=pair.example.map(lambda name, x: x * 1e4), label="times 10000")
"""
PROJECT = """
[project]
name = "acme"
version = "1"
[project.entry-points]
"parity.models" = {affine = "acme:FAMILY", broken = "acme:MISSING"}
"parity.candidates" = {clipped = "acme:CLIPPED"}
"parity.probes" = {huge = "acme:HUGE"}
[tool.setuptools]
py-modules = ["acme", "acme_code"]
"""


def python(*arguments, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )


def test_an_installed_package_adds_a_model_an_implementation_and_a_probe(tmp_path):
    for name, text in (("acme.py", PLUGIN), ("acme_code.py", CODE), ("pyproject.toml", PROJECT)):
        (tmp_path / name).write_text(text)
    site = tmp_path / "site"
    installed = python("-m", "pip", "install", "-q", "--target", str(site), str(tmp_path))
    assert installed.returncode == 0, installed.stderr
    script = (
        "import parity\n"
        "print(parity.run({'model': 'affine'}).model_dump_json())\n"
        "parity.run({'model': 'broken'})\n"
    )
    ran = python("-c", script, PYTHONPATH=str(site))
    report = parity.Report.model_validate(json.loads(ran.stdout))
    assert report.verdict == "fail"
    assert report.cases[0].failures[0].probe == "huge"
    assert "The plug-in 'broken' failed to load" in ran.stderr


def test_pytest_collects_each_case_and_prints_the_report(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "def sound(module): return module\n"
        "def broken(module): return lambda *a, **k: module(*a, **k) * 1.01\n"
    )
    (tmp_path / "parity-attention.yaml").write_text(
        "model: sdpa\ninputs: {seq_len: 8}\nprobes: none\n"
        "candidate: [kernels.py:sound, kernels.py:broken]\n"
    )
    (tmp_path / "parity-typo.yml").write_text("model: spda\n")
    (tmp_path / "other.yaml").write_text("not: ours\n")
    ran = python("-m", "pytest", "-q", "--continue-on-collection-errors", cwd=tmp_path)
    assert "1 failed, 1 passed, 1 error" in ran.stdout
    assert "FAIL  sdpa [candidate=kernels.py:broken]" in ran.stdout
    assert "Did you mean 'sdpa'?" in ran.stdout


def test_the_pytest_plugin_imports_nothing_when_unused(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    ours = {name for name in sys.modules if name.split('.')[0] in ('parity', 'torch')}\n"
        "    assert ours == {'parity', 'parity.pytest_plugin',"
        " 'parity.core', 'parity.core.version'}\n"
    )
    assert python("-m", "pytest", "-q", cwd=tmp_path).returncode == 0


def test_specs_reports_and_registries_need_no_torch():
    script = (
        "import sys, parity, parity.plugins, parity.report.terminal\n"
        "from parity.spec.loading import parse_specs\n"
        "parity.Report, parity.Spec, parity.run, parity.plugins.Family\n"
        "parse_specs('model: gpt2-lm\\nchecks: [training]')\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
    )
    ran = python("-c", script)
    assert ran.returncode == 0, ran.stderr


def test_the_public_names():
    expected = [
        "Report",
        "Spec",
        "SpecError",
        "Verdict",
        "assert_parity",
        "compare",
        "from_dump",
        "from_jax",
        "run",
        "watch",
    ]
    assert parity.__all__ == expected
    assert all(getattr(parity, name) for name in expected)
