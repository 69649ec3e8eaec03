"""Limits come from measured noise: that of a widened run, of sums, and of near ties."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.blocks import Block, Fused
from tests.engine.verdict.models import native_code, resnet


def ends_in_float16(a, b, factor):
    with native_code():
        return (a.float() @ b.float() * factor).half().to(a.dtype)


def uses_tf32(a, b, factor):
    if a.dtype == torch.float64:
        raise TypeError("no float64")
    with native_code():
        ten_bits = (
            t.float().view(torch.int32).bitwise_and(-(2**13)).view(torch.float32) for t in (a, b)
        )
        return (torch.matmul(*ten_bits) * factor).to(a.dtype)


@pytest.mark.parametrize("kernel", [ends_in_float16, uses_tf32])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_kernel_that_rounds_inside_is_sound_and_claims_no_logic(compare, kernel, factor, verdict):
    inputs = torch.randn(16, 256), torch.randn(256, 16) / 16
    case = compare(
        lambda a, b: a @ b @ a,
        lambda a, b: kernel(kernel(a, b, 1), a, factor),
        inputs,
        dtype="float16",
        checks=["forward"],
    ).cases[0]
    assert (case.verdict, case.coverage.logic) == (verdict, False), case.summary
    assert verdict == "fail" or case.coverage.sensitivity > 1e-4


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.0002, "fail")])
def test_a_kernel_that_sums_in_float32_is_asked_about_logic_in_float32(compare, factor, verdict):
    def kernel(x):
        with native_code():
            total = torch.from_numpy(x.detach().float().square().numpy().cumsum(-1)[:, -1:].copy())
            return (x.float() * factor * torch.rsqrt(total / x.shape[-1] + 1e-6)).to(x.dtype)

    x = torch.randn(8, 4096).bfloat16()
    report = compare(lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6), kernel, x, checks=["forward"])
    assert report.verdict == verdict, report.summary


def takes_a_slow_path(x):
    return F.silu(x) if x.dtype == torch.bfloat16 else x * x.sigmoid()


@pytest.mark.parametrize(
    "candidate", [takes_a_slow_path, torch.compile(lambda x: x * x.sigmoid(), backend="aot_eager")]
)
def test_logic_and_sensitivity_speak_only_for_the_code_that_really_runs(compare, candidate):
    x = torch.randn(32, 64).bfloat16()
    plain = compare(F.silu, lambda x: x * x.sigmoid(), x).cases[0].coverage
    assert plain.logic and plain.sensitivity < 1e-5
    case = compare(F.silu, candidate, x).cases[0]
    assert (case.verdict, case.coverage.logic) == ("pass", False)
    assert case.coverage.sensitivity > 1e-3


@pytest.mark.parametrize("seed", range(2))
def test_another_order_of_sums_passes(compare, seed):
    torch.manual_seed(seed)
    reference = resnet()
    candidate = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    report = compare(reference, candidate, torch.randn(2, 3, 32, 32), mode="train", probes="none")
    assert report.verdict == "pass", report.summary


def test_a_float16_step_beside_another_order_of_sums_fails(compare):
    reference = resnet()
    candidate = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    candidate[3].register_forward_hook(lambda *call: call[-1].half().float())
    assert (
        compare(
            reference, candidate, torch.randn(2, 3, 32, 32), mode="train", probes="none"
        ).verdict
        == "fail"
    )


@pytest.mark.parametrize("activation", [F.relu, F.relu6])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.0001, "fail")])
def test_a_flip_at_a_kink_fails_no_sound_kernel_and_hides_no_fault(
    compare, activation, factor, verdict
):
    def kernel(x, shift):
        scaled = x + (factor - 1) * (x - x.detach())  # Wrong in backward only.
        return activation(scaled * 0.3 + shift + 3e-8)

    x, shift = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).unbind()
    x[5, 5], shift[5, 5] = 0.3, -0.09 - 2e-8
    options = {"probes": "none", "contract": {"dtypes": ["float32"]}}
    report = compare(lambda x, shift: activation(x * 0.3 + shift), kernel, (x, shift), **options)
    assert report.verdict == verdict, report.summary


class Experts(nn.Module):
    wide_router, factor = False, 1.0

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(32, 8) / 6)
        self.experts = nn.Parameter(torch.randn(8, 32, 32) / 6)

    def forward(self, x):
        scores = x.float() @ self.router.float() if self.wide_router else x @ self.router
        weights, chosen = scores.topk(2)
        results = torch.einsum("ti,tkio->tko", x, self.experts[chosen])
        return ((weights * self.factor).softmax(-1).to(x.dtype)[..., None] * results).sum(1)


# A reference that ranks in float32 has no flips of its own, and excuses none.
@pytest.mark.parametrize(
    ("wide_reference", "factor", "verdict"),
    [(False, 1, "pass"), (False, 1.05, "fail"), (True, 1, "fail")],
)
def test_a_flipped_expert_fails_no_sound_kernel_and_hides_no_fault(
    compare, wide_reference, factor, verdict
):
    torch.manual_seed(0)
    reference, x = Experts().bfloat16(), torch.randn(512, 32).bfloat16()
    candidate = copy.deepcopy(reference)
    reference.wide_router, candidate.wide_router = wide_reference, not wide_reference
    assert (reference(x) - candidate(x)).abs().max() > 0.3, "no expert flips"
    candidate.factor = factor
    report = compare(reference, candidate, x, contract={"dtypes": ["bfloat16"]}, probes="none")
    assert report.verdict == verdict, report.summary


def test_float16_gradients_that_a_probe_makes_explode_are_not_held_against_the_candidate(compare):
    torch.manual_seed(0)
    reference = nn.Sequential(*(Block() for _ in range(10))).half()
    candidate = nn.Sequential(*map(Fused, reference))
    x = torch.randn(2, 24, 16).half()
    report = compare(reference, candidate, x, probes=["extreme-attention"], scope="model")
    assert report.verdict == "pass", report.summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_a_long_float32_sum_of_like_terms_is_no_fault_of_logic(compare, factor, verdict):
    """Its error is the same on any inputs, as a bias's gradient's is under an expanded upstream."""

    def kernel(x):
        if x.dtype == torch.float64:
            raise TypeError("no float64")
        with native_code():
            terms = torch.full((4096, 8), 0.1, dtype=torch.float32)
            total = torch.from_numpy(terms.numpy().cumsum(0)[-1])
        return (x * total * factor).to(x.dtype)

    def reference(x):
        return (x * torch.full((4096, 8), 0.1).sum(0)).to(x.dtype)

    options = {"dtype": "bfloat16", "checks": "forward", "probes": "none"}
    report = compare(reference, kernel, torch.randn(4, 8), **options)
    assert report.verdict == verdict, report.summary
