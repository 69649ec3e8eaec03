import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

import parity

pytestmark = pytest.mark.long

BY_LAYER = {"model": "gpt2-lm", "config": {"scale_attn_by_inverse_layer_idx": True}}


@pytest.fixture(scope="module")
def older():
    """An environment with transformers 5.2.0 and our torch, and neither parity nor pydantic."""
    home = Path(sys.prefix) / "test-environments" / "transformers-5.2.0"
    if not (home / "ready").exists():
        venv.create(home, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
        torch = distribution("torch")
        for top in {path.parts[0] for path in torch.files} - {".."}:
            (packages / top).symlink_to(torch.locate_file(top))
        pip = [sys.executable, "-m", "pip", "-q", "--python", home / "bin" / "python"]
        subprocess.run([*pip, "install", "transformers==5.2.0", "torch"], check=True)
        subprocess.run([*pip, "uninstall", "-y", "pydantic", "pydantic-core"], check=True)
        (home / "ready").touch()
    return str(home)


def test_the_bug_of_an_older_transformers_fails_and_the_report_names_the_version(older):
    script = (
        "import importlib.util, torch, transformers as t\n"
        "assert not importlib.util.find_spec('pydantic')\n"
        "c = t.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=97, initializer_range=0.2,"
        " scale_attn_by_inverse_layer_idx=True, attn_implementation='eager')\n"
        "m, x = t.GPT2LMHeadModel(c).eval(), torch.randint(97, (2, 12))\n"
        "eager = m(x).logits; m.set_attn_implementation('sdpa')\n"
        "assert (eager - m(x).logits).abs().max() > 0.01\n"
    )
    subprocess.run([f"{older}/bin/python", "-I", "-c", script], check=True)
    sides = [
        {"name": "sdpa", "environment": older},
        {"name": "eager", "environment": older},
        "sdpa",
    ]
    report = parity.run({**BY_LAYER, "candidate": sides})
    assert [case.verdict for case in report.cases] == ["fail", "pass", "pass"]
    assert report.cases[0].candidate.environment.versions["transformers"] == "5.2.0"
    assert "-> 5.2.0" in str(report)
    assert sum(probe.status == "pass" for probe in report.cases[1].probes) > 8


def test_an_environment_without_torch_is_an_error_that_says_so(tmp_path):
    venv.create(tmp_path, symlinks=True)
    report = parity.run({"model": "sdpa", "reference": {"environment": str(tmp_path)}})
    assert report.verdict == "error"
    assert "No module named 'torch'" in report.summary


def test_a_folder_that_is_no_environment_is_refused(tmp_path):
    with pytest.raises(parity.SpecError, match="bin/python"):
        parity.run({"model": "sdpa", "reference": {"environment": str(tmp_path)}})
