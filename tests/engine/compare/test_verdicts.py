import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import parity
from parity.core.registry import PROBES
from tests.engine.blocks import (
    Block,
    Fused,
    NoFloat64,
    OnlyBfloat16,
    activations,
    block,
    padding,
    scale_gradient,
    twin,
    variant,
)

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_sound_rewrite_passes_with_every_gradient_compared(compare, dtype, causal):
    reference = block(causal=causal)
    case = compare(reference, Fused(reference), (activations(), padding()), dtype=dtype).cases[0]
    assert case.verdict == "pass", case.summary
    names = {row.name for row in case.tensors}
    assert names == {"output", "x", *dict(reference.named_parameters())}
    assert case.coverage.logic
    # In float64 the reference is its own oracle, so the limit is a few rounding units alone.
    assert 0 < case.coverage.margin < (1 if dtype == "float64" else 0.7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_references_own_error_is_rounding_and_nothing_else(compare, dtype):
    reference = block()
    case = compare(reference, Fused(reference), activations(), dtype=dtype, probes="none").cases[0]
    row = next(row for row in case.tensors if row.name == "out.weight")
    assert row.limit < 1000 * torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.parametrize("dtype", DTYPES)
def test_another_epsilon_fails_on_logic(compare, dtype):
    reference = block()
    candidate = Fused(reference)
    candidate.norm.eps = 1e-12
    row = compare(reference, candidate, activations(), dtype=dtype).cases[0].failures[0]
    assert row.name == "output"
    assert row.question == "logic" or dtype == "float32"


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_wrong_gradient_fails_and_is_named(compare, dtype):
    def project(self, x):
        weight = scale_gradient(self.value.weight, 1.001)
        return self.query(x), self.key(x), functional.linear(x, weight, self.value.bias)

    reference = block()
    report = compare(reference, variant(reference, project=project), activations(), dtype=dtype)
    assert [(r.kind, r.name) for r in report.cases[0].failures] == [("param_grad", "value.weight")]
    assert "the gradient of value.weight" in report.summary


def test_a_missing_gradient_fails_unless_it_is_zero_anyway(compare):
    reference = block()
    frozen, no_key_bias = copy.deepcopy(reference), copy.deepcopy(reference)
    frozen.query.bias.requires_grad_(False)
    no_key_bias.key.bias.requires_grad_(False)
    assert "query.bias is missing" in compare(reference, frozen, activations()).summary
    assert compare(reference, no_key_bias, activations()).verdict == "pass"


def test_a_detached_output_never_passes(compare):
    reference = block()
    report = compare(reference, lambda x: reference(x).detach(), activations())
    assert report.verdict == "fail"
    forward = compare(reference, lambda x: reference(x).detach(), activations(), checks=["forward"])
    assert forward.verdict == "pass"


def test_a_narrower_intermediate_fails_on_precision(compare):
    def attend(self, q, k, v, visible):
        return Block.attend(self, q.half().float(), k, v, visible)

    reference = block()
    row = compare(reference, variant(reference, attend=attend), activations()).cases[0].failures[0]
    assert row.question == "precision"


def test_a_fault_under_no_grad_alone_fails(compare):
    reference = block()
    report = compare(
        reference,
        lambda x: reference(x) * (1 if torch.is_grad_enabled() else 1.0001),
        activations(),
        dtype="bfloat16",
    )
    assert report.cases[0].failures[0].no_grad


def test_a_fault_in_one_element_is_not_diluted(compare):
    def candidate(x):
        output = x.tanh()
        return output.index_put((torch.tensor(7), torch.tensor(9)), output[7, 9] + 0.2)

    report = compare(torch.tanh, OnlyBfloat16(candidate), torch.randn(256, 256), dtype="bfloat16")
    assert report.cases[0].failures[0].worst.index == [7, 9]


def test_float32_casts_inside_a_model_do_not_blunt_the_logic_question(compare):
    def reference(x):
        return x.float().softmax(-1).to(x.dtype)

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(p := x.to(torch.float32).softmax(-1))
            return p.to(x.dtype)

        @staticmethod
        def backward(ctx, upstream):
            (p,), upstream = ctx.saved_tensors, upstream.bfloat16().float()
            return p * (upstream - (p * upstream).sum(-1, keepdim=True))

    case = compare(reference, Softmax.apply, activations(), dtype="bf16").cases[0]
    assert case.verdict == "pass", case.summary
    assert case.coverage.sensitivity < 2e-6


def test_a_float32_mask_is_promoted_with_the_rest(compare):
    def plain(q, k, v, mask):
        return (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v

    mask = torch.full((32, 32), -torch.inf).triu(1)
    args = (*torch.randn(3, 2, 2, 32, 8), mask)
    assert compare(plain, functional.scaled_dot_product_attention, args).verdict == "pass"


def test_a_factor_below_the_rounding_of_a_black_box_shows_as_a_slope(compare):
    x = torch.randn(512, 64)
    report = compare(torch.tanh, OnlyBfloat16(lambda x: x.tanh() * 1.01), x, dtype="bfloat16")
    assert report.cases[0].failures[0].question == "slope"
    assert not report.cases[0].coverage.logic
    assert "cannot run in float64" in report.cases[0].coverage.not_checked["logic below rounding"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_candidate_that_refuses_float64_is_asked_about_logic_in_float32(compare, dtype):
    reference = block()
    candidate = NoFloat64(Fused(reference))
    assert compare(reference, candidate, activations(), dtype=dtype).verdict == "pass"
    candidate.inner.norm.eps = 1e-4
    row = compare(reference, candidate, activations(), dtype=dtype).cases[0].failures[0]
    assert (row.question, row.dtype) == ("logic", "float32")


def test_rounding_the_scores_is_no_fault_against_a_reference_that_does_not(compare):
    def textbook(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    torch.manual_seed(0)
    args = tuple((torch.randn(3, 2, 2, 12, 16) * 4).bfloat16())
    fused = functional.scaled_dot_product_attention
    assert compare(fused, textbook, args).verdict == "pass"


def test_a_reference_that_refuses_float64_falls_back_and_says_to_what(compare):
    reference = block()
    case = compare(NoFloat64(reference), Fused(reference), activations(), dtype="bf16").cases[0]
    assert case.verdict == "pass"
    assert "the oracle is the reference in float32" in case.notes[0]
    wrong = variant(reference, project=lambda self, x: (self.key(x), self.query(x), self.value(x)))
    assert compare(NoFloat64(reference), wrong, activations()).verdict == "fail"


def test_a_numpy_port_is_judged_without_gradients_unless_they_are_asked_for(compare):
    def port(x):
        return torch.from_numpy(x.numpy().astype("float32").cumsum(-1))

    def reference(x):
        return x.cumsum(-1)

    case = compare(reference, port, activations()).cases[0]
    assert case.verdict == "pass"
    assert any("Gradients went unchecked" in note for note in case.notes)
    assert (
        compare(reference, port, activations(), checks=["forward", "backward"]).verdict == "error"
    )


def test_an_overflowing_reference_is_the_side_at_fault(compare):
    def reference(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt() * (x * x / (x * x))

    def candidate(x):
        return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    x = (activations() * 200).half()
    report = compare(reference, candidate, x, checks=["forward"])
    assert report.verdict == "pass"
    assert "the reference is the side at fault" in " ".join(report.cases[0].notes)
    assert compare(candidate, reference, x, checks=["forward"]).verdict == "fail"


def test_nan_on_both_sides_is_not_agreement(compare):
    report = compare(torch.log, twin(torch.log), activations())
    assert report.verdict == "inconclusive"
    assert "not agreement" in report.summary


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, "min"])
def test_mask_fill_in_an_output_neither_fails_nor_hides_a_fault(compare, fill):
    def masked(x, factor=1.0):
        value = torch.finfo(x.dtype).min if fill == "min" else fill
        return (x * factor).masked_fill(torch.arange(16) > 11, value)

    assert compare(masked, lambda x: masked(x + 0), activations()).verdict == "pass"
    assert compare(masked, lambda x: masked(x, 1.0001), activations()).verdict == "fail"
    assert compare(masked, lambda x: x + 0, activations()).verdict == "fail"


def test_nested_and_integer_outputs_are_all_compared(compare):
    def reference(x, top=torch.argmax):
        return {"states": [x.tanh(), (x.sin(), None)], "top": top(x, -1), "count": 3, "tag": "a"}

    names = {r.name for r in compare(reference, reference, activations()).cases[0].tensors}
    assert names == {"states.0", "states.1.0", "top", "count", "x"}
    wrong = compare(reference, lambda x: reference(x, torch.argmin), activations())
    assert [row.name for row in wrong.cases[0].failures] == ["top"]
    missing = compare(reference, lambda x: reference(x) | {"top": None, "tag": "b"}, activations())
    assert {row.name for row in missing.cases[0].failures} == {"top", "tag"}


def test_an_argmax_that_rounding_decides_is_no_fault(compare):
    weight = torch.randn(16, 300)

    def reference(x):
        return (x @ weight.to(x.dtype)).argmax(-1)

    def candidate(x):
        return (x[..., :8] @ weight[:8].to(x.dtype) + x[..., 8:] @ weight[8:].to(x.dtype)).argmax(
            -1
        )

    x = activations(8, 64).bfloat16()
    assert (reference(x) != candidate(x)).any()
    assert compare(reference, candidate, x).verdict == "pass"


def test_ties_among_16_bit_inputs_may_be_broken_either_way(compare):
    x = (activations(8) * 4).round().div(4).add(0.1).bfloat16()
    assert compare(lambda x: x.max(-1).values, lambda x: x.amax(-1), x).verdict == "pass"
    assert compare(lambda x: x.max(-1).values, lambda x: x[..., 1:].amax(-1), x).verdict == "fail"


def test_a_norm_written_by_hand_in_float16_fails_only_where_its_gradient_is_nan(compare):
    def by_hand(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    reference = nn.LayerNorm(16, elementwise_affine=False)
    others = [name for name in PROBES if name not in ("zeros", "widths", "combinations")]
    report = compare(reference, by_hand, activations(), dtype="float16")
    assert "a row or a block is all zeros: the gradient of input is NaN" in report.summary
    for probe in (
        compare(reference, by_hand, activations(), dtype="fp16", probes=others).cases[0].probes
    ):
        assert probe.status != "fail", probe
    widened = compare(reference, lambda x: by_hand(x.float()).to(x.dtype), activations().half())
    assert widened.verdict == "pass", widened.summary


def test_tensors_inside_a_plain_object_and_complex_ones_are_compared(compare):
    def spectrum(x, change=lambda z: z):
        return x.sin(), types.SimpleNamespace(bins=change(torch.fft.rfft(x)))

    assert compare(spectrum, twin(spectrum), activations()).verdict == "pass"
    report = compare(spectrum, lambda x: spectrum(x, torch.conj), activations())
    assert report.cases[0].failures[0].name == "output.1.bins"


def test_another_shape_fails_with_both_shapes(compare):
    report = compare(torch.tanh, lambda x: functional.pad(x.tanh(), (0, 4)), activations())
    assert "[2, 12, 20] in the candidate and [2, 12, 16] in the reference" in report.summary


def test_a_crash_is_an_error_with_the_side_and_the_stage(compare):
    case = compare(torch.tanh, lambda x: x.view(7), activations()).cases[0]
    assert (case.verdict, case.error.side, case.error.stage) == ("error", "candidate", "forward")


def test_sides_in_different_dtypes_are_compared_in_the_narrower(compare):
    reference = block()
    case = compare(reference, Fused(reference).bfloat16(), activations()).cases[0]
    assert (case.verdict, case.reference.dtype) == ("pass", "bfloat16")


@pytest.mark.parametrize("offset", [0.5e-3, 2e-3])
def test_an_explicit_tolerance_decides_as_assert_close_does(compare, offset):
    tolerance = {"rtol": 0, "atol": 1e-3}
    report = compare(torch.tanh, lambda x: x.tanh() + offset, activations(), tolerance=tolerance)
    assert report.verdict == ("pass" if offset < 1e-3 else "fail")
    assert report.cases[0].tensors[0].ratio == pytest.approx(offset / 1e-3, rel=1e-3)


def test_a_tolerance_by_pattern_leaves_other_tensors_to_auto(compare):
    tolerance = {"out*": {"rtol": 0.1, "atol": 0}}
    case = compare(torch.tanh, lambda x: x.tanh() * 1.01, activations(), tolerance=tolerance)
    assert [row.name for row in case.cases[0].failures] == ["args.0"]


@pytest.mark.parametrize(
    ("budget", "verdict"),
    [
        ({"min_snr_db": 20}, "pass"),
        ({"min_snr_db": 40}, "fail"),
        ({"max_kl": 0.01}, "pass"),
        ({"max_kl": 1e-5}, "fail"),
        ({"min_top1": 0.7}, "pass"),
        ({"min_top1": 1}, "fail"),
    ],
)
def test_a_lossy_candidate_is_held_to_its_budget(compare, budget, verdict):
    options = {"tolerance": budget, "checks": ["forward"]}
    report = compare(nn.Identity(), lambda x: (x * 8).round() / 8, activations(8, 64), **options)
    assert report.verdict == verdict


def test_assert_parity_raises_with_the_report():
    assert (
        parity.assert_parity(torch.tanh, twin(torch.tanh), args=(activations(),)).verdict == "pass"
    )
    with pytest.raises(AssertionError, match="FAIL"):
        parity.assert_parity(torch.tanh, torch.sigmoid, args=(activations(),))
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        parity.assert_parity(torch.zeros_like, torch.zeros_like, args=(activations(),))
