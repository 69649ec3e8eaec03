"""Arguments, outputs and caches in float8, in int8, and as packed 4-bit values."""

import pytest
import torch
import torch.nn.functional as F

import parity
from parity.sides.narrow_floats import decoded
from tests.engine.search.planted import randn

FP8, X = torch.float8_e4m3fn, randn(16, 128).bfloat16()


def only_16_bits(x):
    if x.itemsize != 2:
        raise TypeError("it is built for 16 bits")
    return x.detach().float()


def to_fp8(x, dtype=FP8):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(dtype).max
    most = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-most, most).to(dtype), scale


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.018, "fail")])
def test_float8_arguments(dtype, factor, verdict):
    def reference(a, a_scale, b, b_scale):
        return ((a.float() * a_scale) @ (b.float() * b_scale).T).bfloat16()

    def kernel(a, a_scale, b, b_scale):
        assert a.dtype == b.dtype == dtype
        return (a.float() @ b.float().T * a_scale * b_scale.T * factor).bfloat16().detach()

    args = (*to_fp8(X, dtype), *to_fp8(randn(48, 128, seed=1), dtype))
    report = parity.compare(reference, kernel, args)
    assert report.verdict == verdict, report.summary
    assert not [
        note for note in (report.diagnosis.notes if report.diagnosis else ()) if "Error" in note
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])
def test_a_fused_quantiser_may_round_a_code_the_other_way(compare, seed, factor, verdict):
    def reference(x):
        return to_fp8(F.silu(x))

    def kernel(x):
        _, scale = to_fp8(values := F.silu(only_16_bits(x)))
        return (values / scale / factor).clamp(-448, 448).to(FP8), scale

    report = compare(reference, kernel, randn(16, 128, seed=seed).bfloat16(), seed=seed)
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rounding", "verdict"), [(torch.round, "pass"), (torch.trunc, "fail")])
def test_the_same_for_int8(compare, seed, rounding, verdict):
    def to_int8(x, rounding):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return rounding(x / scale).to(torch.int8), scale

    report = compare(
        lambda x: to_int8(F.silu(x).float(), torch.round),
        lambda x: to_int8(F.silu(only_16_bits(x)), rounding),
        randn(16, 128, seed=seed).bfloat16(),
    )
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_float8_cache(shift, verdict):
    def reference(key, cache, slots):
        for row, slot in enumerate(slots.tolist()):
            cache[slot] = key[row].float().clamp(-448, 448).to(FP8)

    def kernel(key, cache, slots):
        codes = only_16_bits(key).clamp(-448, 448).to(FP8).view(torch.uint8)
        cache.view(torch.uint8)[slots - shift] = codes

    args = X[:5], randn(24, 128, seed=1).to(FP8), torch.tensor([3, 17, 8, 9, 21])
    report = parity.compare(reference, kernel, args)
    assert report.verdict == verdict, report.summary
    assert "mix" not in report.summary


@pytest.mark.parametrize(("order", "verdict"), [([0, 4], "pass"), ([4, 0], "fail")])
def test_packed_four_bit_values(compare, order, verdict):
    def reference(x, packed):
        return x @ decoded(packed).to(x.dtype).T

    def kernel(x, packed):
        codes = (packed.view(torch.uint8).long()[..., None] >> torch.tensor(order)).flatten(-2)
        exponent, mantissa = (codes >> 1) & 3, codes & 1
        size = torch.where(exponent > 0, (1 + mantissa / 2) * 2.0 ** (exponent - 1), mantissa / 2)
        return (only_16_bits(x) @ (size * (1 - 2 * ((codes >> 3) & 1))).T).to(x.dtype)

    packed = (randn(24, 64).abs() * 999).long().to(torch.uint8).view(torch.float4_e2m1fn_x2)
    report = compare(reference, kernel, (X, packed))
    assert report.verdict == verdict, report.summary
