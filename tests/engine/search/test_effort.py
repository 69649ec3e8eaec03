import time

import pytest
import torch
from torch import nn

import parity
from tests.engine.blocks import twin
from tests.engine.search.planted import found_by, randn
from tests.engine.search.test_sizes import blocked_norm, rms_norm


def calls_made(effort):
    calls = []
    parity.compare(torch.tanh, lambda x: calls.append(1) or x.tanh(), randn(2, 6, 8), effort=effort)
    return len(calls)


def test_more_effort_makes_more_calls():
    assert 2 * calls_made("quick") < calls_made("normal") < calls_made("thorough") / 2


def test_the_quick_effort_says_what_it_left_and_still_finds_a_block_size():
    args = randn(6, 64), randn(64)
    found_by("widths", rms_norm, blocked_norm, args, effort="quick", diagnose=False)
    assert (
        "most other inputs"
        in parity.compare(rms_norm, twin(rms_norm), args, effort="quick").summary
    )


def test_a_fault_with_two_triggers_needs_the_thorough_effort():
    def candidate(x):
        return x.tanh() * (1.1 if not x.is_contiguous() and x.shape[-1] % 2 else 1)

    def verdict(effort):
        return parity.compare(torch.tanh, candidate, randn(6, 8), effort=effort).verdict

    assert (verdict("normal"), verdict("thorough")) == ("pass", "fail")


def test_a_sound_kernel_passes_the_thorough_effort():
    args = randn(6, 64), randn(64)
    report = parity.compare(rms_norm, blocked_norm(False), args, effort="thorough", dtype="bf16")
    assert report.verdict == "pass", report.summary


def test_an_unknown_effort_is_refused():
    with pytest.raises(parity.SpecError, match="quick"):
        parity.compare(torch.tanh, torch.tanh, randn(4), effort="hard")


def test_a_stated_tolerance_is_searched_when_the_probes_are_asked_for():
    sides = rms_norm, blocked_norm(True), (randn(6, 64), randn(64))
    options = {"tolerance": {"rtol": 1e-3, "atol": 1e-3}, "diagnose": False}
    assert parity.compare(*sides, **options).verdict == "pass"
    assert parity.compare(*sides, probes=["auto"], **options).verdict == "fail"


def test_the_result_does_not_depend_on_the_clock(monkeypatch):
    def result():
        sides = nn.Dropout(0.3), nn.Dropout(0.31), randn(8, 32)
        case = parity.compare(*sides, mode="train", diagnose=False).cases[0]
        return case.verdict, case.findings, case.probes, case.tensors

    idle, ticks = result(), iter(range(0, 10**9, 100))
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: float(next(ticks)))
    assert result() == idle
