from pathlib import Path

import parity
from parity.diagnosis import diagnoser, steps

HERE = Path(__file__).parent
GPT2 = {
    "model": "gpt2-lm",
    "config": {"n_embd": 16, "n_head": 2, "n_layer": 4, "vocab_size": 32},
    "inputs": {"batch": 2, "seq_len": 6},
}


def candidate(name):
    return {"python": f"{HERE}/candidates.py:{name}"}


def sdpa(name, **inputs):
    sizes = {"batch": 2, "heads": 2, "seq_len": 8, "head_dim": 4}
    return {"model": "sdpa", "inputs": sizes | inputs, "candidate": candidate(name)}


def test_a_threshold_that_a_probe_found_is_exact_and_the_spec_fails_without_probes():
    smallest = parity.run(sdpa("past_128")).diagnosis.smallest
    assert (
        smallest.trigger
        == "length 129 fails, 128 passes; it still fails with batch and heads cut to 1"
    )
    assert smallest.sizes == {"batch": 1, "heads": 1, "length": 129}
    assert smallest.spec["probes"] == "none"
    assert parity.run(smallest.spec | {"diagnose": False}).verdict == "fail"


def test_the_smallest_spec_gains_no_key_that_has_no_effect():
    wrong = {"name": "fused", "config": {"layer_norm_eps": 1e-3}}
    smallest = parity.run({"model": "bert-attention", "candidate": wrong}).diagnosis.smallest
    assert smallest.spec["config"] == {"num_attention_heads": 1}
    assert "no effect" not in str(parity.run(smallest.spec))


def test_two_thresholds_off_the_powers_of_two():
    smallest = parity.run(sdpa("past_22_in_batches", batch=6, seq_len=50)).diagnosis.smallest
    assert smallest.trigger.startswith("batch 3 fails, 2 passes; length 23 fails, 22 passes")


def test_a_fault_that_comes_and_goes_with_the_length():
    assert parity.run(sdpa("ragged", seq_len=65)).diagnosis.smallest.sizes["length"] == 17


def test_a_size_that_the_candidate_refuses_is_not_said_to_pass():
    smallest = parity.run(sdpa("refuses_short", seq_len=20)).diagnosis.smallest
    assert smallest.sizes["length"] == 8
    assert "passes" not in smallest.trigger


def test_layers_shrink_and_the_summary_leads_with_the_findings():
    report = parity.run(GPT2 | {"candidate": candidate("third_layer")})
    assert "layers 3 fails, 2 passes" in report.diagnosis.smallest.trigger
    assert report.diagnosis.smallest.spec["config"]["n_head"] == 1
    assert "at transformer.h.2.mlp.act (it uses the exact (erf) GELU" in report.summary


def test_a_python_model_shrinks_by_the_sizes_that_it_was_given():
    spec = {
        "model": {"python": f"{HERE}/models.py:decoder"},
        "inputs": {"batch": 2, "seq_len": 12},
        "candidate": {"python": f"{HERE}/models.py:window_of_six"},
    }
    found = parity.run(spec).diagnosis
    assert found.smallest.trigger == "length 7 fails, 6 passes; it still fails with batch cut to 1"


def test_a_fault_of_cached_decoding():
    spec = GPT2 | {"candidate": candidate("cache_off_by_one"), "checks": ["decode"]}
    found = parity.run(spec).diagnosis
    assert found.module == "transformer.wpe"
    assert found.smallest.sizes["layers"] == 1


def test_a_sweep_shares_one_budget(monkeypatch):
    monkeypatch.setattr(diagnoser, "_SWEEP_SECONDS", (1e-9, 1e-9))
    spec = sdpa("refuses_short") | {"matrix": {"seed": [0, 1]}}
    first, second = parity.run(spec).cases
    assert first.diagnosis.cause
    assert (second.verdict, second.diagnosis.cause) == ("fail", None)
    assert "time for diagnosis is spent" in second.diagnosis.notes[0]


def test_neither_a_lack_of_time_nor_a_bug_of_ours_changes_the_verdict(monkeypatch):
    def broken(*args):
        raise KeyError("planted")

    spec = sdpa("refuses_short")
    plain = parity.run(spec | {"diagnose": False}).cases[0]
    monkeypatch.setattr(diagnoser, "CASE_SECONDS", 0)
    monkeypatch.setattr(steps, "find_pattern", broken)
    case = parity.run(spec).cases[0]
    assert (case.verdict, case.tensors) == (plain.verdict, plain.tensors)
    assert "ran out of time" in case.diagnosis.notes[0]
    assert "planted" in case.diagnosis.notes[1]


def test_a_pass_is_not_diagnosed():
    assert parity.run(sdpa("past_128") | {"probes": "none"}).diagnosis is None


def test_a_pass_under_a_budget_has_the_error_by_module():
    spec = GPT2 | {"candidate": "int8", "tolerance": {"min_snr_db": 10}}
    case = parity.run(spec).cases[0]
    assert (case.verdict, case.diagnosis.notes, case.diagnosis.module) == ("pass", [], None)
    own = {each.name: each.own_ratio for each in case.diagnosis.modules}
    assert own["transformer.h.0.ln_1"] == 0 < max(own.values()) < 1
    assert case.diagnosis.tokens.max_kl > 0
