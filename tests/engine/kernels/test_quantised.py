"""A candidate that quantises is held to the error of a textbook quantiser."""

import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optimum.quanto import freeze, qint4, qint8, quantize
from optimum.quanto.library.extensions.cpp import ext as extension
from torch import nn

import parity
from parity.comparison.quantisers import quantised
from parity.spec.contract import Quantisation
from tests.engine.search.planted import randn

ARGS = randn(32, 128).bfloat16(), 0.05 * randn(64, 128, seed=1).bfloat16()


def linear(x, weight):
    return x @ weight.T


def kernel(round_trip):
    @torch.no_grad()
    def quantised_linear(x, weight):
        return (x.float() @ round_trip(weight.float()).T).to(x.dtype)

    return quantised_linear


def integers(most, rounding=torch.round, offset=0):
    def round_trip(weight):
        scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-12) / most
        return (rounding(weight / scale).clamp(-most - 0.5, int(most)) + offset) * scale

    return round_trip


def float8(factor):
    def round_trip(weight):
        scale = weight.abs().amax().clamp(min=1e-12) / 448
        return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale * factor

    return round_trip


def in_groups(round_trip):
    return lambda weight: torch.cat([round_trip(part) for part in weight.split(32, 1)], 1)


FP8, INT4 = {"format": "float8_e4m3fn", "group": "tensor"}, {"format": "int4", "group": 32}
CASES = {
    "int8": ("int8", integers(127), "pass"),
    "int8 with another scale": ("int8", integers(127.5), "pass"),
    "a zero point that is off by one": ("int8", integers(127, offset=1), "fail"),
    "truncation": ("int8", integers(127, torch.trunc), "fail"),
    "six bits": ("int8", integers(31), "fail"),
    "float8": (FP8, float8(1), "pass"),
    "a float8 scale that is 1.8% off": (FP8, float8(448 / 440), "fail"),
    "int4": (INT4, in_groups(integers(7)), "pass"),
    "int4 with truncation": (INT4, in_groups(integers(7, torch.trunc)), "fail"),
}


@pytest.mark.parametrize("name", CASES)
def test_right_but_lossy_or_wrong(compare, name):
    how, round_trip, verdict = CASES[name]
    report = compare(linear, kernel(round_trip), ARGS, contract={"quantizes": {"weight": how}})
    assert report.verdict == verdict, report.summary


def test_without_the_contract_it_fails_and_names_it():
    report = parity.compare(linear, kernel(integers(127)), ARGS)
    assert report.verdict == "fail"
    assert "quantizes" in str(report)


def test_an_unknown_name():
    with pytest.raises(parity.SpecError, match="Did you mean 'weight'"):
        parity.compare(linear, linear, ARGS, contract={"quantizes": {"wieght": "int8"}})


@pytest.fixture(autouse=True)
def _plain_unpacking(monkeypatch):
    """quanto would spend a minute on compiling its own."""

    def unpack(packed, bits):
        return torch.cat([packed % 16, packed // 16])

    monkeypatch.setattr(type(extension), "lib", property(lambda _: SimpleNamespace(unpack=unpack)))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128), nn.Tanh()).eval()


@pytest.mark.parametrize("qtype", [qint8, qint4])
def test_a_weight_that_states_its_format_needs_no_contract(qtype):
    quantize(candidate := stack(), weights=qtype)
    freeze(candidate)
    report = parity.assert_parity(stack(), candidate, randn(16, 128))
    assert report.cases[0].coverage.modules

    candidate[2].weight._scale.mul_(1.05)
    report = parity.compare(stack(), candidate, randn(16, 128))
    assert (report.verdict, report.diagnosis.module) == ("fail", "2")


def test_a_module_that_is_not_quantised_is_judged_as_finely_as_ever():
    quantize(candidate := stack(), weights=qint8)
    freeze(candidate)
    candidate[1] = nn.GELU("tanh")
    report = parity.compare(stack(), candidate, randn(16, 128))
    assert (report.verdict, report.diagnosis.module) == ("fail", "1")


def test_against_its_own_dequantised_weights_only_rounding_is_allowed(compare):
    reference = stack().bfloat16()
    quantize(candidate := copy.deepcopy(reference), weights=qint4)
    freeze(candidate)
    for at in (0, 2):
        reference[at].weight.data = candidate[at].weight.dequantize()
    parity.assert_parity(reference, candidate, ARGS[0])
    candidate[2].bias.data += 0.01
    assert compare(reference, candidate, ARGS[0]).verdict != "pass"


@pytest.mark.parametrize(("most", "verdict"), [(127, "pass"), (31, "fail")])
def test_a_layers_input(compare, most, verdict):
    class Dynamic(nn.Linear):
        def forward(self, x):
            return super().forward(x + (integers(most)(x) - x).detach())

    candidate = stack()
    candidate[2].__class__ = Dynamic
    report = compare(
        stack(), candidate, randn(16, 128), contract={"quantizes": {"2.input": "int8"}}
    )
    assert report.verdict == verdict, report.summary


#: The relative RMS error on normal values, from the width of a step.
ERRORS = {
    "int8": 0.008,
    "int4": 0.14,
    "float8_e4m3fn": 0.03,
    "float8_e5m2": 0.06,
    "mxfp4": 0.13,
    "nvfp4": 0.11,
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(sorted(ERRORS)),
    st.sampled_from([None, 7, 32, (5, 16), "tensor"]),
    st.booleans(),
    st.sampled_from([(24, 50), (3, 9, 33), (700,)]),
)
def test_each_quantiser_has_its_formats_error_at_any_scale(name, group, zero_point, shape):
    how, values = Quantisation(format=name, group=group, zero_point=zero_point), randn(*shape)
    result = quantised(values, how)
    assert ERRORS[name] / 4 < (result - values).norm() / values.norm() < ERRORS[name] * 1.5
    assert torch.equal(quantised(values * 64, how), result * 64)
