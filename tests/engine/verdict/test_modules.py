"""Each module is judged alone, and is not blamed for work that a rewrite moved elsewhere."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.verdict.models import NormKernel, deep, only, rms_norm

ONE_SHORT = partial(rms_norm, count=63)


def with_kernel(function, backward_of=None):
    reference, candidate, x = deep()
    candidate[7].norm = NormKernel(candidate[7].norm, function, backward_of)
    return reference, candidate, x


def test_a_fault_in_one_layer_is_buried_in_the_whole_model_and_plain_in_its_module(compare):
    sides = with_kernel(ONE_SHORT)
    whole = compare(*sides, scope="model", probes="none", checks=["forward"])
    assert whole.verdict == "pass"
    case = parity.compare(*sides, probes="none", checks=["forward"]).cases[0]
    assert (case.verdict, case.diagnosis.module, case.failures[0].module) == (
        "fail",
        "7.norm",
        "7.norm",
    )
    assert "at 7.norm" in case.summary and "its output" in case.summary


def test_a_sound_kernel_in_its_place_passes_and_says_what_stays_open(compare):
    case = compare(*with_kernel(rms_norm)).cases[0]
    assert (case.verdict, case.coverage.logic) == ("pass", False), case.summary
    assert case.coverage.modules >= 12
    assert "not checked: errors smaller than rounding" in case.summary


def test_a_fault_in_one_modules_backward_is_named(compare):
    case = compare(*with_kernel(rms_norm, partial(rms_norm, count=62)), probes="none").cases[0]
    assert case.verdict == "fail"
    assert {(row.module, row.kind[-5:]) for row in case.failures} == {("7.norm", "_grad")}


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def renamed(model):
    return nn.Sequential(*(nn.Sequential(block) for block in model), nn.Identity())


@pytest.mark.parametrize("wrap", [Wrapper, renamed, partial(torch.compile, backend="eager")])
def test_modules_are_found_through_wrappers_and_renamings(compare, wrap):
    reference, candidate, x = with_kernel(ONE_SHORT)
    case = compare(reference, wrap(candidate), x, probes="none", checks=["forward"]).cases[0]
    assert [row.module for row in case.failures] == ["7.norm"]


def scale_moved(block):
    block.up.weight.data /= 1.5
    block.norm.weight.data *= 1.5


def units_permuted(block):
    order = torch.randperm(block.up.out_features)
    block.up.weight.data, block.up.bias.data = block.up.weight[order], block.up.bias[order]
    block.down.weight.data = block.down.weight[:, order]


def bias_moved(block):
    bias, block.down.bias = block.down.bias, None
    block.bias = bias
    block.register_forward_hook(lambda module, _, output: output + module.bias)


@pytest.mark.parametrize("move", [scale_moved, units_permuted, bias_moved])
@pytest.mark.parametrize("faulty", [False, True])
def test_work_moved_across_a_boundary_is_no_fault_and_hides_none(compare, move, faulty):
    reference, candidate, x = deep(layers=6)
    move(candidate[2])
    candidate[4].norm = NormKernel(candidate[4].norm, ONE_SHORT if faulty else rms_norm)
    case = compare(reference, only(torch.bfloat16, candidate), x, probes="none").cases[0]
    assert case.verdict == ("fail" if faulty else "pass"), case.summary
    assert {row.module for row in case.failures} == ({"4.norm"} if faulty else set())
    # A permutation may leave its block equal to the bit, which is then not looked into.
    assert move is units_permuted or any("made up for" in note for note in case.notes)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(32, 16)
        self.shift = nn.Identity()

    def forward(self, x):
        return self.shift(self.scores(x)).softmax(-1)


class LessItsMaximum(nn.Module):
    def forward(self, x):
        return x - x.amax(-1, keepdim=True).detach()


def test_a_difference_that_the_next_step_ignores_is_no_fault(compare):
    reference = Scorer().bfloat16()
    candidate = copy.deepcopy(reference)
    candidate.shift = LessItsMaximum()
    report = compare(reference, only(torch.bfloat16, candidate), torch.randn(64, 32).bfloat16())
    assert report.verdict == "pass", report.summary


def test_scope_modules_leaves_out_the_code_between_them_and_says_so(compare):
    reference, candidate, x = deep(layers=2)
    candidate.register_forward_hook(lambda *call: call[-1] * 2)
    assert compare(reference, candidate, x).verdict == "fail"
    report = compare(reference, candidate, x, scope="modules")
    assert report.verdict == "pass" and "not checked: the whole model" in report.summary
    assert compare(*with_kernel(ONE_SHORT), scope="modules").verdict == "fail"


def test_scope_modules_with_no_module_in_common_is_inconclusive(compare):
    report = compare(F.silu, lambda x: x * x.sigmoid(), torch.randn(4, 8), scope="modules")
    assert report.verdict == "inconclusive" and "set scope to auto" in report.summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])
def test_huge_positions_and_channels_hide_nothing(compare, factor, verdict):
    def kernel(x):
        return torch.where(x.abs() < 100, x * factor, x) * 3

    x = torch.randn(32, 64)
    x[0, 5] = x[3, 5] = 30_000
    report = compare(
        lambda x: x * 3,
        kernel,
        x.bfloat16(),
        contract={"dtypes": "bfloat16"},
        probes="none",
        checks=["forward"],
    )
    assert report.verdict == verdict


def test_a_gross_fault_beside_permuted_weights_is_a_failure(compare):
    reference, candidate, x = deep(layers=2)
    units_permuted(candidate[0])
    candidate[1].register_forward_hook(lambda *call: call[-1] * 2)
    assert compare(reference, candidate, x).verdict == "fail"
