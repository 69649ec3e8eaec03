import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.judge.auto import judge
from parity.judge.detail import detail
from parity.judge.evidence import Evidence
from parity.judge.fixed import deciding_elements, judge_fixed
from parity.judge.sample import Sample
from parity.judge.statistics import measure
from parity.spec.tolerance import Closeness

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**31)
shapes = st.lists(st.integers(1, 9), max_size=3)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
kinds = st.sampled_from(["output", "param_grad"])


def draw(seed, shape):
    return torch.randn(
        2, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )


def judged(oracle, error, dtype, kind="output", logic=True):
    exact = oracle + error
    sample = Sample(name="t", kind=kind, reference=oracle.to(dtype), candidate=exact.to(dtype))
    return judge(sample, Evidence(oracle=oracle, dtype=dtype, wide=exact if logic else None))


@quick
@given(seeds, shapes, dtypes, kinds, st.booleans())
def test_a_tensor_equal_to_the_oracle_passes(seed, shape, dtype, kind, logic):
    assert judged(draw(seed, shape)[0], 0, dtype, kind, logic).verdict == "pass"


@quick
@given(seeds, shapes, dtypes, kinds, st.booleans())
def test_a_larger_error_never_turns_fail_into_pass(seed, shape, dtype, kind, logic):
    oracle, noise = draw(seed, shape)
    sizes = [4.0**power for power in range(-14, 14)]
    verdicts = [judged(oracle, noise * size, dtype, kind, logic).verdict for size in sizes]
    assert verdicts == sorted(verdicts, reverse=True)
    assert verdicts[-1] == "fail"


@quick
@given(seeds, shapes, st.integers(-40, 40), st.integers(-26, 0), st.booleans(), st.booleans())
def test_scaling_by_a_power_of_two_changes_nothing(seed, shape, power, size, logic, half):
    oracle, noise = draw(seed, shape)
    dtype = torch.bfloat16 if half else torch.float32
    rows = [
        judged(oracle * scale, noise * 2.0**size * scale, dtype, logic=logic)
        for scale in (1, 2.0**power)
    ]
    assert rows[0].verdict == rows[1].verdict
    assert rows[0].ratio == pytest.approx(rows[1].ratio, rel=1e-9)


@quick
@given(seeds, shapes, dtypes, st.integers(-14, 0), st.sampled_from([0, 1e-4, 1e-2]))
def test_a_fixed_tolerance_agrees_with_assert_close(seed, shape, dtype, size, rtol):
    values, noise = draw(seed, shape)
    reference, candidate = values.to(dtype), (values + noise * 2.0**size).to(dtype)
    sample = Sample(name="t", kind="output", reference=reference, candidate=candidate)
    try:
        torch.testing.assert_close(candidate, reference, rtol=rtol, atol=1e-3)
        expected = "pass"
    except AssertionError:
        expected = "fail"
    assert judge_fixed(sample, Closeness(rtol=rtol, atol=1e-3)).verdict == expected


@pytest.mark.parametrize("shape", [(5,), (300, 700), (2, 3, 50_000)])
@pytest.mark.parametrize("strided", [False, True])
def test_chunked_statistics_equal_direct_ones(shape, strided):
    truth, noise = draw(0, shape)
    first, second = (truth + noise).float(), (truth * 1.5).float()
    if strided:
        first = first.transpose(0, -1).contiguous().transpose(0, -1)
    keep = noise < 2
    measured = measure(truth, first, second, keep=keep)
    between = ((first.double() - second.double()) * keep).abs()
    assert measured.gaps[0].rms == pytest.approx(
        float((first - truth)[keep].square().mean().sqrt())
    )
    assert measured.gaps[1].slope == pytest.approx(0.5)
    assert (measured.between.largest, measured.where) == (float(between.max()), between.argmax())


def test_a_heat_map_is_bounded_and_keeps_a_lone_spike_a_nan_and_the_padding():
    reference = torch.zeros(4, 250, 500)
    candidate, real = reference.clone(), torch.ones(4, 250, 500, dtype=torch.bool)
    candidate[1, 7, 499], candidate[0, 0, 0], real[3] = 0.5, math.nan, False
    sample = Sample(name="t", kind="output", reference=reference, candidate=candidate, real=real)
    picture = detail(sample, judge_fixed(sample, Closeness(rtol=0, atol=0.1)))
    cells = picture.heat_map.cells
    assert (len(cells), len(cells[0])) == (32, 64)
    assert math.isnan(cells[0][0]) and cells[8][63] == 0.5 and cells[31][5] is None
    assert [element.index for element in picture.worst_elements] == [[0, 0, 0], [1, 7, 499]]
    assert (picture.histogram.non_finite, sum(picture.histogram.counts)) == (1, 1)


@quick
@given(seeds, st.sampled_from([(7,), (40, 50), (300, 700)]), st.booleans(), st.integers(-80, 80))
def test_a_passing_row_of_a_fixed_tolerance_has_the_true_figures(seed, shape, padded, power):
    values, noise = draw(seed, shape) * 2.0**power
    reference, candidate = values.float(), (values + noise * 1e-5).float()
    real = noise < noise.max() if padded else torch.ones(shape, dtype=torch.bool)
    candidate[~real] = math.nan
    sample = Sample(
        name="t",
        kind="output",
        reference=reference,
        candidate=candidate,
        real=real if padded else None,
    )
    row = judge_fixed(sample, Closeness(rtol=1e-3, atol=1e-3 * 2.0**power))
    ours = reference.double().where(real, 0)
    error = (candidate - ours).abs().where(real, 0)
    excess = error / (1e-3 * (2.0**power + ours.abs()))
    assert (row.verdict, row.left_out) == ("pass", padded)
    assert [row.ratio, row.max_abs, row.relative] == pytest.approx(
        [float(excess.max()), float(error.max()), float(error.norm() / ours.norm())],
        rel=1e-4,
        abs=0,
    )
    assert excess[tuple(row.worst.index)] == pytest.approx(float(excess.max()), rel=1e-4)


@pytest.mark.parametrize("special", [math.nan, math.inf, 1e-44])
def test_one_special_element_fails_a_fixed_tolerance(special):
    reference = torch.randn(300, 700).index_fill(0, torch.tensor(299), 0)
    candidate = reference.clone()
    candidate[299, 5] = special
    sample = Sample(name="t", kind="output", reference=reference, candidate=candidate)
    row = judge_fixed(sample, Closeness(rtol=1e-3, atol=0))
    assert (row.verdict, row.worst.index) == ("fail", [299, 5])


@quick
@given(seeds, shapes, st.integers(2, 30))
def test_the_deciding_elements_fail_whenever_the_whole_tensor_does(seed, shape, step):
    values, noise = draw(seed, shape)
    closeness = Closeness(rtol=1e-3, atol=1e-3)
    whole = Sample(name="t", kind="output", reference=values, candidate=values + 2e-4 * noise)
    for factor in (0, 1 + 2 ** (-step / 2)):
        verdicts = {
            judge_fixed(replace(each, candidate=each.candidate * factor), closeness).verdict
            for each in (whole, deciding_elements(whole, closeness))
        }
        assert len(verdicts) == 1


@quick
@given(seeds, st.sampled_from([(), (3,), (70, 130), (2, 40, 9)]))
def test_a_histogram_counts_each_difference_in_its_decade(seed, shape):
    exponents, noise = draw(seed, shape)
    candidate = (10 ** (3 * exponents - 8).clamp(-18, 4) * (noise < 1)).float()
    sample = Sample(name="t", kind="output", reference=torch.zeros(shape), candidate=candidate)
    picture = detail(sample, judge_fixed(sample, Closeness(rtol=0, atol=1)))
    expected = Counter(math.floor(math.log10(v) + 1e-7) for v in candidate.flatten().tolist() if v)
    counts = enumerate(picture.histogram.counts, picture.histogram.lowest_exponent)
    assert {exponent: count for exponent, count in counts if count} == expected
    top = sorted(filter(None, candidate.flatten().tolist()), reverse=True)[:10]
    assert [element.candidate for element in picture.worst_elements] == top
