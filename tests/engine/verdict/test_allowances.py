"""An allowance covers its reason and no more: beside each, a real fault still fails."""

import copy

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache

import parity
from parity.comparison.from_spec import CaseGroup
from parity.comparison.trial import Trial
from parity.report.progress import Progress
from parity.spec.loading import checked_specs
from tests.engine.blocks import twin
from tests.engine.search.planted import randn, with_backward

FIXED = {"contract": {"shapes": "fixed"}}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verdicts(compare, reference, make, args, **options):
    """Of the sound candidate, and of the faulty one."""
    reports = [compare(reference, make(wrong), args, **options) for wrong in (False, True)]
    return [report.verdict for report in reports], [report.summary for report in reports]


def assert_told_apart(*arguments, **options):
    found, summaries = verdicts(*arguments, **options)
    assert found == ["pass", "fail"], summaries
    return summaries[1]


def takes(x, dtype):
    if x.dtype != dtype:
        raise TypeError(f"it is built for {dtype}")


class Experts(nn.Module):
    last_token = None

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 8), nn.Parameter(torch.randn(8, 32, 32) / 6)

    def forward(self, x):
        if self.last_token is None:
            scores = self.router(x)
        else:  # It rounds in another way, and so flips other near ties.
            takes(x, torch.bfloat16)
            scores = (x @ self.router.weight.T) + self.router.bias
        top, chosen = scores.softmax(-1).topk(2)
        gates = torch.zeros_like(scores).scatter(-1, chosen, top / top.sum(-1, keepdim=True))
        out = torch.einsum("te,td,edh->th", gates, x, self.experts)
        return out if self.last_token is None else torch.cat([out[:-1], out[-1:] * self.last_token])


@pytest.mark.parametrize("factor", [0, 0.8])
def test_a_near_tie_excuses_no_token_that_is_always_wrong(compare, factor):
    reference = Experts().bfloat16()

    def make(wrong):
        candidate = copy.deepcopy(reference)
        candidate.last_token = factor if wrong else 1
        return candidate

    args = randn(512, 32).bfloat16()
    assert "row 511" in assert_told_apart(compare, reference, make, args, **FIXED)


def test_one_large_float16_gradient_excuses_no_other(compare):
    def make(wrong):
        def backward(upstream, x, gain):
            takes(x, torch.float16)
            odd = wrong and len(x) % 2
            return upstream * gain * (1.5 if odd else 1), (upstream * x).sum(0)

        return with_backward(torch.mul, backward)

    args = (randn(64, 16) * 300).half(), randn(16, seed=1).half()
    assert_told_apart(compare, torch.mul, make, args, probes=["lengths"])


def test_a_backward_that_raises_hides_no_forward(compare):
    def backward(upstream, x):
        if x.shape[-1] % 16:
            raise ValueError("the width must be a multiple of 16")
        return upstream * 3

    def make(wrong):
        def forward(x):
            whole = x.shape[-1] // 16 * 16
            return torch.cat([x[:, :whole] * 3, x[:, whole:] * (0 if wrong else 3)], -1)

        return with_backward(forward, backward)

    assert_told_apart(compare, lambda x: x * 3, make, randn(8, 64))


def test_a_backward_that_raises_halfway_leaves_no_gradient_for_the_next_trial(compare):
    def backward(upstream, x):
        if len(x) % 4:
            raise ValueError("rows must come in fours")
        return upstream * (x > 0)

    class Kernel(nn.Module):
        def forward(self, x):
            return with_backward(torch.relu, backward)(x)

    reference = nn.Sequential(nn.ReLU(), nn.Linear(24, 24)).eval()
    report = compare(reference, nn.Sequential(Kernel(), reference[1]), randn(16, 24))
    assert report.verdict == "pass", report.summary


@pytest.mark.parametrize("extra", [(), (64, 32)])
def test_another_parameter_excuses_no_missing_gradient(compare, extra):
    class Scaled(nn.Linear):
        def forward(self, x):
            weight = self.weight.detach() if self.wrong else self.weight
            return F.linear(x, weight, self.bias) * self.scale.mean()

    reference = nn.Linear(32, 32)

    def make(wrong):
        candidate = copy.deepcopy(reference)
        candidate.__class__, candidate.wrong = Scaled, wrong
        candidate.scale = nn.Parameter(torch.ones(extra))
        return candidate

    assert "weight is missing" in assert_told_apart(compare, reference, make, randn(8, 32))


def test_a_contract_on_one_argument_excuses_no_reused_buffer(compare):
    def make(wrong):
        kept = {}

        def kernel(x, scratch):
            scratch.mul_(2)
            key = x.shape, x.dtype
            out = kept.setdefault(key, torch.empty_like(x)) if wrong else torch.empty_like(x)
            return torch.add(x, scratch, out=out)

        return kernel

    args = randn(8, 64), randn(8, 64, seed=1)
    options = {"contract": {"overwrites": ["scratch"]}, "checks": ["forward"]}
    summary = assert_told_apart(compare, lambda x, scratch: x + 2 * scratch, make, args, **options)
    assert "a later call overwrites" in summary


def test_ties_excuse_no_index_that_is_none_of_the_tied_ones(compare):
    def make(wrong):
        def kernel(x):
            values, indices = x.flip(-1).topk(2)
            indices = x.shape[-1] - 1 - indices
            if wrong:
                indices[:, 1] = x.argmin(-1).where(values[:, 0] == values[:, 1], indices[:, 1])
            return indices

        return kernel

    summary = assert_told_apart(compare, lambda x: x.topk(2).indices, make, randn(8, 64))
    assert "none of the tied ones" in summary


@pytest.mark.parametrize("rate_is_in_the_code", [False, True])
def test_dropout_excuses_no_other_part_of_the_training_path(compare, rate_is_in_the_code):
    class Kernel(nn.Module):
        def __init__(self, wrong):
            super().__init__()
            self.wrong, self.dropout_p, self.rescale = wrong, 0.2, 1 / 0.8

        def forward(self, x):
            if self.wrong and self.training:
                x = 1.01 * x - 0.01 * x.detach()
            if rate_is_in_the_code or not self.training:
                return F.dropout(x, 0.2, self.training)
            return x * (torch.rand_like(x) >= self.dropout_p) * self.rescale

    reference = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2))

    def make(wrong):
        return nn.Sequential(copy.deepcopy(reference[0]), Kernel(wrong))

    assert_told_apart(compare, reference, make, randn(8, 16), mode="train", probes="none")


def rms_norm(x, eps=1e-6):
    wide = x.float() if x.itemsize == 2 else x
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def test_a_right_fallback_says_nothing_of_the_kernel(compare):
    def make(wrong):
        return lambda x: rms_norm(x, (1e-5 if wrong else 1e-6) if x.itemsize == 2 else 1e-6)

    options = {"probes": ["small-inputs"], "checks": ["forward"]}
    assert_told_apart(compare, rms_norm, make, randn(8, 64).half(), **options)


@pytest.mark.parametrize(("factor", "logic"), [("1.0", True), ("1.0001 if half else 1.0", False)])
def test_logic_is_claimed_only_for_the_code_that_ran(compare, factor, logic):
    space = {"__name__": "kernels", "torch": torch, "numpy": numpy}
    exec(
        "def kernel(x):\n"
        "    half = x.dtype == torch.bfloat16\n"
        f"    return torch.from_numpy(numpy.tanh(x.double().numpy()) * ({factor})).to(x.dtype)",
        space,
    )
    args, options = randn(8, 64).bfloat16(), {"checks": ["forward"], "probes": "none"}
    coverage = compare(torch.tanh, space["kernel"], args, **options).cases[0].coverage
    assert (coverage.logic, coverage.sensitivity < 1e-5) == (logic, logic)


class Branch(nn.Linear):
    factor = None

    def forward(self, x):
        if self.factor:
            takes(x, torch.bfloat16)
        return F.silu(super().forward(x)) * (self.factor or 1)


class Scaled(nn.Module):
    flat = False

    def __init__(self, gamma):
        super().__init__()
        self.branch, self.other, self.gamma = Branch(64, 64), nn.Linear(64, 64), gamma

    def forward(self, x):
        y = self.branch(x.flatten(0, 1)).view_as(x) if self.flat else self.branch(x)
        return self.other(x + self.gamma * y)


@pytest.mark.parametrize(
    ("gamma", "factor", "flat", "verdict"),
    [(1e-5, 1.3, False, "inconclusive"), (1e-5, 1.03, False, "fail"), (0.02, 1.03, True, "fail")],
)
def test_a_module_that_differs_never_passes(compare, gamma, factor, flat, verdict):
    reference = nn.Sequential(Scaled(gamma), Scaled(gamma)).bfloat16().requires_grad_(False)

    def make(wrong):
        candidate = copy.deepcopy(reference)
        candidate[0].branch.factor, candidate[0].flat = factor if wrong else 1, flat
        return candidate

    options = {"checks": ["forward"], "probes": "none"}
    found, summaries = verdicts(compare, reference, make, randn(2, 8, 64).bfloat16(), **options)
    assert found == ["pass", verdict] and "0.branch" in summaries[1], summaries


def test_a_table_of_sines_needs_no_gradient_whatever_it_is_called(compare):
    angles = torch.arange(8.0)[:, None] * 0.3 ** torch.arange(16.0)

    def rotate(x, a, b):
        return x * a + x.roll(1, -1) * b

    args = randn(8, 16), angles.cos(), angles.sin()
    report = compare(rotate, lambda x, a, b: rotate(x, a.detach(), b.detach()), args)
    assert (report.verdict, list(report.cases[0].coverage.unchecked)) == ("pass", ["a", "b"])


def in_a_dynamic_cache(keys):
    (cache := DynamicCache()).update(keys, keys * 2, 0)
    return cache


class KVCache:
    __slots__ = ("layers",)

    def __init__(self, keys):
        self.layers = [type("Layer", (), {})()]
        self.layers[0].keys = keys


@pytest.mark.parametrize("holder", [in_a_dynamic_cache, KVCache])
def test_the_tensors_in_a_returned_cache_are_compared(compare, holder):
    def make(wrong):
        return lambda x: (x + x, holder(x * (3.01 if wrong else 3)))

    args = randn(2, 2, 8, 16)
    summary = assert_told_apart(
        compare, lambda x: (x * 2, holder(x * 3)), make, args, probes="none"
    )
    assert "layers.0" in summary


def test_modules_given_in_train_mode_have_their_own_training_code_checked(compare):
    class Fused(nn.Linear):
        def forward(self, x):
            return super().forward(x.detach() if self.training and self.wrong else x)

    reference = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))

    def make(wrong):
        candidate = copy.deepcopy(reference)
        candidate[1].__class__, candidate[1].wrong = Fused, wrong
        return candidate

    assert "in train mode" in assert_told_apart(compare, reference, make, randn(4, 16))
    assert compare(reference, make(True), randn(4, 16), mode="eval").verdict == "pass"


def test_a_patch_that_changes_both_sides_proves_nothing(compare, monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x.relu())
    reference = nn.Sequential(nn.Linear(16, 16), nn.SiLU())
    for candidate in (reference, copy.deepcopy(reference)):
        report = compare(reference, candidate, randn(4, 16))
        assert report.verdict == "inconclusive" and "the very same code" in report.summary
    assert compare(reference, twin(reference), randn(4, 16)).verdict == "pass"


def test_a_case_has_the_same_verdict_alone_and_in_a_sweep(tmp_path):
    """The candidates take other sizes, and so get other trials."""
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def model(config, inputs):\n"
        "    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)), "
        "torch.randn(8, 16)\n"
    )
    (tmp_path / "kernels.py").write_text(
        "def blocks(model, size):\n"
        "    def check(module, args):\n"
        "        if len(args[0]) % size:\n"
        "            raise ValueError('rows must come in blocks')\n"
        "    model.register_forward_pre_hook(check)\n"
        "    return model\n"
        "def any_rows(model): return blocks(model, 1)\n"
        "def pairs(model): return blocks(model, 2)\n"
    )
    names = [f"{tmp_path}/kernels.py:{name}" for name in ("any_rows", "pairs")]
    spec = {"model": f"{tmp_path}/model.py:model", "diagnose": False}
    together = parity.run(spec | {"candidate": names}).cases
    alone = [parity.run(spec | {"candidate": name}).cases[0] for name in names]
    assert [(each.verdict, each.summary) for each in together] == [
        ("pass", each.summary) for each in alone
    ]


def test_runs_are_shared_by_what_a_trial_holds_and_not_by_its_label():
    [case] = checked_specs([{"model": "bert-attention"}]).cases
    pair = CaseGroup(case, Progress(), shared=True).pair(case)

    def runs(factor):
        example = pair.example.map(lambda _, t: t * factor if t.is_floating_point() else t)
        return pair.compare(Trial(example=example, probe="large", label="scaled")).reference

    assert runs(2) is runs(2) is not runs(3)


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_mask_that_absorbs_scores_in_float32_but_not_in_float64(factor):
    hidden = (torch.arange(64) == 1)[:, None]
    report = parity.compare(
        lambda x: x.masked_fill(hidden, -1e9).softmax(-1) * x,
        lambda x: (x + hidden * -1e9).softmax(-1) * x * factor,
        randn(64, 8),
        checks="forward",
        probes="none",
        diagnose=False,
    )
    assert report.verdict == ("pass" if factor == 1 else "fail")


class StretchedPositions(nn.Module):
    """As a dynamic rotary embedding does, it remembers the longest input so far."""

    def __init__(self, kernel=False, wrong=False):
        super().__init__()
        self.kernel, self.wrong, self.longest = kernel, wrong, 8

    def forward(self, x):
        if self.kernel and (x.shape[1] > 64 or x.dtype != torch.float32):
            raise ValueError("it takes up to 64 positions, in float32")
        self.longest = max(self.longest, x.shape[1])
        x = x.clamp(max=10) if self.wrong else x
        return x * (torch.arange(x.shape[1])[:, None] * 8 / self.longest).cos()


@pytest.mark.parametrize("wrong", [False, True])
def test_a_reference_that_remembers_a_call_which_the_candidate_refused(wrong):
    sides = StretchedPositions(), StretchedPositions(kernel=True, wrong=wrong)
    report = parity.compare(*sides, randn(2, 6, 8), mode="eval", diagnose=False)
    assert report.verdict == ("fail" if wrong else "pass"), report.summary
