"""The search takes the reference down the paths that only other options and exact values open."""

import pytest
import torch
from torch import nn

import parity
from tests.engine.search.planted import found_by, randn

X, LABELS = randn(8, 16), torch.arange(1, 9)


def two_flags(bad):
    def function(x, centre=False, scale=False):
        return (x - x.mean()) * (2 + bad) if centre and scale else x.sin()

    return function


def factor_behind_a_flag(bad):
    def function(x, gated=False, alpha=1.0):
        return x.sigmoid() * (1.0 if bad else alpha) if gated else x * alpha

    return function


def flag_that_needs_positive_values(bad):
    def function(x, log_input=True):
        return x.exp().sum() if log_input else (x.log2() if bad else x.log()).sum()

    return function


def epsilon_behind_a_flag(bad):
    def function(x, grouped=False):
        if not grouped:
            return x.tanh()
        return x * (x.square().mean(-1, keepdim=True) + (1.000_1e-6 if bad else 1e-6)).rsqrt()

    return function


def integer_code(bad):
    def function(x, reduction):
        return x.square().mean() if reduction == 1 else x.square().sum() * (1 + bad)

    return function


def negative_switches_off(bad):
    def function(x, alpha=0.25):
        return x * alpha if alpha >= 0 or bad else x.clone()

    return function


def unannotated_group(bad):
    def function(x, group_size=None):
        groups = x.unflatten(-1, (-1, x.shape[-1] if bad else group_size or x.shape[-1]))
        return groups.softmax(-1).flatten(-2)

    return function


def ignored_label(bad):
    def function(x, labels):
        losses = x.logsumexp(-1) * (labels != -100)
        return losses.sum() / (len(labels) if bad else (labels != -100).sum())

    return function


def step_at_zero(bad):
    return lambda x: torch.where(x >= 0 if bad else x > 0, x.cos(), x.sin())


def both_empty(bad):
    def function(first, second):
        both = torch.stack([first, second])
        empty = (both == -torch.inf).all(0) & (not bad)
        return both.masked_fill(empty, 0).softmax(0)[0]

    return function


def zero_points(bad):
    return lambda x, zeros: x * 3 + zeros * (not bad)


def one_token(bad):
    return lambda x: x.cumsum(1) * (1 + (bad and x.shape[:2] == (1, 1)))


def table_of_the_first(bad):
    return lambda x, table: x * (table[:1] if bad else table)


TABLE = torch.outer(torch.arange(6.0), torch.arange(8.0)).cos()[None]
FAULTS = [
    ("branches", two_flags, (X,)),
    ("branches", factor_behind_a_flag, (X,)),
    ("branches", flag_that_needs_positive_values, (X,)),
    ("branches", epsilon_behind_a_flag, (X,)),
    ("branches", ignored_label, (X, LABELS)),
    ("branches", step_at_zero, (X,)),
    ("branches", both_empty, (X, randn(8, 16, seed=1))),
    ("options", integer_code, (X, 1)),
    ("options", negative_switches_off, (X,)),
    ("options", unannotated_group, (X,)),
    ("integers", zero_points, (X, torch.zeros(8, 1, dtype=torch.long))),
    ("lengths", one_token, (randn(2, 6, 8),)),
    ("lengths", table_of_the_first, (randn(3, 6, 8), TABLE)),
]


@pytest.mark.parametrize(("probe", "make", "args"), FAULTS, ids=[f[1].__name__ for f in FAULTS])
def test_a_fault_on_a_path_that_the_given_call_does_not_take(probe, make, args):
    reference = make(False)

    def candidate(bad):
        def kernel(*args, **kwargs):
            return make(bad)(*args, **kwargs)

        kernel.__wrapped__ = reference
        return kernel

    found_by(probe, reference, candidate, args, diagnose=False)


class Gated(nn.Module):
    def __init__(self, bound):
        super().__init__()
        self.gate, self.bound = nn.Parameter(torch.zeros(16)), bound

    def forward(self, x):
        return x + self.gate * x.clamp(max=self.bound)


def test_a_branch_behind_a_scale_that_starts_at_zero():
    options = {"checks": "forward", "diagnose": False}
    case = parity.compare(Gated(300), Gated(310), X, **options).cases[0]
    assert case.verdict == "fail"
    assert "gate not 0" in case.trigger


def test_an_integer_that_is_a_size_is_left_alone():
    def reference(x, width):
        return x[:, :width].sum(-1)

    parity.assert_parity(reference, lambda x, width: x.sum(-1), (X, 16))
