import io
import random
import zipfile

import numpy
import pytest
import torch
from safetensors.torch import save_file

import parity
from parity.comparison.tensor_files import read_tensors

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


def damaged(path):
    numpy.savez_compressed(path, input_ids=numpy.arange(5000).reshape(50, 100))
    content = bytearray(path.read_bytes())
    content[70:90] = b"\xff" * 20
    path.write_bytes(content)


def zipped_on_a_mac(path):
    numpy.savez(path, input_ids=IDS.numpy())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._input_ids.npy", b"\0\5\26\7" + bytes(200))


def claiming_4_tb(path):
    header = {"descr": "<i8", "fortran_order": False, "shape": (10**6, 5 * 10**5)}
    numpy.lib.format.write_array_header_1_0(member := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("input_ids.npy", member.getvalue())


@pytest.mark.parametrize("field", ["inputs", "upstream"])
@pytest.mark.parametrize(
    ("write", "cause"),
    [(damaged, "input_ids"), (zipped_on_a_mac, "__MACOSX"), (claiming_4_tb, "4,000,000,000,000")],
)
def test_a_damaged_file_is_named_and_the_reference_is_not_blamed(tmp_path, write, cause, field):
    write(tmp_path / "mine.npz")
    with pytest.raises(parity.SpecError, match=f"data.{field}.*Cannot read mine.npz.*{cause}"):
        run({field: str(tmp_path / "mine.npz")}, model="bert-attention")


@pytest.mark.parametrize("save", [numpy.savez, numpy.savez_compressed])
def test_whichever_byte_is_damaged_the_file_is_named_or_its_values_are_right(tmp_path, save):
    save(path := tmp_path / "mine.npz", input_ids=IDS.numpy())
    sound, draw, refused = path.read_bytes(), random.Random(0), 0
    for place in range(len(sound)):
        content = bytearray(sound)
        content[place] ^= draw.randrange(1, 256)
        path.write_bytes(content)
        try:
            assert torch.equal(read_tensors(str(path), "data.inputs")["input_ids"], IDS)
        except parity.SpecError as error:
            assert "mine.npz" in str(error)
            refused += 1
    assert refused > len(sound) / 2
