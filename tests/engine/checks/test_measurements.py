"""The decode, memory and speed checks."""

import pytest
import torch

import parity
from tests.engine.blocks import activations

DECODERS = """
import torch

def wrap(module, change):
    def call(ids, attention_mask=None, **options):
        cache = options.get("cache") or options.get("past_key_values")
        if cache is not None and cache.get_seq_length():
            attention_mask = change(ids, attention_mask, options)
        return module(ids, attention_mask=attention_mask, **options)
    return call

def forgets_padding(module):
    return wrap(module, lambda ids, mask, options: None)

def one_position_for_all(module):
    def change(ids, mask, options):
        cache = options.get("cache") or options.get("past_key_values")
        options["position_ids"] = torch.full_like(ids, cache.get_seq_length())
        return mask
    return wrap(module, change)
"""


@pytest.mark.parametrize(
    ("function", "trial"),
    [("forgets_padding", "padding left"), ("one_position_for_all", "several tokens at a time")],
)
def test_a_fault_in_the_cache_fails_only_the_decode_check(tmp_path, function, trial):
    (tmp_path / "decoders.py").write_text(DECODERS)
    spec = {
        "model": "gpt2-lm",
        "candidate": f"{tmp_path}/decoders.py:{function}",
        "diagnose": False,
    }
    assert parity.run({**spec, "probes": "none"}).verdict == "pass"
    (row,) = parity.run({**spec, "checks": ["decode"], "dtype": "bf16"}).cases[0].failures
    assert row.kind == "decode_output"
    assert trial in row.probe


def wasteful(x):
    return x.repeat(8, 1)[: len(x)].tanh()


@pytest.mark.parametrize(
    ("sides", "verdict", "message"),
    [
        ((wasteful, torch.tanh), "pass", "only the candidate fits in 4 MiB"),
        ((torch.tanh, wasteful), "fail", "only the reference fits in 4 MiB"),
    ],
)
def test_peak_memory_is_measured_and_held_to_the_budget(compare, sides, verdict, message):
    checks = ["forward", {"memory": {"budget": "4MiB"}}]
    report = compare(*sides, torch.randn(512, 512), checks=checks, probes="none")
    memory = report.cases[0].memory
    assert sorted([memory.reference.forward, memory.candidate.forward]) == [2**20, 9 * 2**20]
    assert report.verdict == verdict
    assert message in report.summary


def test_a_measurement_alone_never_passes_a_wrong_candidate(compare):
    assert compare(torch.tanh, torch.sin, activations(), checks=["memory"]).verdict == "fail"


def test_speed_is_timed_on_both_sides_and_held_to_the_least_asked_for(compare, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("parity.checks.speed.perf_counter", lambda: clock[0])

    def taking(seconds):
        def call(x):
            clock[0] += seconds
            return x.tanh()

        return call

    def run(least):
        checks = [{"speed": {"min_speedup": least, "repeats": 5}}]
        return compare(taking(0.03), taking(0.01), activations(), checks=checks).cases[0]

    case = run(2)
    assert case.verdict == "pass"
    assert case.speed.speedup == pytest.approx(3)
    assert case.speed.candidate.upper_quartile == pytest.approx(0.01)
    assert run(4).verdict == "fail"
