"""The search takes the sides of the reference's branches that the given input does not."""

import pytest
import torch
import torch.nn.functional as F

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
    assert (
        f"The search took 2 of the 4 sides of the reference's branches. Never taken: clamp at "
        f"test_branches.py:{line}, above 2; relu at test_branches.py:{line}, below 0."
    ) in case.notes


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
