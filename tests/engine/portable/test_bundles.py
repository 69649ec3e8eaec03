from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import parity
from parity.recording import record

RECORDED = {
    "model": "bert-attention",
    "config": {"hidden_size": 16, "num_attention_heads": 2},
    "dtype": "bfloat16",
    "seed": 3,
}
OTHER_EPSILON = {"name": "fused", "config": {"layer_norm_eps": 1e-5}}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "bert.parity"
    assert record(parity.Spec(**RECORDED), path) > 10
    return path


def against(bundle, **more):
    return parity.run({"model": "bert-attention", "reference": {"bundle": str(bundle)}, **more})


def test_a_bundle_gives_the_rows_that_the_live_reference_gives(bundle):
    replayed, live = against(bundle).cases[0], parity.run(RECORDED).cases[0]
    assert replayed.verdict == "pass"
    for recorded, fresh in zip(replayed.tensors, live.tensors, strict=True):
        assert (recorded.name, recorded.max_abs) == (fresh.name, fresh.max_abs)
        # A live reference stops measuring its noise once a tensor passes; a bundle holds it all.
        assert recorded.ratio <= fresh.ratio
    assert replayed.coverage.logic
    assert replayed.reference.environment.versions["torch"] == torch.__version__
    statuses = {probe.name: probe.status for probe in replayed.probes}
    assert statuses["sharp-attention"] == statuses["lengths"] == "pass"


def test_a_fault_fails_against_a_bundle(bundle):
    case = against(bundle, candidate=OTHER_EPSILON).cases[0]
    assert case.verdict == "fail"
    assert case.failures[0].question == "logic"


def test_a_fault_that_only_a_probe_shows_fails_against_a_bundle(bundle, tmp_path):
    (tmp_path / "port.py").write_text(
        "def build(module):\n"
        "    def call(x, **options):\n"
        "        return module(x, **options)[0] * (1.1 if x.shape[1] > 128 else 1)\n"
        "    return call\n"
    )
    case = against(bundle, candidate={"python": f"{tmp_path}/port.py:build"}).cases[0]
    assert case.verdict == "fail"
    assert case.failures[0].probe == "lengths"


def test_a_bundle_of_the_first_format_still_opens():
    stored = Path(__file__).with_name("format-1.parity")
    assert against(stored).verdict == "pass"
    assert against(stored, candidate=OTHER_EPSILON).verdict == "fail"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:50], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"bfloat16", b"bfloat17", 1), "checksum"),
        (lambda data: data.replace(b'"parity_bundle":"1"', b'"parity_bundle":"9"'), "format 9"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(bundle, tmp_path, damage, cause):
    (tmp_path / "damaged").write_bytes(damage(bundle.read_bytes()))
    with pytest.raises(parity.SpecError, match=cause):
        against(tmp_path / "damaged")


def test_other_safetensors_are_not_taken_for_a_bundle(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "weights")
    with pytest.raises(parity.SpecError, match="not a bundle"):
        against(tmp_path / "weights")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "float16"}, "recorded with 'bfloat16'"),
        ({"model": "gpt2-lm"}, "records bert-attention"),
        ({"checks": ["speed"]}, "one is a bundle"),
    ],
)
def test_a_spec_cannot_contradict_its_bundle(bundle, change, cause):
    with pytest.raises(parity.SpecError, match=cause):
        against(bundle, **change)
