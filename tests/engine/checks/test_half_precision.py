"""Faults that only float16 has: too small a range, and a detour through bfloat16."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.engine.blocks import (
    Fused,
    NoFloat64,
    activations,
    block,
    twin,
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


class SpeltOutNorm(torch.nn.Module):
    def __init__(self, widen):
        super().__init__()
        self.widen = widen

    def forward(self, x):
        wide = x.float() if self.widen else x
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    ("widens", "candidate", "verdict"),
    [
        (True, SpeltOutNorm(widen=False), "fail"),
        (True, torch.nn.RMSNorm(16, 1e-6, elementwise_affine=False), "pass"),
        (False, twin(SpeltOutNorm(widen=False)), "pass"),
        (False, SpeltOutNorm(widen=True), "pass"),
    ],
)
def test_a_norm_must_keep_the_references_cast_to_float32(compare, widens, candidate, verdict):
    options = {"dtype": "float16", "probes": ["half-range"]}
    report = compare(SpeltOutNorm(widens), candidate, activations(), **options)
    assert (report.verdict, half_range(report).status) == (verdict, verdict)


def test_torchs_own_norm_says_nothing_of_the_range_that_is_needed(compare):
    reference = torch.nn.RMSNorm(16, 1e-6, elementwise_affine=False)
    report = compare(reference, SpeltOutNorm(widen=False), activations(), dtype="float16")
    assert (report.verdict, half_range(report).status) == ("pass", "pass")


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: functional.normalize(x, dim=-1),
        lambda x: functional.instance_norm(x, eps=0.0) / 4,
        lambda x: (x.float() / (lambda wide: wide * wide)(x.float()).sum(-1, True).sqrt()).to(x),
    ],
)
def test_other_ways_to_write_a_norm_are_probed(compare, reference):
    report = compare(reference, reference, activations(), dtype="float16", probes=["half-range"])
    assert half_range(report).status == "pass"


def test_a_sum_that_is_no_norms_is_not_made_to_overflow(compare):
    def pooled(x, mean):
        return functional.layer_norm(mean(x.relu()), (16,)), mean(x.square()) / 8

    x = activations(length=600)
    reference = partial(pooled, mean=lambda t: t.mean(1))
    candidate = partial(pooled, mean=lambda t: t.sum(1) / t.shape[1])
    assert compare(reference, candidate, x, dtype="float16").verdict == "pass"


def with_angles(change):
    def function(x):
        angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.001, 0.02, x.shape[2])
        return x * change(angles).cos().to(x.dtype)

    return function


def through_bfloat16(tensor):
    return tensor.bfloat16().to(tensor.dtype)


def two_parts(tensor):
    high = through_bfloat16(tensor)
    return high + through_bfloat16(tensor - high)


@pytest.mark.parametrize("wrap", [lambda function: function, NoFloat64])
def test_angles_in_bfloat16_fail_while_their_error_is_still_small(compare, wrap):
    x = activations(length=32)
    reference, candidate = with_angles(lambda t: t), wrap(with_angles(through_bfloat16))
    report = compare(reference, candidate, x, dtype="float16", probes="none")
    assert report.verdict == "fail" and "tables cast to bfloat16" in report.summary
    assert report.cases[0].tensors[0].relative < 2**-11


def test_activations_that_pass_through_bfloat16_fail(compare):
    def candidate(x):
        return through_bfloat16(x.tanh())

    report = compare(torch.tanh, candidate, activations(), dtype="float16", probes="none")
    assert report.verdict == "fail" and "values cast to bfloat16" in report.summary


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (with_angles(lambda t: t), with_angles(two_parts)),
        (with_angles(through_bfloat16), twin(with_angles(through_bfloat16))),
        (lambda x: x + x.tanh() / 16, lambda x: x + through_bfloat16(x.tanh()) / 16),
        (
            with_angles(lambda t: t),
            lambda x: with_angles(through_bfloat16 if x.itemsize > 2 else lambda t: t)(x),
        ),
    ],
    ids=["two parts", "on both sides", "of a small activation", "only for wide inputs"],
)
def test_casts_to_bfloat16_that_lose_nothing_that_could_grow_pass(compare, reference, candidate):
    assert compare(reference, candidate, activations(length=32), dtype="float16").verdict == "pass"
