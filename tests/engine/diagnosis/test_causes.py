import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parity
from parity.core.registry import CAUSES
from parity.diagnosis.causes.fitting import plainest
from tests.engine.diagnosis.models import Attention, diagnosed, future, patch, tanh_gelu


def attention(**methods):
    return lambda model: patch(model.layers[1].attention, **methods)


def mask(hide):
    return attention(masked=lambda _, s, real: s.masked_fill(hide(s, real), -1e30))


def every_epsilon(model):
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-6


def swapped(model):
    parts = model.layers[0].attention
    patch(parts, scores=lambda self, query, key: Attention.scores(self, key, query))


def linear(forward):
    return lambda model: patch(model.layers[0].attention.out, forward=forward)


def norm(forward):
    return lambda model: patch(model.layers[0].norm2, forward=forward)


PLANTED = [
    ("epsilon", every_epsilon, "epsilon is 1e-06, not 1e-05"),
    ("activation", tanh_gelu, "it uses the tanh approximation of GELU, not the exact (erf) GELU"),
    ("score-scale", attention(scores=lambda _, q, k: q @ k.mT / math.sqrt(8)), "(1/sqrt(2))"),
    ("padding-ignored", mask(lambda s, real: future(s)), "the padding mask is ignored"),
    ("causal-mask", mask(lambda s, real: ~real), "the causal mask is absent"),
    ("causal-mask", mask(lambda s, real: future(s, 1) | ~real), "a position sees the next"),
    ("window", mask(lambda s, real: future(s) | future(s, 3).T | ~real), "4 positions wide"),
    (
        "mask-value",
        attention(masked=lambda _, s, real: s - 7.5 * (future(s) | ~real)),
        "the mask value is a finite -7.5",
    ),
    (
        "soft-cap",
        attention(scores=lambda s, q, k: 5 * torch.tanh(Attention.scores(s, q, k) / 5)),
        "soft-capped at 5",
    ),
    ("weights", swapped, "are swapped"),
    ("weights", linear(lambda s, x: x @ s.weight + s.bias), "attention.out.weight is transposed"),
    ("dropped-bias", linear(lambda s, x: x @ s.weight.T), "attention.out.bias is dropped"),
    ("output-scale", linear(lambda s, x: nn.Linear.forward(s, x) / 2), "scaled by 0.5"),
    # These weights are ones and zeros, so as given only their gradients show it.
    ("dropped-bias", norm(lambda s, x: F.layer_norm(x, [16], s.weight)), "norm2.bias is dropped"),
    ("ignored-weight", norm(lambda s, x: F.layer_norm(x, [16]) + s.bias), "weight is ignored"),
    ("norm-formula", norm(lambda s, x: F.rms_norm(x, [16], s.weight, s.eps) + s.bias), "the mean"),
    (
        "gradient",
        attention(mix=lambda _, scores, value: scores.softmax(-1).detach() @ value),
        "the gradient through softmax is detached",
    ),
    (
        "narrow-dtype",
        linear(lambda s, x: nn.Linear.forward(s, x.bfloat16().to(x.dtype))),
        "it rounds its input to bfloat16",
    ),
]


@pytest.mark.parametrize(("kind", "spoil", "words"), PLANTED, ids=[p[2] for p in PLANTED])
def test_a_planted_cause_is_found(kind, spoil, words):
    found = diagnosed(spoil)
    assert found.cause_kind == kind, found.cause
    assert words in found.cause


@pytest.mark.parametrize(
    ("kind", "reference", "candidate"),
    [
        ("option", lambda x: x.var(-1, correction=0).sin(), lambda x: x.var(-1).sin()),
        ("constant", lambda x: x * (1.702 * x).sigmoid(), lambda x: x * (1.72 * x).sigmoid()),
        ("operation", lambda x: x.abs().cumsum(-1).sin(), lambda x: x.cumsum(-1).sin()),
        ("factor", lambda x: (x * x.flip(0)).sin() + x, lambda x: (x * x.flip(0) * 0.9).sin() + x),
        ("off-by-one", lambda x: x.tril().sin(), lambda x: x.tril(1).sin()),
        (
            "zero-fill",
            lambda x: x.masked_fill(x > -0.2, -1e9).amax(1).exp(),
            lambda x: (x * (x <= -0.2)).amax(1).exp(),
        ),
        ("axis", lambda x: x.softmax(1) * x, lambda x: x.softmax(0) * x),
        ("wrong-value", lambda x: x.cos().sin() + x, lambda x: x.cos().sin() + x.cos()),
        ("head-groups", lambda x: x.repeat_interleave(2, 0), lambda x: x.repeat(2, 1)),
        ("channel-order", lambda x: torch.sub(*x.chunk(2, 1)), lambda x: x[:, ::2] - x[:, 1::2]),
        ("chunks", lambda x: x.cumsum(1), lambda x: x.unflatten(1, (2, 4)).cumsum(2).flatten(1)),
        # A loss is one number, and a fused function is taken apart.
        ("constant", lambda x: (x * 2).sin().mean(), lambda x: (x * 2.1).sin().mean()),
        ("gradient", lambda x: F.silu(x), lambda x: x * x.sigmoid().detach()),
    ],
)
def test_a_change_to_any_formula_is_found(kind, reference, candidate):
    x = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
    found = parity.compare(reference, candidate, x).diagnosis
    assert found.cause_kind == kind, found.cause


def test_swapped_arguments():
    args = tuple(torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0)))
    report = parity.compare(
        lambda gate, up: gate.sin() * up, lambda gate, up: up.sin() * gate, args
    )
    assert report.diagnosis.cause == "its first input and up are swapped"


def test_every_cause_is_planted():
    here = {"upstream-ignored", "option", "constant", "operation", "factor", "off-by-one", "axis"}
    here |= {"wrong-value", "head-groups", "channel-order", "chunks", "arguments", "zero-fill"}
    in_search = {"padded-block", "dropped-tail", "integers", "repeated-indices", "mask-misread"}
    assert {kind for kind, _, _ in PLANTED} | here | in_search | {"initial-value"} == set(CAUSES)


def test_a_loss_that_ignores_its_upstream_gradient():
    def candidate(x):
        loss = x.square().mean()
        if loss.requires_grad:
            loss.register_hook(torch.ones_like)
        return loss

    report = parity.compare(lambda x: x.square().mean(), candidate, torch.randn(4, 8))
    assert report.diagnosis.cause_kind == "upstream-ignored"


def test_a_cause_in_backward_only():
    def forward(self, x):
        rough = F.gelu(x, approximate="tanh")
        return rough + (F.gelu(x) - rough).detach()

    found = diagnosed(lambda model: patch(model.layers[0].mlp[1], forward=forward))
    assert found.cause_kind == "activation"
    assert found.cause.endswith("in backward only")


def test_plain_functions_have_causes():
    def reference(x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def cause(eps, approximate):
        def candidate(x):
            return F.gelu(F.rms_norm(x, [8], eps=eps), approximate=approximate)

        x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
        return parity.compare(reference, candidate, x).diagnosis.cause

    assert cause(2.5e-5, "tanh") == "epsilon is 2.5e-05, not 1e-06"
    assert cause(1e-6, "none").startswith("it uses the exact (erf) GELU")
    assert cause(1e-3, "none") is None


def test_a_causal_mask_anchored_in_the_other_corner():
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def candidate(q, k, v):
        visible = torch.ones(4, 7, dtype=torch.bool).tril(3)
        return F.scaled_dot_product_attention(q, k, v, visible)

    torch.manual_seed(0)
    args = [torch.randn(1, 2, length, 8) for length in (4, 7, 7)]
    found = parity.compare(reference, candidate, args).diagnosis
    assert found.cause == "the causal mask is anchored bottom right"


def test_causes_reach_inside_torchs_multi_head_attention():
    class Attend(nn.Module):
        def __init__(self, masked):
            super().__init__()
            torch.manual_seed(0)
            self.masked, self.attention = masked, nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            hidden = future(x @ x.mT) if self.masked else None
            return self.attention(x, x, x, attn_mask=hidden)[0]

    found = parity.compare(Attend(True), Attend(False), torch.randn(2, 5, 8)).diagnosis
    assert found.cause_kind == "causal-mask"


@pytest.mark.parametrize(
    "spoil",
    [
        # Each is close to a known cause, and is none.
        attention(scores=lambda s, q, k: Attention.scores(s, q, k) * torch.linspace(1, 1.2, 10)),
        norm(lambda s, x: F.layer_norm(x, [16], s.weight, s.bias, 1e-3) * 1.0001),
        linear(lambda s, x: x @ s.weight.T + s.bias.flip(0)),
    ],
)
def test_a_near_miss_is_not_reported(spoil):
    assert diagnosed(spoil).cause is None


def test_a_cause_that_leaves_another_fault_is_only_a_note():
    def spoil(model):
        model.layers[0].norm1.eps = 1e-3
        tanh_gelu(model)

    found = diagnosed(spoil)
    assert (found.module, found.cause) == ("layers.0.norm1", None)
    assert "Also wrong on their own: layers.1.mlp.1." in found.notes
    assert any("closes if epsilon is 0.001" in note for note in found.notes)


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 999), st.integers(-14, 2), st.floats(-1, 1))
def test_a_fitted_value_is_rounded_back_to_the_plain_one(digits, exponent, noise):
    value = float(f"{digits}e{exponent}")
    assert plainest(value * (1 + 1e-6 * noise), 2e-6 * value) == value


def test_a_narrow_accumulator_that_the_reference_lacks_is_confirmed_on_the_candidate():
    def candidate(x):
        total = torch.zeros(len(x), dtype=torch.bfloat16)
        for column in x.unbind(-1):
            total += column
        return total.to(x.dtype)

    x = torch.randn(16, 12, generator=torch.Generator().manual_seed(0))
    found = parity.compare(lambda x: x.sum(-1), candidate, x, checks="forward").diagnosis
    assert found.cause == "it rounds an intermediate to bfloat16, and passes without that"
