"""A verdict says what differs in the user's own units, and a pass says what it is worth."""

import functools
import math
import re

import pytest
import torch
from torch import nn

import parity
from parity.report.advice import next_step
from parity.report.figures import number, percent, rounded_up
from parity.report.mismatch import mismatch
from parity.report.schema import Gap
from parity.report.summary import case_summary, job_summary
from tests.engine.report.made_reports import case

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


def compared(reference, candidate, args=X, **options):
    return parity.compare(reference, candidate, args, **{"probes": "none"} | options).cases[0]


def test_figures_read_as_a_person_would_write_them():
    values = 1234.0, 0.00473, 4.73e-6, 2e32, 0.0, math.nan
    assert [number(each) for each in values] == ["1,200", "0.0047", "4.7e-6", "2e32", "0", "NaN"]
    assert [percent(each) for each in (0.17, 5.3e-4, 6.8e-7)] == ["17%", "0.053%", "0.000068%"]
    assert rounded_up(0.01101) == 0.012


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (lambda x: x.tanh() * 0.99, "the output is 1% too small on average. Rounding in float32"),
        (lambda x: x.tanh() * 1.003, "the output is 0.3% too large on average."),
        (lambda x: x.tanh() * -2, "the output is -2 times what it should be."),
        (lambda x: x.tanh() * 0, "the output is all zeros."),
        (
            lambda x: x.tanh() + 0.02,
            "the output differs by 0.02 on average, on values of about 0.6",
        ),
        (lambda x: x.tanh() + 0.5 * (x == x.max()), "the output differs by as much as 0.5, on"),
    ],
)
def test_a_failure_gives_its_size_in_the_tensors_own_units(candidate, words):
    found = compared(torch.tanh, candidate, checks="forward")
    assert words in found.summary and "limit" not in found.summary


def test_a_lone_number_and_a_zero_are_given_as_values():
    loss = compared(torch.mean, lambda x: x.mean() + 1, torch.ones(4), checks="forward")
    assert "the output is 2 where it should be 1." in loss.summary
    leak = compared(lambda x, g: x + 0 * g, lambda x, g: x + (g - g.detach()), (X, X.flip(0)))
    assert re.search(
        r"the gradient of g is \S+ at \[\d+, \d+\], where it should be 0\.", leak.summary
    )


def test_a_fault_below_rounding_says_where_its_figures_are_from():
    found = compared(torch.tanh, lambda x: x.tanh() * 1.0001, dtype="bfloat16")
    assert "0.01% too large on average. Both sides were rerun in higher precision" in found.summary
    assert "Also wrong: the gradient of" in found.summary


def test_a_budget_is_given_in_its_own_unit():
    found = compared(torch.tanh, lambda x: x.tanh() * 1.2, tolerance={"min_snr_db": 20})
    assert "the output differs by 20% of its size. Your budget allows 10%." in found.summary


def test_a_row_from_an_earlier_release_has_words_too():
    row = compared(torch.tanh, lambda x: x.tanh() + 0.02, checks="forward").failures[0]
    earlier = row.model_copy(update={"size": None, "slope": None})
    assert mismatch(earlier).startswith("the output differs by 0.02 on average. ")


def test_an_argument_that_is_not_updated():
    def add(x, residual):
        return residual.add_(x) * 2

    found = compared(add, lambda x, residual: (residual + x) * 2, (X, X.flip(0)), checks="forward")
    assert "it never updates residual, but the reference does." in found.summary


def test_what_a_pass_says_it_would_catch_does_fail():
    def kernel(x, factor=1.0):
        if x.dtype != torch.bfloat16:
            raise TypeError("only bfloat16")
        return (x.float().tanh() * factor).to(x.dtype)

    found = compared(torch.tanh, kernel, dtype="bfloat16")
    assert "(not checked: errors smaller than rounding)." in found.summary
    share = float(re.search(r"caught an output that is (\S+)% too large", found.summary)[1]) / 100
    scaled = functools.partial(kernel, factor=1 + share)
    assert compared(torch.tanh, scaled, dtype="bfloat16").verdict == "fail"


def test_a_pass_without_gradients_says_so_first():
    sound = case("pass")
    coverage = sound.coverage.model_copy(
        update={"gaps": [Gap(what="gradients", why="it has none")]}
    )
    forward = sound.model_copy(update={"coverage": coverage})
    assert case_summary(forward).startswith("fused matches eager in the forward pass only")
    assert job_summary([sound, forward]) == "All 2 cases pass, 1 in the forward pass only."


def running_sum(x):
    return functools.reduce(torch.add, x.unbind(1))


def test_the_formula_is_called_right_only_if_the_real_code_agrees_in_float64():
    def step(candidate):
        x = torch.rand(16, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
        return next_step(compared(lambda x: x.sum(1), candidate, x, checks="forward"))

    assert step(running_sum).startswith("The formula is right")
    assert "formula is right" not in step(lambda x: x[:, 100:].sum(1))
    assert "formula is right" not in step(lambda x: x[:, 100 * (x.itemsize == 2) :].sum(1))


class FusedTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()


class Func(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def scaled_tanh(x, scale=1.0):
    return x.tanh() * scale


short_tanh = lambda x: x.tanh()  # noqa: E731


@pytest.mark.parametrize(
    ("candidate", "name"),
    [
        (FusedTanh.apply, "FusedTanh"),
        (Func(scaled_tanh), "scaled_tanh"),
        (functools.partial(scaled_tanh, scale=1.0), "scaled_tanh"),
        (short_tanh, "short_tanh"),
        (lambda x: x.tanh(), "the candidate"),
        (nn.Tanh().forward, "Tanh"),
    ],
)
def test_a_function_goes_by_its_own_name(candidate, name):
    found = compared(lambda x: torch.tanh(x), candidate, checks="forward")
    assert (found.name, found.candidate.name) == ("the reference", name)
