"""Every built-in implementation agrees with its reference, under the default checks and probes."""

from pathlib import Path

import pytest

import parity
from parity.spec.cases import expand
from parity.spec.loading import load_specs
from tests.engine.models.running import run

pytestmark = pytest.mark.long

DTYPES = ["float32", "float16", "bfloat16"]
UPSTREAM = Path(__file__).parents[3] / "examples" / "upstream"
IN_PIECES = {"head_pieces": 3, "embedding_pieces": 5, "recompute": True, "loss_slice": 7}
SMALL_SDPA = {"batch": 2, "heads": 2, "seq_len": 40, "head_dim": 8}
SMALL_BLOCKS = {"name": "chunked", "query_block": 24, "key_block": 16}


@pytest.mark.parametrize(
    ("model", "candidates", "spec"),
    [
        ("bert-attention", ["fused", "sdpa"], {}),
        ("gpt2-lm", ["optimized", "sdpa"], {}),
        ("sdpa", ["chunked", "flash"], {"inputs": SMALL_SDPA}),
        ("fairseq-mha", ["fused", "blocksparse", "fairseq", "fairseq-manual"], {}),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_pair_passes(model, candidates, spec, dtype):
    """Every candidate meets all probes in float32, and the default one in 16 bits too. Other
    seeds get only the probe that comes closest to the precision limits."""
    spec, probed = {**spec, "dtype": dtype}, candidates if dtype == "float32" else candidates[0]
    cases = run(model, "pass", candidate=probed, seed=DTYPES.index(dtype), **spec)
    seeds = {"matrix": {"seed": [3, 4]}, "probes": ["sharp-attention"]}
    cases += run(model, "pass", candidate=candidates, **seeds, **spec)
    assert not any(case.coverage.unchecked for case in cases)
    # In float16 alone, the fused attention clamps its masked scores.
    assert dtype == "float16" or all(case.coverage.logic for case in cases)


def test_overlapped_passes():
    run("overlapped-io", "pass", config={"device_iterations": 2, "gradient_accumulation": 2})
    run("overlapped-io", "pass", matrix={"dtype": DTYPES, "seed": [1, 2]}, probes="none")
    run("overlapped-io", "pass", config={"reduction": "sum", "output_mode": "sum"}, probes="none")


@pytest.mark.parametrize("model", ["bert-attention", "gpt2-lm", "sdpa", "fairseq-mha"])
def test_default_pair_passes_in_float64_and_in_train_mode(model):
    run(model, "pass", dtype="float64", probes="none")
    inputs = {**SMALL_SDPA, "dropout": 0.2} if model == "sdpa" else {}
    config = {"dropout": 0.2} if model == "fairseq-mha" else {}
    run(model, "pass", mode="train", config=config, inputs=inputs, probes="none")


@pytest.mark.parametrize(
    "config",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"reorder_and_upcast_attn": True},
        {"add_cross_attention": True},
        {"tie_word_embeddings": False},
    ],
    ids=lambda config: next(iter(config)),
)
def test_optimized_gpt2_honours_the_config(config):
    checks = ["forward", "backward", "decode"]
    (case,) = run(
        "gpt2-lm", "pass", config=config, candidate=IN_PIECES, checks=checks, probes="none"
    )
    assert case.coverage.logic and not case.coverage.unchecked


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gpt2_in_pieces_trains_and_decodes(dtype):
    candidates = [IN_PIECES, {"head_pieces": 2}, "sdpa"]
    checks = [{"training": {"steps": 3}}, "decode"]
    run(
        "gpt2-lm",
        "pass",
        candidate=candidates,
        dtype=dtype,
        checks=checks,
        inputs={"padding": "left"},
    )


@pytest.mark.parametrize(
    "inputs",
    [
        {"leading": []},
        {"leading": [2, 3, 2], "padding": "holes"},
        {"seq_len": 129, "kv_heads": 2, "value_dim": 16},
        {"seq_len": 1, "key_len": 50, "causal": False},
        {"seq_len": 30, "padding": "left", "mask": "bias"},
        {"seq_len": 30, "empty_rows": 3},
    ],
    ids=str,
)
def test_chunked_takes_any_shape(inputs):
    run("sdpa", "pass", candidate=[SMALL_BLOCKS, "flash"], inputs=inputs, probes="none")


@pytest.mark.parametrize("model", ["bert-attention", "gpt2-lm"])
def test_heads_may_go_in_unequal_groups(model, monkeypatch):
    monkeypatch.setattr("parity.models.attention.SCORES_AT_ONCE", 3 * 2 * 8 * 8)
    run(model, "pass", inputs={"batch": 2, "seq_len": 8, "padding": "holes"}, probes=["variations"])


def test_rows_hidden_by_a_finite_value_break_flash_but_not_chunked():
    spec = {"inputs": {**SMALL_SDPA, "empty_rows": 3, "mask_value": -1e9}, "probes": "none"}
    (case,) = run("sdpa", "fail", candidate="flash", **spec)
    assert {row.kind for row in case.failures} == {"input_grad"}
    run("sdpa", "pass", candidate=SMALL_BLOCKS, **spec)


def test_a_back_end_that_the_device_lacks_is_refused():
    (case,) = run("sdpa", "error", candidate="cudnn", device="cpu")
    assert "Set device to cuda" in case.error.message


def test_chunked_needs_a_quarter_of_the_memory():
    inputs = {"leading": [4], "seq_len": 1024, "head_dim": 32}
    (case,) = run("sdpa", "pass", inputs=inputs, checks=[{"memory": {"budget": "12MiB"}}])
    assert case.memory.ratio < 0.25
    assert (case.memory.reference.fits, case.memory.candidate.fits) == (False, True)


@pytest.mark.parametrize("model", ["bert-attention", "gpt2-lm"])
def test_the_patch_is_a_candidate_for_other_models(model):
    run(model, "pass", candidate={"name": "chunked-sdpa", "key_block": 5}, probes=["padding"])


def test_the_patch_proves_nothing_where_sdpa_is_never_called():
    report = parity.run({"model": "fairseq-mha", "candidate": "chunked-sdpa", "probes": "none"})
    assert report.verdict in ("fail", "inconclusive")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"candidate": {"buffers": 1}}, "at least 2 buffers"),
        ({"config": {"output_mode": "final"}}, "output_mode all or sum"),
    ],
)
def test_overlap_that_cannot_work_is_refused(spec, cause):
    (case,) = run("overlapped-io", "error", **spec)
    assert cause in case.error.message


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("fairseq-features", 8),
        ("fairseq-sweep", 144),
        ("flash-attention-ipu", 13),
        ("gpt2-training", 1),
        ("poptorch-overlap", 2),
        ("popxl-bert", 1),
    ],
)
def test_upstream_specs_are_valid(name, count):
    assert len(expand(load_specs(UPSTREAM / f"{name}.yaml"))) == count


def test_the_upstream_tolerance_misses_the_epsilon_that_auto_catches():
    (spec,) = load_specs(UPSTREAM / "popxl-bert.yaml")
    assert parity.run(spec).verdict == "pass"
    port = {**spec.to_data(), "candidate": {"config": {"layer_norm_eps": 1e-5}}}
    assert parity.run(port).verdict == "pass"
    assert parity.run({**port, "tolerance": "auto", "probes": "auto"}).verdict == "fail"
