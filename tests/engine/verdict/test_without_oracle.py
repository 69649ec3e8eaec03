"""A probe's trial needs no float64 run where the sides plainly agree. A fault still gets one."""

import pytest
import torch

import parity
from tests.engine.search.planted import randn


def reference(x):
    return x.softmax(-1)


def softmax(x, error=0.0):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) * (1 + error)


def test_most_trials_of_a_sound_float32_kernel_are_never_widened():
    dtypes = []
    parity.assert_parity(reference, lambda x: dtypes.append(x.dtype) or softmax(x), randn(6, 32))
    assert 0 < dtypes.count(torch.float64) < 10 < dtypes.count(torch.float32)


@pytest.mark.parametrize(
    ("dtype", "rows", "error"),
    [("float32", 100, 3e-6), ("float32", 1000, 2e-5), ("bfloat16", 100, 1e-5)],
)
def test_a_small_fault_that_needs_another_size_still_fails(dtype, rows, error):
    def candidate(x):
        return softmax(x, error * (len(x) > rows))

    given = randn(1, 6, 32)
    report = parity.compare(
        reference,
        lambda x: candidate(x.flatten(0, 1)).view_as(x),
        given,
        dtype=dtype,
        diagnose=False,
    )
    assert report.verdict == "fail"


def test_in_16_bits_a_long_input_that_runs_other_code_is_judged_in_full():
    def candidate(x):
        if x.shape[1] > 1000:
            return softmax(x, 1e-4)
        return softmax(x)

    report = parity.compare(reference, candidate, randn(1, 6, 32), dtype="bfloat16", diagnose=False)
    assert report.verdict == "fail"


@pytest.mark.parametrize("wrong", [False, True])
def test_a_tie_that_the_reference_rounds_away_excuses_only_that_element(wrong):
    def codes(x):
        return (x[:, 0] * (1 / x[:, 1]) * 127.5 - 127).round().long()

    def kernel(x):
        if x.dtype != torch.float16:
            raise TypeError("it is built for float16")
        x = x.float()
        return (x[:, 0] / x[:, 1] * 127.5 * (1 + 1e-7) - 127).round().long() + wrong * (x[:, 0] > 2)

    x = torch.tensor([[1.0, 1.0], [3.0, 7.0]], dtype=torch.float16)
    report = parity.compare(codes, kernel, x, probes="none", diagnose=False)
    assert report.verdict == ("fail" if wrong else "pass"), report.summary
