import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.sides.torch.observers import module_log
from tests.engine.diagnosis.models import (
    WIDTH,
    Attention,
    Decoder,
    Layer,
    diagnosed,
    float16_weights,
    patch,
    tanh_gelu,
)


def scale_gradient(x, factor=1.5):
    return x * factor - (x * factor - x).detach()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_deepest_module_is_named_and_those_after_it_only_inherit(dtype):
    found = diagnosed(tanh_gelu, dtype)
    assert (found.module, found.stage) == ("layers.1.mlp.1", "forward")
    chart = {each.name: each for each in found.modules}
    names = list(chart)
    assert names.index("layers.0") < names.index("layers.1.mlp.1") < names.index("head")
    assert chart["layers.0"].ratio < 1 < chart["head"].ratio
    assert [name for name, each in chart.items() if each.own_ratio > 1] == ["layers.1.mlp.1"]
    assert len(chart["head"].by_position) == 10


def test_code_between_children_is_put_down_to_their_parent():
    found = diagnosed(lambda m: patch(m.layers[0].attention, scores=lambda _, q, k: q @ k.mT))
    assert found.module == "layers.0.attention"


def test_a_fault_in_backward_alone():
    def spoil(model):
        patch(
            model.layers[0].norm2, forward=lambda s, x: nn.LayerNorm.forward(s, scale_gradient(x))
        )

    found = diagnosed(spoil)
    assert (found.module, found.stage) == ("layers.0.norm2", "backward")
    assert found.cause == "the gradient of its input is scaled by 1.5"


def test_a_detached_output_is_the_fault_of_the_module_and_not_of_its_caller():
    found = diagnosed(
        lambda m: m.layers[1].mlp.register_forward_hook(lambda _, args, out: out.detach())
    )
    assert (found.module, found.cause) == ("layers.1.mlp", "the gradient of its output is detached")


def test_a_fault_under_no_grad_alone():
    def forward(self, x):
        return F.linear(x, self.weight, self.bias if torch.is_grad_enabled() else None)

    found = diagnosed(lambda m: patch(m.layers[1].attention.value, forward=forward))
    assert (found.module, found.stage) == ("layers.1.attention.value", "no_grad")


def test_a_loss_of_precision_is_located_in_the_jobs_dtype():
    found = diagnosed(float16_weights)
    assert found.module == "layers.1.attention"
    assert found.cause == "it rounds the result of softmax to float16"


class FusedMLP(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.w1, self.b1, self.w2, self.b2 = mlp.parameters()

    def forward(self, hidden):
        hidden = F.gelu(F.linear(hidden, self.w1, self.b1), approximate="tanh")
        return F.linear(hidden, self.w2, self.b2)


def test_a_fused_module_is_named_by_its_boundary():
    found = diagnosed(lambda m: setattr(m.layers[1], "mlp", FusedMLP(m.layers[1].mlp)))
    assert found.module == "layers.1.mlp"
    assert "tanh approximation of GELU in layers.1.mlp.1" in found.cause


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return checkpoint(self.inner, *args, use_reentrant=False)


def test_wrappers_and_recomputation_do_not_hide_a_module():
    def spoil(model):
        model.layers[0].attention.out.weight.register_hook(lambda gradient: 2 * gradient)
        model.layers[0] = Wrapper(model.layers[0])
        return Wrapper(model)

    assert diagnosed(spoil).module == "layers.0.attention.out"


def test_renamed_modules_are_paired_by_their_weights():
    def forward(self, x, real):
        x = x + self.attention(self.norm1(x), real)
        return x + self.feed_forward(self.norm2(x))

    def spoil(model):
        tanh_gelu(model)
        for layer in model.layers:
            layer.feed_forward = layer._modules.pop("mlp")
            patch(layer, forward=forward)

    assert diagnosed(spoil).module == "layers.1.mlp.1"


def test_a_boundary_that_is_drawn_elsewhere_is_not_blamed():
    """The scale moves from the scores into the query layer, which is sound."""

    def spoil(model):
        for layer in model.layers:
            patch(layer.attention.query, forward=lambda s, x: nn.Linear.forward(s, x) / 2)
            patch(layer.attention, scores=lambda _, query, key: query @ key.mT)
        patch(model.layers[1].attention, mix=lambda s, *args: Attention.mix(s, *args) * 1.01)

    assert diagnosed(spoil).module == "layers.1.attention"


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.act, self.last = nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.shared(x)
        return self.last(self.shared(self.act(hidden)[:, :3]) + hidden[:, :3])


def twice(config, inputs):
    return Twice(), (torch.randn(2, 5, 8),)


def test_the_second_call_of_a_module():
    def forward(self, x):
        return nn.Linear.forward(self, x) * (1.01 if x.shape[1] == 3 else 1)

    found = diagnosed(lambda m: patch(m.shared, forward=forward), model=twice)
    assert (found.module, found.cause) == ("shared", "its output is scaled by 1.01")
    assert "shared first goes wrong in its call 2." in found.notes


def test_a_module_that_overwrites_what_its_caller_still_needs():
    found = diagnosed(lambda m: setattr(m.act, "inplace", True), model=twice)
    assert found.module == "act"
    assert "in place" in found.notes[0]


def test_sound_in_place_operations_do_not_mislead():
    def model(config, inputs):
        layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.ReLU(inplace=True)
        return nn.Sequential(*layers), (torch.randn(4, 8),)

    assert diagnosed(lambda m: setattr(m[2], "eps", 1e-3), model=model).module == "2"


def test_torchs_own_encoder_layer():
    torch.manual_seed(0)
    reference = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)
    candidate = copy.deepcopy(reference)
    candidate.norm2.eps = 1e-3
    found = parity.compare(reference, candidate, torch.randn(2, 5, WIDTH)).diagnosis
    assert (found.module, found.cause) == ("norm2", "epsilon is 0.001, not 1e-05")


def test_with_little_memory_only_the_nearest_modules_are_forced(monkeypatch):
    monkeypatch.setattr(module_log, "KEPT_BYTES", 40_000)
    found = diagnosed(tanh_gelu)
    assert found.module == "layers.1.mlp.1"
    assert found.cause_kind == "activation"
    assert {each.own_ratio is None for each in found.modules} == {True, False}


def test_large_tensors_are_sketched_and_one_wrong_element_still_shows():
    def model(config, inputs):
        return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4)), (
            torch.randn(300, 64),
        )

    def forward(self, x):
        return x.tanh() + 1e-2 * F.one_hot(torch.tensor(777), x.numel()).view(x.shape)

    assert diagnosed(lambda m: patch(m[1], forward=forward), model=model).module == "1"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_candidate_without_float64_is_read_through_its_rounding(dtype):
    def forward(self, x, real):
        if x.dtype == torch.float64:
            raise NotImplementedError("float64")
        return Layer.forward(self, x, real)

    def spoil(model):
        model.layers[1].norm1.eps = 1e-3
        patch(model.layers[0], forward=forward)

    found = diagnosed(spoil, dtype)
    assert (found.module, found.cause) == ("layers.1.norm1", "epsilon is 0.001, not 1e-05")


def test_a_fault_of_the_compiler_is_narrowed_by_back_end():
    def faulty(graph, inputs):
        return lambda *args: [out * 1.01 for out in graph(*args)]

    found = diagnosed(lambda m: torch.compile(m, backend=faulty), model=twice, checks="forward")
    assert found.module is None
    assert "uncompiled" in found.notes[0]
    assert "passes with the back ends eager and aot_eager" in found.notes[1]
    assert found.pattern == "a constant factor of 1.01"


def test_a_fault_inside_a_compiled_model_is_still_located():
    def spoil(model):
        patch(model.last, forward=lambda self, x: F.linear(x, self.weight))
        return torch.compile(model, backend="eager")

    found = diagnosed(spoil, model=twice, checks="forward")
    assert (found.module, found.cause) == ("last", "the bias last.bias is dropped")


def test_another_dropout_rate():
    def model(config, inputs):
        layers = nn.Dropout(0.1), nn.Linear(8, 8), nn.Dropout(0.1)
        return nn.Sequential(*layers), (torch.randn(4, 8),)

    assert diagnosed(lambda m: setattr(m[2], "p", 0.3), model=model, mode="train").module == "2"


def test_a_budget_gives_the_error_by_module_without_a_cause():
    def spoil(model):
        def forward(self, x):
            if x.dtype == torch.float64:
                raise NotImplementedError("float64")
            return nn.Linear.forward(self, (x * 4).round() / 4)

        patch(model.layers[1].mlp[2], forward=forward)

    found = diagnosed(spoil, tolerance={"min_snr_db": 60}, checks="forward")
    assert (found.module, found.cause) == ("layers.1.mlp.2", None)
    head = next(each for each in found.modules if each.name == "head")
    assert head.own_ratio == 0
    assert head.ratio == pytest.approx(head.relative / 1e-3, rel=0.02)


def test_running_statistics_that_are_updated_wrongly():
    def model(config, inputs):
        return nn.Sequential(nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8)), (torch.randn(6, 8),)

    found = diagnosed(lambda m: setattr(m[2], "momentum", 0.9), model=model, mode="train")
    assert found.module == "2"


@pytest.mark.parametrize("form", [lambda real: real.float(), lambda real: real.long()])
def test_a_mask_in_another_form_is_not_blamed(form):
    def spoil(model):
        tanh_gelu(model)
        patch(model, forward=lambda self, x, real: Decoder.forward(self, x, 2 * form(real)))
        for layer in model.layers:
            patch(layer, forward=lambda self, x, real: Layer.forward(self, x, real > 0))

    assert diagnosed(spoil).module == "layers.1.mlp.1"
