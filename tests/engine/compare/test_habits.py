"""Ways that people really write models and ports, each of which once got the wrong verdict."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import parity
from tests.engine.blocks import activations, block, padding

PATCHES = """
import torch
from torch.nn import functional

def model(config, inputs):
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(4, 8)

def by_class(module):
    torch.nn.GELU.forward = lambda self, x: functional.gelu(x, approximate="tanh")
    return module

DONE = []

def once(module):
    if not DONE:
        DONE.append(original := functional.gelu)
        functional.gelu = lambda x, **options: original(x) * 1.001
    return module

def sound(module):
    torch.nn.GELU.forward = lambda self, x: x * torch.special.ndtr(x)
    return module
"""


def test_a_patch_to_a_class_or_a_library_holds_only_for_the_candidate(tmp_path):
    (path := tmp_path / "patches.py").write_text(PATCHES)
    before = nn.GELU.forward, functional.gelu
    candidates = [f"{path}:{name}" for name in ("by_class", "once", "sound", "once")]
    report = parity.run({"model": f"{path}:model", "candidate": candidates, "diagnose": False})
    assert [case.verdict for case in report.cases] == ["fail", "fail", "pass", "fail"]
    assert (nn.GELU.forward, functional.gelu) == before


@pytest.mark.parametrize(("slots", "verdict"), [([0], "pass"), ([1], "fail"), ([], "fail")])
def test_what_is_written_to_an_input_is_compared(compare, slots, verdict):
    def step(x, cache, slots=(0,)):
        for slot in slots:
            cache[:, slot] = x[:, 0].detach()
        return x.tanh()

    args = activations(), torch.zeros(2, 4, 16)
    assert compare(step, lambda x, cache: step(x, cache, slots), args).verdict == verdict


def test_a_reference_that_works_in_place_does_not_demand_it(compare):
    assert compare(torch.relu_, torch.relu, activations()).verdict == "pass"


def test_a_suffix_of_a_causal_model_is_not_padding_because_an_input_marks_it(compare):
    def reference(x, segment, factor=1):
        return x.cumsum(1).tanh() + segment[..., None] * factor

    args = activations(), (~padding()).long()
    assert compare(reference, lambda x, s: reference(x, s, 2), args).verdict == "fail"


def test_the_positions_of_a_mask_token_are_not_padding(compare):
    body = block()

    def reference(x, mask, factor=1):
        return body(x.where(mask[..., None], 0.5)) * torch.where(mask[..., None], 1, factor)

    args = activations(), padding()
    assert compare(reference, lambda x, m: reference(x, m, 2), args).verdict == "fail"


def test_pooled_features_are_not_taken_for_as_many_positions(compare):
    body, mask = block(), torch.arange(16) < torch.tensor([[16], [12]])

    def reference(x, mask, kept=1):
        hidden = body(x, mask)
        return hidden, hidden[:, 0] * kept

    args = activations(2, 16), mask
    assert compare(reference, lambda x, m: reference(x, m, m), args).verdict == "fail"


def test_a_weight_that_the_candidate_does_not_hold_at_all_is_a_missing_gradient(compare):
    report = compare(nn.LayerNorm(16), lambda x: functional.layer_norm(x, (16,)), activations())
    assert {row.name for row in report.cases[0].failures} == {"weight", "bias"}


def test_a_norm_weight_of_ones_may_have_been_folded_into_the_next_matrix(compare):
    reference = nn.Sequential(nn.RMSNorm(16, eps=1e-6), nn.Linear(16, 8))
    folded = nn.Sequential(nn.RMSNorm(16, 1e-6, elementwise_affine=False), reference[1])
    case = compare(reference, folded, activations()).cases[0]
    assert (case.verdict, list(case.coverage.unchecked)) == ("inconclusive", ["0.weight"])
    assert "give the reference trained or random values" in case.summary


def test_one_folded_weight_does_not_excuse_another_that_is_detached(compare):
    reference = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 8, bias=False))
    first, folded = reference[0].weight, nn.Parameter(reference[1].weight.detach() * 4)
    report = compare(reference, lambda x: x @ first.detach().T @ folded.T / 4, activations())
    assert [row.name for row in report.cases[0].failures] == ["0.weight"]


def test_a_renamed_norm_that_ignores_its_running_statistics_fails(compare):
    reference, norm = nn.Sequential(nn.BatchNorm1d(12)), nn.BatchNorm1d(12)

    def candidate(x):
        return x / (1 + norm.eps) ** 0.5 * norm.weight[:, None] + norm.bias[:, None]

    assert compare(reference, candidate, activations()).verdict == "fail"


def test_one_tensor_as_query_key_and_value_does_not_hide_a_swap(compare):
    def attention(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    x = activations()
    assert compare(attention, lambda q, k, v: attention(k, q, v), (x, x, x)).verdict == "fail"


def test_an_input_that_gets_no_gradient_is_listed(compare):
    def detached(x, y):
        return x * y.detach()

    assert compare(torch.mul, detached, (activations(), activations() * 1000)).verdict == "fail"
    case = compare(torch.mul, detached, (activations(), activations().softmax(-1))).cases[0]
    assert list(case.coverage.unchecked) == ["args.1"]


def test_a_half_precision_port_may_keep_its_norm_in_float32(compare):
    reference = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    nn.init.normal_(reference[1].weight)
    linear, norm = copy.deepcopy(reference[0]).bfloat16(), copy.deepcopy(reference[1])
    report = compare(reference, lambda x: norm(linear(x).float()).to(x.dtype), activations())
    assert report.verdict == "pass", report.summary


def test_a_pruned_module_matches_its_baked_form(compare):
    def pruned():
        torch.manual_seed(0)
        return prune.l1_unstructured(nn.Linear(16, 16), "weight", 0.5)

    report = compare(pruned(), prune.remove(pruned(), "weight"), activations())
    assert report.verdict == "pass", report.summary


def test_a_fold_that_rounds_away_in_bfloat16_is_no_fault_and_proves_nothing(compare):
    reference = nn.Sequential(nn.Conv1d(12, 8, 3), nn.BatchNorm1d(8)).eval().bfloat16()
    folded, x = nn.utils.fuse_conv_bn_eval(*reference), activations().bfloat16()
    assert compare(reference, folded, x, probes="none").verdict == "pass"
    assert compare(reference, folded, x).verdict == "inconclusive"


def test_a_norm_that_rebinds_its_running_statistics_passes_in_train_mode(compare):
    class ByHand(nn.BatchNorm1d):
        def forward(self, x):
            values = x.detach()
            self.running_mean = 0.9 * self.running_mean + 0.1 * values.mean((0, 2))
            self.running_var = 0.9 * self.running_var + 0.1 * values.var((0, 2))
            return functional.batch_norm(x, None, None, self.weight, self.bias, True)

    report = compare(nn.BatchNorm1d(12), ByHand(12), activations(), mode="train")
    assert report.verdict == "pass", report.summary


MODULES = {"norm": nn.BatchNorm1d(12)}


def normalise(x):
    return MODULES["norm"](x)


def test_a_module_behind_a_helper_or_a_plain_object_is_copied_too(compare):
    engine = types.SimpleNamespace(norm=MODULES["norm"])
    for candidate in (lambda x: normalise(x), lambda x: engine.norm(x)):
        assert compare(nn.BatchNorm1d(12), candidate, activations()).verdict == "pass"
    assert MODULES["norm"].num_batches_tracked == 0


def test_a_module_with_no_weights_yet_is_refused_with_the_cause(compare):
    with pytest.raises(parity.SpecError, match="initialised weights"):
        compare(nn.Linear(16, 4), nn.Linear(16, 4, device="meta"), activations())
