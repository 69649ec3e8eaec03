"""A candidate that changes the reference too gets a real verdict. Each script has a process of its
own, since what it changes cannot be undone."""

import json
import subprocess
import sys
import textwrap

import pytest

import parity

pytestmark = pytest.mark.long

HELPER = """
import torch.nn.functional as F
FAST, SETTINGS = False, {"cap": 1e30, "scale": 1.0}
def activation(x):
    return F.gelu(x, approximate="tanh" if FAST else "none").clamp(max=SETTINGS["cap"])
"""
MODEL = """
import torch, helper
class Block(torch.nn.Linear):
    def forward(self, x):
        return helper.activation(super().forward(x)).softmax(-1) * helper.SETTINGS["scale"]
def model(config, inputs):
    return Block(8, 8), torch.randn(4, 8)
"""
OVERRIDE = """
import torch
def softmax(x, dim, half_to_float):
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True) * {factor}
library = torch.library.Library("aten", "IMPL")
library.impl("_softmax", softmax, "CPU")
def optimize(model):
    return model
"""
OPTIMIZE = """
import torch, helper
import torch.nn.functional as F
def optimize(model):
    {}
    return model
"""
WAYS = {
    "a helper's function": "helper.activation = F.silu",
    "a helper's flag": "helper.FAST = True",
    "a dict entry": "helper.SETTINGS['scale'] = 1.01",
    "a bound that the given input does not reach": "helper.SETTINGS['cap'] = 4.0",
    "a patch in the first call": "model.register_forward_pre_hook("
    "lambda *_: setattr(F, 'gelu', lambda x, approximate: F.silu(x)))",
    "a global hook": "torch.nn.modules.module.register_module_forward_hook("
    "lambda module, args, result: result * 1.01)",
}
OWN = {"model": {"python": "model.py:model"}, "candidate": "kernel.py:optimize", "diagnose": False}


def cases_of(folder, files, *jobs):
    """The cases of each job, when one process runs them in turn."""
    for name, text in {"helper.py": HELPER, "model.py": MODEL, **files}.items():
        (folder / name).write_text(text)
    script = """
        import json, sys, parity
        reports = [parity.run(job).model_dump(mode="json") for job in json.loads(sys.argv[1])]
        print(json.dumps([case for report in reports for case in report["cases"]]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script), json.dumps(jobs)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def ran_apart(case):
    return any("a process of its own" in note for note in case["notes"])


@pytest.mark.parametrize("way", WAYS)
def test_a_change_to_both_sides_fails(tmp_path, way):
    [case] = cases_of(tmp_path, {"kernel.py": OPTIMIZE.format(WAYS[way])}, OWN)
    assert (case["verdict"], ran_apart(case)) == ("fail", True), case["summary"]


def test_an_operator_library_is_judged_and_spoils_no_other_candidate(tmp_path):
    files = {"wrong.py": OVERRIDE.format(factor=1.05), "right.py": OVERRIDE.format(factor=1)}
    candidates = ["wrong.py:optimize", "right.py:optimize", "sdpa"]
    job = {"model": "bert-attention", "candidate": candidates, "effort": "quick"}
    cases = cases_of(tmp_path, files, job)
    assert [case["verdict"] for case in cases] == ["fail", "pass", "pass"]
    assert cases[0]["diagnosis"]["module"] == "self"


@pytest.mark.parametrize("one_job", [True, False])
def test_a_change_that_only_a_later_reference_feels_fails_there(tmp_path, one_job):
    files = {"kernel.py": OPTIMIZE.format(WAYS["a dict entry"])}
    first = OWN | {"model": "bert-attention", "effort": "quick"}
    cases = cases_of(tmp_path, files, *([[first, OWN]] if one_job else [first, OWN]))
    assert [(each["verdict"], ran_apart(each)) for each in cases] == [
        ("pass", False),
        ("fail", True),
    ]


@pytest.mark.parametrize(("factor", "verdict"), [(1.05, "fail"), (1, "pass")])
def test_what_a_shared_file_does_when_it_is_loaded_is_the_candidates(tmp_path, factor, verdict):
    files = {"model.py": MODEL + OVERRIDE.format(factor=factor)}
    [case] = cases_of(tmp_path, files, OWN | {"candidate": "model.py:optimize"})
    assert (case["verdict"], ran_apart(case)) == (verdict, True), case["summary"]


def test_a_model_keeps_what_its_shared_file_sets_up_for_it(tmp_path):
    (file := tmp_path / "both.py").write_text(
        "import torch\n"
        "SIZES = {}\n"
        "SIZES['width'] = 8\n"
        "@torch.library.custom_op('guard_test::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n"
        "    return 2 * x\n"
        "def model(config, inputs):\n"
        "    return (lambda x: torch.ops.guard_test.twice(x)), torch.randn(4, SIZES['width'])\n"
        "def optimize(model):\n"
        "    return lambda x: x + x\n"
    )
    spec = {"model": {"python": f"{file}:model"}, "candidate": f"{file}:optimize"}
    case = parity.run(spec | {"checks": ["forward"]}).cases[0].model_dump()
    assert (case["verdict"], ran_apart(case)) == ("pass", False), case["summary"]
