"""For each probe, a fault that passes as given and that this probe catches."""

import pytest
import torch
from torch.nn import functional

import parity
from parity.core.registry import PROBES
from tests.engine.blocks import (
    Block,
    Fused,
    OnlyBfloat16,
    activations,
    block,
    padding,
    scale_gradient,
    twin,
    variant,
)


def failing_probes(report):
    return [probe.name for probe in report.cases[0].probes if probe.status == "fail"][:1]


def attention(scores):
    def attend(self, q, k, v, visible):
        return scores(q @ k.mT * q.shape[-1] ** -0.5, visible) @ v

    return {"attend": attend}


def hidden(scores, visible):
    return scores.masked_fill(~visible, -torch.inf)


def naive_softmax(scores, visible):
    weights = hidden(scores, visible).exp()
    return weights / weights.sum(-1, keepdim=True)


def ignores_strides(self, x, mask=None):
    dense = torch.empty(x.shape).stride()
    return Block.forward(self, x.as_strided(x.shape, dense), mask)


def after_norm(change):
    return {"forward": lambda self, x, mask=None: change(self, Block.forward(self, x, mask))}


FAULTS = {
    "moved-weights": after_norm(lambda self, y: y + self.norm.bias.detach()),
    "small-inputs": {"project": lambda self, x: Block.project(self, x * (x.abs().amax() > 0.1))},
    "strided": {"forward": ignores_strides},
    "sharp-attention": attention(lambda s, visible: hidden(s.clamp(-5, 5), visible).softmax(-1)),
    "large-inputs": {"project": lambda self, x: Block.project(self, x.clamp(-10, 10))},
    "large-weights": {
        "attend": lambda self, q, k, v, m: Block.attend(self, q, k, v.clamp(-3, 3), m)
    },
    "extreme-attention": attention(naive_softmax),
}


@pytest.mark.parametrize("probe", FAULTS)
def test_a_probe_catches_what_the_case_as_given_hides(compare, probe):
    reference = block()
    candidate, args = variant(reference, **FAULTS[probe]), (activations(), padding())
    assert compare(reference, candidate, args, probes="none").verdict == "pass"
    report = compare(reference, candidate, args, probes=[probe])
    assert failing_probes(report) == [probe]
    assert report.cases[0].failures[0].probe == probe
    assert compare(reference, candidate, args).verdict == "fail"


PORTS = """
import torch

def wrap(change):
    return lambda module: lambda q, k, v, *a, **options: change(module, q, k, v, *a, **options)

long = wrap(lambda m, q, k, v, *a, **o: m(q, k, v, *a, **o) * (1.01 if q.shape[-2] > 128 else 1))

def unmasked(module):
    return lambda x, attention_mask=None, **options: module(x, **options)

def binary(module):
    def call(x, attention_mask=None, **options):
        if attention_mask is not None:
            attention_mask = attention_mask * (attention_mask < -100)
        return module(x, attention_mask=attention_mask, **options)
    return call

def finite(module):
    def call(x, attention_mask=None, **options):
        mask = None if attention_mask is None else attention_mask.clamp(min=-10000)
        return module(x, attention_mask=mask, **options)
    return call
"""


@pytest.mark.parametrize(
    ("probe", "function", "spec"),
    [
        ("lengths", "long", {"model": "sdpa", "inputs": {"seq_len": 8}}),
        ("padding", "unmasked", {"model": "bert-attention", "inputs": {"padding": "none"}}),
        ("variations", "binary", {"model": "bert-attention"}),
        ("saturated-attention", "finite", {"model": "bert-attention"}),
    ],
)
def test_a_probe_of_a_known_model_catches_what_its_case_hides(tmp_path, probe, function, spec):
    (tmp_path / "ports.py").write_text(PORTS)
    spec = {**spec, "candidate": f"{tmp_path}/ports.py:{function}", "diagnose": False}
    assert parity.run({**spec, "probes": "none"}).verdict == "pass"
    assert failing_probes(parity.run(spec)) == [probe]


def test_a_fault_in_the_gradient_of_a_loss_is_not_drowned_by_the_logits(compare):
    def reference(x, factor=1):
        return x.tanh(), scale_gradient(x.square().mean(), factor)

    wrong, x = OnlyBfloat16(lambda x: reference(x, 2)), activations(16, 64).bfloat16()
    assert compare(reference, wrong, x, probes="none").verdict == "pass"
    assert failing_probes(compare(reference, wrong, x)) == ["small-outputs"]


def test_an_unknown_module_gets_other_lengths(compare):
    reference = block()
    wrong = variant(reference, **after_norm(lambda self, y: y * (1.01 if y.shape[1] > 64 else 1)))
    args = activations()
    assert compare(reference, wrong, args, probes="none").verdict == "pass"
    assert failing_probes(compare(reference, wrong, args)) == ["lengths"]
    assert compare(reference, Fused(reference), args).verdict == "pass"


def test_values_frozen_at_tracing_fail_on_fresh_inputs(compare):
    x = activations()
    signs = x > 0
    assert compare(torch.relu, lambda x: x * signs, x, probes="none").verdict == "pass"
    assert "fresh-inputs" in failing_probes(compare(torch.relu, lambda x: x * signs, x))


def test_attention_is_found_under_unfamiliar_names(compare):
    class Odd(torch.nn.Module):
        cap = None

        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (torch.nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            scores = self.a(x) @ self.b(x).mT / 8
            return scores.clamp(-5, self.cap).softmax(-1) @ self.c(x)

    reference = Odd()
    report = compare(
        reference, variant(reference, cap=5), activations(), probes=["sharp-attention"]
    )
    assert failing_probes(report) == ["sharp-attention"]


@pytest.mark.parametrize(
    ("probe", "leak"),
    [
        ("causality", lambda x, mask: x.roll(-1, 1) * mask.roll(-1, 1)[..., None]),
        ("batch-independence", lambda x, mask: (x * mask[..., None]).flip(0)),
        ("padding-independence", lambda x, mask: (x * ~mask[..., None]).roll(-4, 1)),
    ],
)
def test_a_faint_leak_in_a_black_box_is_named(compare, probe, leak):
    reference = block(causal=True)
    leaky = OnlyBfloat16(lambda x, mask: reference(x, mask) + 0.02 * leak(x, mask).detach())
    args, options = (activations(), padding()), {"dtype": "bfloat16"}
    assert failing_probes(compare(reference, leaky, args, probes=[probe], **options)) == [probe]


def test_a_candidate_that_changes_its_input_fails(compare):
    assert "changes its input x" in compare(lambda x: x.relu(), torch.relu_, activations()).summary
    assert compare(torch.relu_, twin(torch.relu_), activations()).verdict == "pass"


@pytest.mark.parametrize("key", [lambda x: x.shape, id])
def test_a_stale_result_is_named(compare, key):
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = {}

        def forward(self, x):
            return self.cache.setdefault(key(x), (x, x.tanh()))[1]

    assert (
        "stale result" in compare(torch.tanh, Cached(), activations(), checks=["forward"]).summary
    )


def test_a_candidate_that_is_not_repeatable_is_named(compare):
    class Drifting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.tanh() + (0.01 if self.calls > 2 else 0)

    for candidate in (Drifting(), lambda x: x.tanh() + 0.01 * torch.randn_like(x)):
        assert "not repeatable" in compare(torch.tanh, candidate, activations()).summary


def test_probes_keep_an_unknown_modules_inputs_valid(compare):
    def reference(logits, targets, weights):
        return -(targets * logits.log_softmax(-1)).sum(-1) * weights.sqrt()

    def fused(logits, targets, weights):
        # True only of targets that sum to one.
        return (logits.logsumexp(-1) - (targets * logits).sum(-1)) * weights.sqrt()

    targets = functional.one_hot(torch.randint(16, (2, 12)), 16) * 0.5 + 1 / 32
    report = compare(reference, fused, (activations(), targets, torch.rand(2, 12) + 0.1))
    assert report.verdict == "pass", report.summary


def test_the_report_lists_every_probe_and_why_some_did_not_apply(compare):
    reference = block()
    probes = compare(reference, Fused(reference), activations()).cases[0].probes
    assert [probe.name for probe in probes] == list(PROBES)
    assert all(probe.detail for probe in probes)
    assert {p.name: p.status for p in probes}["half-range"] == "not_applicable"


def test_a_candidate_that_raises_on_a_probe_is_said_to(compare):
    report = compare(torch.tanh, lambda x: x.view(-1).tanh().view(x.shape), activations())
    assert report.verdict == "pass"
    assert "other memory layouts, which it refused" in report.summary


def shifted_softmax(x):
    weights = torch.exp2((x - x.amax(-1, keepdim=True)) * 1.4426950408889634)
    return weights / weights.sum(-1, keepdim=True)


def in_float32(function):
    return lambda x: function(x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("reference", "sound", "naive"),
    [
        (lambda x: x.softmax(-1), shifted_softmax, lambda x: x.exp() / x.exp().sum(-1, True)),
        (
            lambda x: x.log_softmax(-1),
            lambda x: x - x.logsumexp(-1, True),
            lambda x: x.softmax(-1).log(),
        ),
        (functional.softplus, lambda x: x.logaddexp(x * 0), lambda x: x.exp().log1p()),
    ],
    ids=["softmax", "log_softmax", "softplus"],
)
def test_exp_without_its_shift_fails_outside_attention_too(compare, dtype, reference, sound, naive):
    x = activations()[0]
    assert compare(reference, in_float32(sound), x, dtype=dtype).verdict == "pass"
    report = compare(reference, in_float32(naive), x, dtype=dtype, probes=["exp-range"])
    assert failing_probes(report) == ["exp-range"]


def test_the_logits_behind_a_norm_are_enlarged_through_the_head(compare):
    class Classifier(torch.nn.Sequential):
        def forward(self, x):
            return self.loss(super().forward(x))

        def loss(self, logits):
            return logits.logsumexp(-1) - logits[..., 0]

    reference = Classifier(torch.nn.LayerNorm(16), torch.nn.Linear(16, 10))
    naive = variant(reference, loss=lambda self, z: z.exp().sum(-1).log() - z[..., 0])
    assert failing_probes(compare(reference, naive, activations())) == ["exp-range"]
