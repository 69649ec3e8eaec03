"""Faults that only float16 has: too small a range, and a detour through bfloat16."""

import pytest
import torch

from tests.engine.blocks import (
    Block,
    Fused,
    NoFloat64,
    activations,
    block,
    variant,
)


def with_norm(reference, variance):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (variance(centred) + self.eps).rsqrt() * self.weight + self.bias

    candidate = variant(reference)
    candidate.norm = variant(reference.norm, forward=forward)
    return candidate


def half_range(report):
    return next(probe for probe in report.cases[0].probes if probe.name == "half-range")


def test_a_sum_of_squares_in_float16_fails_and_their_mean_passes(compare):
    reference = block()
    mean = with_norm(reference, lambda x: x.square().mean(-1, keepdim=True))
    total = with_norm(reference, lambda x: x.square().sum(-1, keepdim=True) / x.shape[-1])
    options = {"dtype": "float16", "checks": ["forward"]}
    assert half_range(compare(reference, mean, activations(), **options)).status == "pass"
    report = compare(reference, total, activations(), **options)
    assert (report.verdict, half_range(report).status) == ("fail", "fail")


@pytest.mark.parametrize("seed", range(3))
def test_large_activations_leave_attention_mild_enough_for_a_fused_kernel(compare, seed):
    reference = block(seed)
    options = {"dtype": "float16", "probes": ["half-range"]}
    probe = half_range(compare(reference, Fused(reference), activations(), **options))
    assert probe.status == "pass" and probe.ratio < 0.25


def test_only_float16_with_a_norm_is_probed(compare):
    reference, linear = block(), torch.nn.Linear(16, 16)
    wide = compare(reference, Fused(reference), activations(), probes=["half-range"])
    plain = compare(linear, linear, activations(), dtype="float16", probes=["half-range"])
    assert "only float16" in half_range(wide).detail and "no norm" in half_range(plain).detail


def rounding_keys(change):
    return lambda self, q, k, v, visible: Block.attend(self, q, change(k), v, visible)


def through_bfloat16(tensor):
    return tensor.bfloat16().to(tensor.dtype)


def two_parts(tensor):
    high = through_bfloat16(tensor.detach())
    return tensor + (high + through_bfloat16(tensor.detach() - high) - tensor.detach())


def only_if_wide(tensor):
    return tensor if tensor.element_size() == 2 else through_bfloat16(tensor)


@pytest.mark.parametrize("wrap", [lambda module: module, NoFloat64])
def test_a_detour_through_bfloat16_fails_and_is_named(compare, wrap):
    reference = block()
    candidate = wrap(variant(reference, attend=rounding_keys(through_bfloat16)))
    report = compare(reference, candidate, activations(), dtype="float16", probes="none")
    assert report.verdict == "fail" and "cast to bfloat16" in report.summary


@pytest.mark.parametrize("change", [two_parts, only_if_wide])
def test_casts_to_bfloat16_that_lose_nothing_in_the_job_pass(compare, change):
    reference = block()
    candidate = variant(reference, attend=rounding_keys(change))
    assert compare(reference, candidate, activations(), dtype="float16").verdict == "pass"


def test_a_cast_that_the_reference_makes_too_passes(compare):
    reference = variant(block(), attend=rounding_keys(through_bfloat16))
    assert compare(reference, variant(reference), activations(), dtype="float16").verdict == "pass"
