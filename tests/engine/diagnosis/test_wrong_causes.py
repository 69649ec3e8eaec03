"""Failures that resemble a known cause, and have another or none."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.diagnosis.models import diagnosed, patch
from tests.engine.search.planted import randn


@pytest.mark.parametrize("returned", [lambda y: None, lambda y: np.asarray(y.detach()).tolist()])
def test_a_result_that_is_no_tensor_is_given_no_numerical_cause(returned):
    reference = nn.LayerNorm(8)
    report = parity.compare(reference, lambda x: returned(F.layer_norm(x, [8])), randn(4, 8))
    assert report.verdict != "pass"
    assert report.diagnosis is None or report.diagnosis.cause is None


def test_an_ignored_mask_is_not_a_finite_mask_value():
    found = diagnosed(lambda model: patch(model.layers[0].attention, masked=lambda _, s, real: s))
    assert "finite" not in (found.cause or "")


def test_two_forms_of_gelu_are_not_the_same_operators():
    report = parity.compare(nn.GELU(), nn.GELU("tanh"), randn(8, 32).bfloat16(), probes="none")
    assert "same operators" not in str(report)


def quantised(model, doubled=None):
    model = copy.deepcopy(model)
    for at, layer in enumerate(model[::2]):
        scale = layer.weight.detach().abs().max() / 127
        layer.weight.data = (layer.weight.detach() / scale).round() * scale * (1 + (at == doubled))
    return model


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.ReLU())))[:-1]


def test_under_a_budget_the_module_that_adds_most_is_named():
    options = {"tolerance": {"min_snr_db": 25}, "checks": ["forward"]}
    assert parity.compare(stack(), quantised(stack()), randn(8, 32), **options).verdict == "pass"
    report = parity.compare(stack(), quantised(stack(), doubled=2), randn(8, 32), **options)
    assert report.diagnosis.module == "4"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_candidate_is_told_of_the_contract():
    int8 = torch.ao.quantization.quantize_dynamic(stack(), {nn.Linear})
    report = parity.compare(stack(), int8, randn(8, 32), checks=["forward"])
    assert report.verdict == "fail" and "quantizes" in str(report)


def test_a_factor_that_holds_at_one_size_alone_is_only_a_note():
    def candidate(x):
        return x.sum(1) / 16

    found = parity.compare(lambda x: x.mean(1), candidate, randn(4, 16, 8)).diagnosis
    assert found.cause is None or "scaled by" not in found.cause
    assert found.cause or any("not so on the one that you gave" in note for note in found.notes)


class Zeros(nn.LayerNorm):
    def forward(self, x):
        return torch.zeros_like(x)


def test_a_result_of_zeros_is_not_blamed_on_a_change_that_would_give_zeros_too():
    # With the initial weights, a gain of `weight - 1` gives zeros as well.
    report = parity.compare(nn.LayerNorm(8), Zeros(8), randn(4, 8), checks=["forward"])
    assert (report.diagnosis.cause_kind, report.diagnosis.pattern) == ("zeros", "only zeros")
    assert "weight" not in report.summary


def test_zeros_at_another_size_are_only_likened_to_a_block_that_is_left_out():
    def kernel(x):
        return x.sin() * (x.shape[-1] == 16)

    report = parity.compare(torch.sin, kernel, randn(4, 16), checks=["forward"], probes=["widths"])
    assert "covers none of" in report.diagnosis.cause and "as if" in report.diagnosis.cause
