import json
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from parity import repro
from parity.core.errors import Refusal
from parity.spec.loading import load_specs

pytestmark = pytest.mark.long

MODEL = """
import torch
from torch import nn

from repro_test_sizes import WIDTH


def model(config, inputs):
    layers = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
    return nn.Sequential(*layers), (torch.randn(inputs["batch"], inputs["seq_len"], WIDTH),)


def weight_ignored(module):
    module[1].forward = lambda x: nn.functional.layer_norm(x, [WIDTH], None, module[1].bias)
    return module


def wrong_when_long(module):
    plain = module[1].forward
    module[1].forward = lambda x: plain(x) * (1.1 if x.shape[1] > 64 else 1)
    return module


def sound(module):
    return module


def only_here(module):
    return weight_ignored(module) if "unnamed-folder" in __file__ else module
"""


@pytest.fixture
def spec_for(tmp_path):
    folder = tmp_path / "unnamed-folder"
    folder.mkdir()
    (folder / "mine.py").write_text(MODEL)
    (folder / "repro_test_sizes.py").write_text("WIDTH = 8\n")
    (folder / "private.py").write_text("")

    def make(candidate):
        spec = {
            "model": {"python": f"{folder}/mine.py:model"},
            "inputs": {"batch": 4, "seq_len": 9},
            "candidate": {"python": f"{folder}/mine.py:{candidate}"},
            "checks": ["forward"],
        }
        return load_specs(spec)[0]

    return make


def test_a_bundle_holds_the_smallest_case_and_its_tensors_are_what_runs(spec_for, tmp_path):
    repro.write_bundle(spec_for("weight_ignored"), tmp_path / "out.zip")
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "reproduction"
    assert {path.name for path in (folder / "code").iterdir()} == {"mine.py", "repro_test_sizes.py"}
    spec = json.loads((folder / "spec.json").read_text())
    assert spec["inputs"] == {"batch": 1, "seq_len": 1}
    assert spec["candidate"]["python"] == "code/mine.py:weight_ignored"
    readme = (folder / "README.md").read_text()
    assert "1.weight is ignored" in readme
    assert str(tmp_path) not in readme

    # A probe found it; with the probe's weights stored, a plain call shows it.
    case = repro.load(folder)
    stored = load_file(folder / "results.safetensors")
    assert torch.equal(case.reference(*case.args), stored["reference.output.output"])
    assert not torch.allclose(case.reference(*case.args), case.candidate(*case.args), atol=1e-3)
    assert case.check().diagnosis.module == "1"

    weights = load_file(folder / "weights.safetensors")
    save_file({**weights, "1.weight": torch.ones(8)}, folder / "weights.safetensors")
    case = repro.load(folder)
    assert torch.allclose(case.reference(*case.args), case.candidate(*case.args), atol=1e-6)


def test_a_pass_has_no_bundle(spec_for, tmp_path):
    with pytest.raises(Refusal, match="nothing to reproduce"):
        repro.write_bundle(spec_for("sound"), tmp_path / "out.zip")


def test_a_bundle_that_passes_in_a_fresh_process_is_not_offered(spec_for, tmp_path):
    with pytest.raises(Refusal, match="not from its bundle in a fresh process"):
        repro.write_bundle(spec_for("only_here"), tmp_path / "out.zip")
    assert not (tmp_path / "out.zip").exists()


def test_a_bundle_holds_the_input_that_the_search_found(spec_for, tmp_path):
    repro.write_bundle(spec_for("wrong_when_long"), tmp_path / "out.zip")
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        archive.extractall(tmp_path)
    case = repro.load(tmp_path / "reproduction")
    assert case.args[0].shape[1] > 64
    assert not torch.allclose(case.reference(*case.args), case.candidate(*case.args), atol=1e-3)
    assert "is above 64" in (tmp_path / "reproduction" / "README.md").read_text()
