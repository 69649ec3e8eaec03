import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.blocks import variant
from tests.engine.search.planted import found_by, randn, with_backward


def test_a_row_of_zeros():
    def kernel(fault):
        return lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=0 if fault else 1e-6)

    case = found_by("zeros", lambda x: F.normalize(x, dim=-1, eps=1e-6), kernel, randn(6, 16))
    assert "when a row or a block is all zeros" in case.summary
    assert case.diagnosis.cause_kind == "non-finite"


def test_a_variance_that_cancels_at_a_large_mean():
    def kernel(fault):
        def norm(x):
            centred = x - x.mean(-1, keepdim=True)
            squares = (x if fault else centred).square().mean(-1, keepdim=True)
            return centred * (squares - fault * x.mean(-1, keepdim=True) ** 2 + 1e-5).rsqrt()

        return norm

    options = {"contract": {"shapes": "fixed"}, "diagnose": False}
    found_by("large-mean", lambda x: F.layer_norm(x, [64]), kernel, randn(8, 64), **options)


def test_a_gradient_that_goes_whole_to_every_tied_value():
    def kernel(fault):
        def backward(upstream, x):
            top = x == x.amax(-1, keepdim=True)
            return upstream[..., None] * top / (1 if fault else top.sum(-1, keepdim=True))

        return with_backward(lambda x: x.amax(-1), backward)

    options = {"probes": ["ties"], "diagnose": False}
    case = found_by("ties", lambda x: x.max(-1).values, kernel, randn(8, 16), **options)
    assert "has a sum that no way of breaking the ties gives" in case.summary


def test_a_running_statistic_that_is_ignored():
    reference = nn.BatchNorm1d(8).eval()

    def kernel(fault):
        def forward(self, x):
            centred = x if fault else x - self.running_mean
            return centred * (self.running_var + self.eps).rsqrt() * self.weight + self.bias

        return variant(reference, forward=forward)

    case = found_by("moved-weights", reference, kernel, randn(6, 8))
    assert case.diagnosis.cause_kind == "initial-value"


def test_a_folded_norm_that_was_never_trained_gets_no_verdict():
    reference = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8, eps=1e-12)).eval()
    report = parity.compare(reference, copy.deepcopy(reference[0]), randn(2, 4, 9))
    assert report.verdict == "inconclusive"
    assert "give the reference trained or random values" in report.summary


def test_a_second_derivative_that_is_lost():
    def kernel(fault):
        return with_backward(torch.sin, lambda g, x: g * (x.detach() if fault else x).cos())

    case = found_by("second-order", torch.sin, kernel, randn(4, 8), probes=["second-order"])
    assert "in its second derivative" in case.summary


def test_a_probe_that_overflows_the_reference_is_not_held_against_the_candidate():
    x = (randn(4, 16) * 4).half()
    report = parity.compare(lambda x: x * x * x * x, lambda x: (x * x) * (x * x), x)
    assert report.verdict == "pass", report.summary


def test_a_forward_fault_is_reported_though_backward_raises():
    def backward(upstream, x):
        raise NotImplementedError("no backward yet")

    wrong = with_backward(lambda x: x.tanh() * 1.1, backward)
    assert parity.compare(torch.tanh, wrong, randn(4, 8)).verdict == "fail"
    sound = with_backward(torch.tanh, backward)
    assert "(gradients unchecked)" in parity.compare(torch.tanh, sound, randn(4, 8)).summary


@pytest.mark.parametrize(("implementation", "verdict"), [("fused", "fail"), ("foreach", "pass")])
def test_an_optimiser_that_moves_no_16_bit_weight(implementation, verdict):
    """Fused SGD on a CPU has this fault in torch 2.13."""
    torch.manual_seed(0)
    model = variant(nn.Linear(48, 16), forward=lambda s, x: nn.Linear.forward(s, x).square().mean())
    checks = [{"training": {"optimizer": "sgd", "implementation": implementation}}]
    args = model, copy.deepcopy(model), randn(6, 48)
    assert parity.compare(*args, dtype="bfloat16", checks=checks, diagnose=False).verdict == verdict


def test_a_router_that_ranks_in_float32_must_not_rank_in_16_bits():
    def kernel(fault):
        def route(x, router, experts):
            logits = (x @ router).float() if fault else x.float() @ router.float()
            gates, chosen = logits.softmax(-1).topk(8)
            return (gates.to(x.dtype)[..., None] * experts[chosen]).sum(1)

        return route

    args = randn(200, 24), randn(24, 128, seed=1) / 8, randn(128, 16, seed=2)
    options = {"dtype": "bfloat16", "probes": "none", "diagnose": False}
    verdicts = [parity.compare(kernel(False), kernel(f), args, **options).verdict for f in (0, 1)]
    assert verdicts == ["pass", "fail"]


def test_a_block_of_logits_that_is_all_masked():
    def kernel(fault):
        def softmax(x):
            peak, total = x.detach().amax(-1, keepdim=True), 0
            for part in x.split(32, -1):
                top = part.detach().amax(-1, keepdim=True)
                shift = top if fault else top.nan_to_num(neginf=0)
                total = total + (part - shift).exp().sum(-1, keepdim=True) * (top - peak).exp()
            return (x - peak).exp() / total

        return softmax

    found_by("masked-logits", lambda x: x.softmax(-1), kernel, randn(4, 64))


def test_a_threshold_that_keeps_every_tied_value():
    def kernel(fault):
        def gates(x):
            top, chosen = x.flip(-1).topk(2)
            exact = torch.zeros_like(x).scatter(-1, chosen, top.softmax(-1)).flip(-1)
            return x.masked_fill(x < top[..., -1:], -torch.inf).softmax(-1) if fault else exact

        return gates

    def reference(x):
        top, chosen = x.topk(2)
        return torch.zeros_like(x).scatter(-1, chosen, top.softmax(-1))

    case = found_by("ties", reference, kernel, randn(8, 16), probes=["ties"], diagnose=False)
    assert "has values that no way of breaking the ties gives" in case.summary
