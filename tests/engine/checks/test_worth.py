import copy

import pytest
import torch
from torch.nn import functional

import parity
from tests.engine.blocks import Fused, NoFloat64, OnlyBfloat16, activations, block, twin, variant


@pytest.mark.parametrize(
    ("dtype", "wrap"),
    [
        ("float32", NoFloat64),
        ("bfloat16", lambda f: f),
        ("bfloat16", NoFloat64),
        ("bfloat16", OnlyBfloat16),
    ],
)
def test_the_stated_sensitivity_is_real(compare, dtype, wrap):
    reference = block()
    fused = Fused(reference)
    options = {"dtype": dtype, "probes": "none", "checks": ["forward"]}
    smallest = (
        compare(reference, wrap(fused), activations(), **options).cases[0].coverage.sensitivity
    )

    def verdict(fault):
        planted = wrap(lambda x: fused(x) * (1 + fault))
        return compare(reference, planted, activations(), **options).verdict

    # Without logic, the repeatable question may see finer than is stated.
    finer = 5 if wrap is OnlyBfloat16 else 2.5
    assert (verdict(smallest * 1.2), verdict(smallest / finer)) == ("fail", "pass")


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (lambda x: x * 0, {}, "all zero"),
        (lambda x: x.softmax(-1).sum(-1), {}, "constant"),
        (lambda x: x.round(), {}, "every gradient of the reference is zero"),
        (torch.tanh, {"tolerance": {"rtol": 0, "atol": 2}}, "returning zeros would pass"),
        (lambda x: None, {}, "nothing was compared"),
        (lambda x: x[:0], {"checks": ["forward"]}, "nothing was compared"),
        (lambda x: x.argmax(-1), {"checks": ["backward", "forward"]}, "no gradient to compare"),
    ],
)
def test_a_case_that_cannot_fail_is_inconclusive(compare, function, options, reason):
    report = compare(function, function, activations(), **options)
    assert report.verdict == "inconclusive"
    assert reason in report.summary


def test_a_module_against_its_own_copy_proves_nothing(compare):
    report = compare(block(), block(), activations())
    assert report.verdict == "inconclusive" and "the very same code" in report.summary


def test_other_code_with_the_same_operators_passes_with_a_note(compare):
    case = compare(block(), twin(block()), activations()).cases[0]
    assert case.verdict == "pass"
    assert "exactly the same operators" in case.notes[0]


def test_the_kernels_that_ran_are_recorded(compare):
    case = compare(block(), Fused(block()), activations(), probes="none").cases[0]
    assert "aten::scaled_dot_product_attention" in case.candidate.kernels
    assert "aten::scaled_dot_product_attention" not in case.reference.kernels


def test_a_named_optimisation_that_fell_back_is_inconclusive(tmp_path):
    # This model never calls the function that the candidate replaces.
    (tmp_path / "own.py").write_text(
        "import torch\ndef model(config, inputs): return torch.nn.Linear(4, 4), torch.randn(3, 4)"
    )
    report = parity.run({"model": f"{tmp_path}/own.py:model", "candidate": "chunked-sdpa"})
    assert report.verdict == "inconclusive"
    assert "fell back" in report.summary


def test_modules_left_in_train_mode_are_compared_in_eval_mode(compare):
    candidate = block(dropout=0.5)
    candidate.register_forward_hook(lambda module, args, result: result)
    case = compare(block(dropout=0.5), candidate, activations()).cases[0]
    assert case.verdict == "pass" and "compared in eval mode" in case.notes[-1]


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x: functional.dropout(x, 0.1),
        lambda x: x * (torch.rand_like(x) > 0.1) / 0.9,
        lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    ],
)
def test_dropout_that_is_on_by_mistake_is_named(compare, dropout):
    for sides, who in (((torch.tanh, dropout), "candidate"), ((dropout, torch.tanh), "reference")):
        report = compare(*sides, activations())
        assert report.verdict == "inconclusive"
        assert f"dropout is active on the {who}" in report.summary


class ByHand(torch.nn.Module):
    def __init__(self, rate=0.2, scale=1.25, fresh_mask=False):
        super().__init__()
        self.rate, self.scale, self.fresh_mask = rate, scale, fresh_mask

    def forward(self, x):
        if not self.training:
            return x
        first, second = ((torch.rand_like(x) > self.rate) * self.scale for _ in range(2))
        back = x * (second if self.fresh_mask else first)
        return (x * first).detach() + back - back.detach()


@pytest.mark.parametrize(
    ("dropout", "finding"),
    [
        (ByHand(), None),
        (torch.nn.Dropout(0.21), "its dropout (rate 0.21) is not the reference's (rate 0.2)"),
        (ByHand(rate=0.3, scale=1 / 0.7), "its dropout rate differs"),
        (torch.nn.Identity(), "its dropout rate differs"),
        (ByHand(scale=1), "its dropout scaling differs"),
        (ByHand(fresh_mask=True), "its backward does not use forward's dropout mask"),
    ],
)
def test_in_train_mode_the_rate_the_scaling_and_the_mask_are_checked(compare, dropout, finding):
    reference = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.2))
    candidate = copy.deepcopy(reference)
    candidate[1] = dropout
    report = compare(reference, candidate, activations(), mode="train")
    assert report.verdict == ("fail" if finding else "pass")
    assert finding is None or finding in report.summary


@pytest.mark.parametrize("redrawn", [False, True])
def test_a_mask_drawn_again_in_backward_is_caught_without_float64(compare, redrawn):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = (torch.rand_like(x) > 0.2) * 1.25
            return x * ctx.mask

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ((torch.rand_like(upstream) > 0.2) * 1.25 if redrawn else ctx.mask)

    class Custom(torch.nn.Module):
        def forward(self, x):
            return Kernel.apply(x) if self.training else x

    report = compare(torch.nn.Dropout(0.2), NoFloat64(Custom()), activations(), mode="train")
    assert report.verdict == ("fail" if redrawn else "pass")


def test_with_dropout_on_other_faults_still_fail(compare):
    reference = block(dropout=0.1)
    assert compare(reference, Fused(reference), activations(), mode="train").verdict == "pass"
    wrong = variant(reference)
    wrong.norm.eps = 1e-3
    assert compare(reference, wrong, activations(), mode="train").verdict == "fail"


def test_in_train_mode_running_statistics_are_compared(compare):
    reference, wrong = torch.nn.BatchNorm1d(12), torch.nn.BatchNorm1d(12, momentum=0.9)
    failures = compare(reference, wrong, activations(), mode="train").cases[0].failures
    assert {row.name for row in failures} == {"running_mean", "running_var"}


def test_the_sensitivity_of_a_fixed_tolerance_is_real(compare):
    options = {"tolerance": {"rtol": 1e-4, "atol": 1e-3}}
    smallest = (
        compare(torch.sinh, torch.sinh, activations(), **options).cases[0].coverage.sensitivity
    )
    verdicts = [
        compare(
            torch.sinh,
            lambda x, f=fault: x.sinh() * (1 + f),
            activations(),
            checks=["forward"],
            **options,
        ).verdict
        for fault in (smallest, smallest / 2**0.5)
    ]
    assert verdicts == ["fail", "pass"]
