"""The search takes the sides of the reference's branches that the given input does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.search.planted import found_by, randn, with_backward

UNIFORM = torch.rand(16, 64, generator=torch.Generator().manual_seed(0))


def kernel(function):
    def in_bfloat16(*args):
        if args[0].dtype != torch.bfloat16:
            raise TypeError("it is built for bfloat16")
        return function(*(each.float() for each in args)).bfloat16()

    return in_bfloat16


def capped_gradient(cap):
    return with_backward(torch.square, lambda upstream, x: upstream * (2 * x).clamp(max=cap))


#: A reference, a wrong version of it, and inputs on which they agree.
FAULTS = {
    "the identity for a ReLU": (torch.relu, torch.clone, [UNIFORM]),
    "another slope": (F.leaky_relu, lambda x: F.leaky_relu(x, 0.02), [UNIFORM]),
    "no lower tail": (torch.tanh, lambda x: x.abs().tanh(), [UNIFORM]),
    "a far bound": (lambda x: x.clamp(max=448), lambda x: x.clamp(max=480), [randn(16, 64)]),
    "a threshold that is a little off": (
        lambda x: torch.where(x > 100, -x, x),
        lambda x: torch.where(x > 110, -x, x),
        [randn(2, 64)],
    ),
    "one input of two": (
        lambda x, gate: x * gate.clamp(min=0),
        torch.mul,
        [randn(16, 64), UNIFORM],
    ),
    "a bound in backward": (capped_gradient(3), capped_gradient(1e3), [UNIFORM]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_branch_that_the_input_does_not_reach(name):
    reference, wrong, args = FAULTS[name]
    args = tuple(each.bfloat16() for each in args)
    found_by(
        "branches", reference, lambda bad: kernel(wrong if bad else reference), args, diagnose=False
    )


def test_a_side_that_no_input_reaches_is_named_by_its_line():
    def reference(x):
        return x.sigmoid().clamp(max=2).relu()

    case = parity.assert_parity(reference, lambda x: x.sigmoid(), randn(4, 8)).cases[0]
    line = reference.__code__.co_firstlineno + 1
    branches = case.coverage.branches
    assert (branches.reached, branches.total) == (2, 4)
    assert branches.missed == [
        f"clamp at test_branches.py:{line}, above 2",
        f"relu at test_branches.py:{line}, below 0",
    ]


def test_an_input_that_no_branch_asks_about_stays_positive():
    def in_log_space(x, rate):
        return x.relu() * rate.log().mul(2).exp().sigmoid()

    args = randn(16, 64), UNIFORM + 0.1
    parity.assert_parity(lambda x, rate: x.relu() * rate.square().sigmoid(), in_log_space, args)


def test_a_constant_that_matches_a_size_ties_it_only_if_that_explains_the_difference():
    def make(wrong):
        def scaled(x):
            return torch.cat([x[:, :64] / 8, x[:, 64:] / (1e9 if wrong else 8)], 1)

        return scaled

    found_by("widths", lambda x: x * 0.125, make, (randn(8, 64),), diagnose=False)
    parity.assert_parity(lambda x: x * 0.125, lambda x: x * x.shape[1] ** -0.5, randn(8, 64))


class Norm(nn.Module):
    def forward(self, x):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class FusedNorm(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return kernel(lambda x: F.rms_norm(x, x.shape[-1:], eps=self.epsilon))(x)


@pytest.mark.parametrize(("epsilon", "module"), [(1e-6, None), (1e-4, "3"), (1e-7, "3")])
def test_a_deep_module_is_searched_on_inputs_of_its_own(epsilon, module):
    torch.manual_seed(0)
    before = [nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64)]
    reference, candidate = (
        nn.Sequential(*before, each).eval() for each in (Norm(), FusedNorm(epsilon))
    )
    report = parity.compare(reference, candidate, torch.randint(50, (2, 8)), dtype="bfloat16")
    assert report.verdict == ("fail" if module else "pass"), report.summary
    assert module is None or report.diagnosis.module == module


def test_a_window_that_is_longer_than_the_input():
    def windowed(window):
        def mix(x):
            at = torch.arange(len(x))
            return ((at[:, None] - at).abs() < window).to(x.dtype) @ x

        return mix

    found_by("lengths", windowed(700), lambda bad: windowed(701 if bad else 700), (randn(8, 4),))
