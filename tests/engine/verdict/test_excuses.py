"""An allowance for one thing hides no other, and what was not checked is never a silent pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.verdict.models import only


def needs_blocks(x):
    assert x.shape[1] % 16 == 0
    return F.silu(x)


def test_a_named_probe_that_cannot_run_is_inconclusive(compare):
    report = compare(F.silu, needs_blocks, torch.randn(2, 32, 8), probes=["lengths"])
    assert report.verdict == "inconclusive" and "contract: {shapes:" in report.summary
    assert (
        compare(F.silu, F.silu, torch.randn(2, 32, 8), probes=["padding"]).verdict == "inconclusive"
    )


def test_a_refused_probe_is_in_the_first_sentence_of_a_pass(compare):
    def contiguous_only(x):
        assert x.is_contiguous()
        return F.silu(x)

    report = compare(F.silu, contiguous_only, torch.randn(8, 32))
    assert report.verdict == "pass"
    assert "not checked: other memory layouts, which it refused" in report.summary
    assert "not checked" in " ".join(str(report).split(". ")[0].split())


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
    ],
)
@pytest.mark.parametrize(
    "trigger", [lambda x: x.abs().max() > 10, lambda x: x.dtype == torch.float64]
)
def test_a_crash_is_never_a_refusal(compare, error, trigger):
    def kernel(x):
        if trigger(x):
            raise error
        return F.silu(x)

    case = compare(F.silu, kernel, torch.randn(8, 32)).cases[0]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) and not trigger(
        torch.zeros(1).double()
    ):
        assert "it ran out of memory" in case.coverage.not_checked.values()
    else:
        assert (case.verdict, case.error.side) == ("error", "candidate")


def test_a_list_of_probes_runs_under_a_stated_tolerance(compare):
    sides, x = (nn.LayerNorm(32), nn.LayerNorm(32, eps=1e-6)), torch.randn(4, 32)
    tolerance = {"rtol": 1e-3, "atol": 2e-3}
    assert compare(*sides, x, tolerance=tolerance).verdict == "pass"
    assert compare(*sides, x, tolerance=tolerance, probes=["auto"]).verdict == "fail"


def test_an_unrelated_buffer_hides_no_dropped_weight(compare):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.rand(64, 32))

        def forward(self, x):
            return F.layer_norm(x, (32,))

    assert compare(nn.LayerNorm(32), Bare(), torch.randn(8, 32)).verdict == "fail"


def test_a_kernel_that_divides_by_its_block_fails_unless_shapes_are_fixed(compare):
    def kernel(x):
        return x - x.sum(-1, keepdim=True) / 2 ** (x.shape[-1] - 1).bit_length()

    sides = lambda x: x - x.mean(-1, keepdim=True), kernel, torch.randn(8, 64)
    case = compare(*sides).cases[0]
    assert "the width of x" in case.summary and "`contract: {shapes: fixed}`" in case.notes[-1]
    assert compare(*sides, contract={"shapes": "fixed"}).verdict == "pass"


@pytest.mark.parametrize("dropout_first", [False, True])
@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "pass"), (0.15, "fail")])
def test_dropout_hides_no_running_statistic(compare, dropout_first, momentum, verdict):
    norm, dropout = nn.BatchNorm1d(16), nn.Dropout(0.1)
    reference = nn.Sequential(
        nn.Linear(16, 16), *((dropout, norm) if dropout_first else (norm, dropout))
    )
    candidate = copy.deepcopy(reference)
    candidate[1 + dropout_first].momentum = momentum
    candidate.append(nn.Identity())
    report = compare(reference, candidate, torch.randn(32, 16), mode="train", probes="none")
    assert report.verdict == verdict, report.summary


class Dropout(nn.Module):
    """Its kernel, which only 16 bits take, may read the mask from the wrong place in backward."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        if not self.training:
            return x
        keep = (torch.rand(x.shape) > 0.2).to(x) / 0.8
        back = keep.roll(self.shift if x.dtype == torch.bfloat16 else 0, -1)
        return x.detach() * keep + (x - x.detach()) * back


@pytest.mark.parametrize("one_dtype", [False, True])
@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1, "fail")])
def test_the_dropout_mask_is_checked_on_the_code_that_really_runs(
    compare, shift, verdict, one_dtype
):
    candidate = only(torch.bfloat16, Dropout(shift)) if one_dtype else Dropout(shift)
    report = compare(nn.Dropout(0.2), candidate, torch.randn(64, 64).bfloat16(), mode="train")
    assert report.verdict == verdict, report.summary
