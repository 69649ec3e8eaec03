"""A fault below the rounding noise shows in 16 bits, and rounding that repeats is no fault."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from parity.judge.regression import fit
from parity.judge.repeatable import Draws, ask_repeatable, error_sketch
from tests.engine.verdict.models import only, resnet

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
ONE_DTYPE = {"contract": {"dtypes": ["bfloat16"]}, "probes": "none"}


def asked(seed, shape, fault, noise=1.0):
    source, count = torch.Generator().manual_seed(seed), math.prod(shape)
    direction = torch.randn(shape, generator=source)

    def errors(size, repeated):
        drawn = (size * torch.randn(shape, generator=source) + repeated for _ in range(12))
        return [error_sketch(each, count, by_row=True) for each in drawn]

    draws = Draws(
        size=1.0, count=count, candidate=errors(noise, fault * direction), reference=errors(1, 0)
    )
    return ask_repeatable(draws, 0.0, torch.bfloat16).ratio


@quick
@given(st.integers(0, 2**31), st.sampled_from([(), (3,), (8, 8), (40, 500)]), st.floats(0.1, 4))
def test_noise_alone_never_fails(seed, shape, noise):
    assert asked(seed, shape, 0.0, noise) <= 1


@quick
@given(st.integers(0, 2**31), st.sampled_from([(32, 64), (40, 500)]))
def test_a_fault_as_large_as_the_references_error_always_fails(seed, shape):
    assert asked(seed, shape, 1.0) > 1


@quick
@given(st.integers(0, 2**31), st.floats(-1, 1))
def test_a_fit_finds_the_slope_through_noisy_predictions(seed, slope):
    effect, *noise = torch.randn(4, 64, 64, generator=torch.Generator().manual_seed(seed))
    found = fit([(slope * effect + noise[0], effect + noise[1], effect + noise[2])])
    assert abs(found.slope - slope) < 5 * found.standard_error < 0.5


def test_an_error_within_the_precision_limit_fails_because_it_repeats(compare):
    x = torch.randn(64, 128).bfloat16()
    case = compare(
        torch.sin,
        lambda x: (x.float().sin() + 0.002 * (3 * x.float()).cos()).to(x.dtype),
        x,
        checks=["forward"],
        **ONE_DTYPE,
    ).cases[0]
    assert [row.question for row in case.failures] == ["repeatable"]


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (0.006, "fail")])
def test_a_constant_and_a_table_may_be_held_in_16_bits(compare, offset, verdict):
    def reference(x):
        return (x.float() * 0.5019 * torch.arange(128).cos()).to(x.dtype)

    def kernel(x):
        table, constant = torch.arange(128).cos().to(x), torch.tensor(0.5019).to(x)
        return (x.float() * constant * table + offset).to(x.dtype)

    report = compare(reference, kernel, torch.randn(64, 128).bfloat16(), **ONE_DTYPE)
    assert report.verdict == verdict, report.summary


class Attention(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.qkv.weight.data[:128] *= 4

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return self.out(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)) * self.factor


def test_sharp_attention_widens_no_limit(compare):
    reference = Attention().bfloat16()
    candidate = copy.deepcopy(reference)
    candidate.factor = 1.03
    assert (
        compare(reference, candidate, torch.randn(2, 32, 64).bfloat16(), **ONE_DTYPE).verdict
        == "fail"
    )


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(128, 128)
        self.down, self.up = nn.Linear(128, 8, bias=False), nn.Linear(8, 128, bias=False)
        self.up.weight.data /= 16

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self, scale):
        merged = copy.deepcopy(self.base)
        merged.weight.data += self.up.weight @ self.down.weight * scale
        return merged


@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (1.05, "fail")])
@pytest.mark.parametrize("seed", range(3))
def test_an_adapter_merged_in_16_bits_shows_its_scale(compare, scale, verdict, seed):
    torch.manual_seed(seed)
    reference = Adapted().bfloat16()
    report = compare(
        reference, reference.merged(scale), torch.randn(256, 128).bfloat16(), probes="none"
    )
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "pass"), (1e-3, "fail")])
def test_a_fold_is_judged_before_its_cast_to_16_bits_too(compare, epsilon, verdict):
    torch.manual_seed(0)
    reference = resnet()
    candidate = copy.deepcopy(reference)
    for unit in (each for each in candidate if isinstance(each, nn.Sequential)):
        unit[1].eps = epsilon
        unit[0], unit[1] = fuse_conv_bn_eval(*unit), nn.Identity()
    report = compare(
        reference, candidate, torch.randn(2, 3, 16, 16), dtype="bfloat16", probes="none"
    )
    assert report.verdict == verdict, report.summary


class Scaled(nn.Module):
    folded, excess = False, 0.0

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = F.linear(x, self.weight, self.bias) if self.folded else self.first(x) * 0.3
        weight = self.second.weight + self.excess * (
            self.second.weight - self.second.weight.detach()
        )
        return F.linear(hidden.tanh(), weight, self.second.bias)


@pytest.mark.parametrize("one_dtype", [False, True])
@pytest.mark.parametrize(("excess", "verdict"), [(0, "pass"), (0.02, "fail")])
def test_a_folded_weight_hides_no_other_gradient(compare, excess, verdict, one_dtype):
    torch.manual_seed(0)
    reference = Scaled().bfloat16()
    candidate = copy.deepcopy(reference)
    candidate.folded, candidate.excess = True, excess
    for name, parameter in reference.first.named_parameters():
        candidate.register_buffer(name, parameter.detach() * 0.3)
    del candidate.first
    candidate = only(torch.bfloat16, candidate) if one_dtype else candidate
    report = compare(reference, candidate, torch.randn(64, 32).bfloat16(), probes="none")
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_fused_operator_may_be_written_out_where_its_rounding_repeats(compare, factor, verdict):
    x = (torch.randn(64, 128) / 50).bfloat16()
    report = compare(F.silu, lambda x: x * factor * x.sigmoid(), x, **ONE_DTYPE)
    assert report.verdict == verdict, report.summary
