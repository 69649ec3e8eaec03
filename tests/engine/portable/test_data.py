import numpy
import pytest
import torch
from safetensors.torch import save_file

import parity

IDS = torch.tensor([[5, 9, 2, 7, 1], [0, 0, 4, 8, 3], [6, 6, 1, 2, 9]])
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])


def run(data, **more):
    return parity.run({"model": "gpt2-lm", "data": data, "probes": "none", **more})


@pytest.mark.parametrize("format", ["safetensors", "npz"])
def test_inputs_come_from_the_file_and_their_padding_is_found(tmp_path, format):
    path = tmp_path / f"inputs.{format}"
    if format == "npz":
        numpy.savez(path, input_ids=IDS.int().numpy(), attention_mask=MASK.numpy())
    else:
        save_file({"input_ids": IDS, "attention_mask": MASK}, path)
    report = run({"inputs": str(path)})
    logits = report.cases[0].tensors[0]
    assert report.verdict == "pass"
    assert logits.shape[:2] == [3, 5]
    assert logits.left_out == 2 * logits.shape[2]


def test_a_fault_on_the_users_own_values_fails(tmp_path):
    (tmp_path / "port.py").write_text(
        "def build(module):\n    return lambda x, **options: module(x.clamp(max=50), **options)\n"
    )
    hidden = torch.rand(1, 4, 64)
    hidden[0, 2, 3] = 60
    save_file({"hidden_states": hidden}, tmp_path / "x.safetensors")
    spec = {"model": "bert-attention", "candidate": f"{tmp_path}/port.py:build", "probes": "none"}
    assert parity.run(spec).verdict == "pass"
    assert parity.run({**spec, "data": {"inputs": tmp_path / "x.safetensors"}}).verdict == "fail"


def test_the_upstream_gradient_is_the_users(tmp_path):
    save_file({"output": torch.zeros(2, 8, 64)}, tmp_path / "zeros")
    report = run({"upstream": str(tmp_path / "zeros")}, model="bert-attention")
    assert report.verdict == "inconclusive"
    assert "every gradient of the reference is zero" in report.summary


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save({"input_ids": IDS}, path), "pickle"),
        (lambda path: numpy.savez(path, input_ids=numpy.array([{}])), "allow_pickle"),
        (lambda path: path.write_text("1,2,3"), "neither safetensors nor npz"),
        (lambda path: save_file({"input_id": IDS}, path), "Did you mean 'input_ids'"),
        (lambda path: save_file({"input_ids": IDS.float()}, path), "the model takes a tensor like"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, write, cause):
    write(tmp_path / "inputs.npz")
    with pytest.raises(parity.SpecError, match=cause):
        run({"inputs": str(tmp_path / "inputs.npz")})
