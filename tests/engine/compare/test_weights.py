import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import parity
from tests.engine.blocks import Fused, activations, block, twin


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16))


class Renamed(nn.Module):
    def __init__(self, source, factor=1.0):
        super().__init__()
        self.up, self.scale, _, self.down = copy.deepcopy(source)
        self.scale.bias.register_hook(lambda gradient: gradient * factor)

    def forward(self, x):
        return self.down(functional.gelu(self.scale(self.up(x))))


def test_other_weights_under_the_same_names_are_not_a_numerical_fault(compare):
    report = compare(block(seed=0), block(seed=1), activations())
    assert report.verdict == "inconclusive"
    assert "start from different weights (query.weight" in report.summary


def test_weights_that_were_loaded_into_the_wrong_places_are_a_fault(compare):
    swapped = block()
    swapped.query, swapped.key = swapped.key, swapped.query
    assert compare(block(), swapped, activations()).verdict == "fail"


def test_a_square_weight_stored_transposed_under_its_own_name_is_paired(compare):
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    reference, port = nn.Linear(16, 16), Transposed(16, 16)
    port.load_state_dict({"weight": reference.weight.T, "bias": reference.bias})
    case = compare(reference, port, activations()).cases[0]
    assert (case.verdict, case.coverage.compared) == ("pass", 4)


def test_renamed_weights_are_paired_by_value_ones_and_zeros_too(compare):
    case = compare(mlp(), Renamed(mlp()), activations()).cases[0]
    assert (case.verdict, case.coverage.unchecked) == ("pass", {})
    wrong = compare(mlp(), Renamed(mlp(), 1.01), activations()).cases[0]
    assert [row.name for row in wrong.failures] == ["1.bias"]


def test_a_stated_map_loads_a_port_that_has_its_own_weights(compare):
    names = ("query", "key", "value")
    weights = {
        "packed": {"concat": [f"{name}.weight" for name in names], "transpose": True, "dim": 1},
        "packed_bias": [f"{name}.bias" for name in names],
    }
    port = Fused(block(seed=5))
    case = compare(block(), port, activations(), weights=weights).cases[0]
    assert (case.verdict, case.coverage.unchecked) == ("pass", {})
    assert torch.equal(port.packed, Fused(block(seed=5)).packed)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"packed": "query.wieght"}, "Did you mean 'query.weight'"),
        ({"pakced": "query.weight"}, "Did you mean 'packed'"),
        ({"packed": ["query.weight", "key.weight", "value.weight"]}, "Check transpose and dim"),
    ],
)
def test_a_wrong_map_is_refused(compare, weights, message):
    with pytest.raises(parity.SpecError, match=message):
        compare(block(), Fused(block()), activations(), weights=weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "pass"), (0.3, "fail")])
def test_the_rounding_of_folded_weights_is_no_fault_and_a_wrong_fold_is(
    compare, dtype, epsilon, verdict
):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    reference(torch.randn(8, 3, 8, 8))
    nn.init.normal_(reference[1].weight, 1, 0.2)
    reference.eval().to(dtype)
    norm = copy.deepcopy(reference[1])
    norm.eps = epsilon
    folded = nn.utils.fuse_conv_bn_eval(reference[0], norm)
    case = compare(reference, folded, torch.randn(2, 3, 8, 8).to(dtype)).cases[0]
    assert case.verdict == verdict, case.summary
    assert "0.weight" in case.coverage.unchecked


def test_a_scale_folded_under_the_same_name_passes(compare):
    class Scaled(nn.Linear):
        factor = 0.3

        def forward(self, x):
            return super().forward(x) * self.factor

    reference = Scaled(16, 16).bfloat16()
    nn.init.zeros_(reference.bias)
    folded = copy.deepcopy(reference)
    folded.factor = 1
    folded.weight.data *= 0.3
    assert compare(reference, folded, activations().bfloat16()).verdict == "pass"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.randn(3))
        self.frozen = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens) + self.frozen)


def test_tied_unused_and_frozen_parameters(compare):
    reference, tokens = Tied(), torch.randint(20, (2, 6))
    case = compare(reference, twin(copy.deepcopy(reference)), tokens).cases[0]
    assert case.verdict == "pass"
    assert [row.name for row in case.tensors] == ["output", "embed.weight"]
    untied = copy.deepcopy(reference)
    untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
    assert "tied in the reference" in compare(reference, untied, tokens).summary


def test_a_function_that_closes_over_weights_has_its_gradients_compared(compare):
    layer = nn.Linear(16, 16)
    case = compare(layer, lambda x: x @ layer.weight.T + layer.bias, activations()).cases[0]
    assert [row.name for row in case.tensors] == ["output", "input", "weight", "bias"]
    wrong = compare(layer, lambda x: x @ layer.weight.T + layer.bias.detach(), activations())
    assert [row.name for row in wrong.cases[0].failures] == ["bias"]


def test_a_patched_forward_runs_on_the_copy(compare):
    reference = block()
    patched = copy.deepcopy(reference)
    original = patched.norm.forward
    patched.norm.forward = lambda x: original(x) + 0
    case = compare(reference, patched, activations(), dtype="bfloat16").cases[0]
    assert (case.verdict, case.coverage.unchecked) == ("pass", {})


def test_weights_that_cannot_be_seen_are_never_moved_on_one_side_only(compare):
    reference = block()
    hidden = copy.deepcopy(reference)

    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = copy.deepcopy(reference)

        def forward(self, x):
            return hidden(x)

    for checks in (["forward"], None):
        case = compare(reference, Opaque(), activations(), checks=checks).cases[0]
        assert case.verdict == "pass", case.summary
        assert {p.name: p.status for p in case.probes}["moved-weights"] == "not_applicable"
    assert all(parameter.grad is None for parameter in hidden.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_and_checkpointing_pass(compare):
    reference = mlp()
    assert compare(reference, torch.jit.script(mlp()), activations()).verdict == "pass"
    for reentrant in (True, False):

        def recomputed(x, reentrant=reentrant):
            return torch.utils.checkpoint.checkpoint(reference, x, use_reentrant=reentrant)

        case = compare(reference, recomputed, activations()).cases[0]
        assert (case.verdict, case.coverage.unchecked) == ("pass", {}), case.summary


@pytest.mark.parametrize(("affine", "verdict"), [(True, "pass"), (False, "inconclusive")])
def test_a_norm_that_may_ignore_its_untrained_weights_is_no_pass(compare, affine, verdict):
    class Fused(nn.LayerNorm):
        def forward(self, x):
            weights = (self.weight, self.bias) if affine else ()
            return nn.functional.layer_norm(x, self.normalized_shape, *weights)

    options = {"checks": "forward", "probes": "auto", "effort": "quick"}
    assert compare(nn.LayerNorm(16), Fused(16), torch.randn(4, 16), **options).verdict == verdict
