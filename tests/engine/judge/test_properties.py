import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.judge.auto import Evidence, judge
from parity.judge.detail import detail
from parity.judge.fixed import judge_fixed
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
    return judge(sample, Evidence(oracle=oracle, dtype=dtype, candidate64=exact if logic else None))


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


@pytest.mark.parametrize(("noise", "verdict"), [(1e-4, "pass"), (1e-2, "fail")])
def test_the_noise_of_a_gradient_that_is_zero_may_lie_in_one_element(noise, verdict):
    zeros = torch.zeros(512, 512)
    candidate = zeros.index_put((torch.tensor(3), torch.tensor(7)), torch.tensor(noise))
    sample = Sample(name="t", kind="param_grad", reference=zeros, candidate=candidate)
    evidence = Evidence(oracle=zeros.double(), dtype=torch.float32, neighbours=0.5, greatest=1.0)
    assert judge(sample, evidence).verdict == verdict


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
