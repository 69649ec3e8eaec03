import pytest
import torch

import parity
from parity.core.errors import SpecError
from tests.engine.candidates.specs import statuses, subject
from tests.engine.hf.specs import case_of, model_of, tiny

pytestmark = pytest.mark.long

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.parametrize("name", ["export", "onnx"])
def test_one_export_meets_other_shapes_masks_and_weights(name, monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: exports.append(1) or export(*a, **k)
    )
    probes = ["moved-weights", "padding", "lengths"]
    case = case_of(tiny("bert", ONE_LAYER, candidate=name, probes=probes))
    assert case.verdict == "pass", case.summary
    assert statuses(case) == dict.fromkeys(probes, "pass")
    # `export` has a float64 one too.
    assert len(exports) == {"export": 2, "onnx": 1}[name]
    assert any(row.kind == "param_grad" for row in case.tensors) == (name == "export")
    assert any("Gradients went unchecked" in note for note in case.notes) == (name == "onnx")


@pytest.mark.parametrize("name", ["export", "onnx"])
def test_a_fault_in_the_exported_path_fails(name):
    assert case_of(subject("differs_when_exported", name, probes="none")).verdict == "fail"


def test_a_static_export_is_reported_as_refusing_other_lengths():
    candidate = {"name": "onnx", "dynamic": False, "exporter": "torchscript"}
    case = case_of(tiny("bert", ONE_LAYER, candidate=candidate, probes=["lengths"]))
    assert statuses(case) == {"lengths": "refused"}


def test_a_mask_where_the_export_had_none():
    candidate = {"name": "onnx", "exporter": "torchscript"}
    case = case_of({"model": "bert-attention", "candidate": candidate, "probes": ["padding"]})
    assert (case.verdict, statuses(case)) == ("pass", {"padding": "pass"})


def test_gradients_of_onnx_cannot_be_asked_for():
    with pytest.raises(SpecError, match="onnx has no backward pass"):
        parity.run(subject("stack", "onnx", checks=["forward", "backward"]))


def test_an_optimiser_that_fuses_nothing_proves_nothing():
    case = case_of(subject("relu_layer", {"name": "onnx", "optimize": True}, probes="none"))
    assert case.verdict == "inconclusive"


class Logits(torch.nn.Module):
    def __init__(self, model, *, masked=True):
        super().__init__()
        self.model, self.masked = model, masked

    def forward(self, input_ids, attention_mask, token_type_ids):
        mask = attention_mask if self.masked else None
        return self.model(input_ids, attention_mask=mask, token_type_ids=token_type_ids).logits


def export_by_hand(module, path):
    ids, names = torch.arange(24).view(2, 12), ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        module.eval(),
        (ids, torch.ones_like(ids), torch.zeros_like(ids)),
        path,
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        opset_version=17,
        dynamo=False,
    )
    return str(path)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    module = model_of(tiny("bert", {"initializer_range": 0.2})).module({})
    module.save_pretrained(folder)
    return module, {"model": "hf", "pretrained": str(folder), "diagnose": False}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("masked", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_users_file_meets_masks_that_it_was_not_exported_with(bert, tmp_path, masked, verdict):
    module, spec = bert
    file = export_by_hand(Logits(module, masked=masked), tmp_path / "bert.onnx")
    case = case_of({**spec, "candidate": {"name": "onnx", "file": file}})
    assert (case.verdict, statuses(case)["padding"]) == (verdict, verdict), case.summary


def test_a_file_that_is_no_graph(tmp_path):
    (tmp_path / "a.onnx").write_text("not a graph")
    case = case_of(subject("stack", {"name": "onnx", "file": str(tmp_path / "a.onnx")}))
    assert (case.verdict, case.error.traceback) == ("error", None)
    assert "cannot load the graph" in case.summary


@pytest.mark.filterwarnings("ignore")
def test_the_optimisers_attention_takes_any_padding_for_right_padding(bert, tmp_path):
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    module, spec = bert
    fused = optimize_model(export_by_hand(Logits(module), tmp_path / "bert.onnx"), "bert", 4, 64)
    ids = torch.arange(12)[None]
    feed = {"input_ids": ids, "attention_mask": (ids >= 4).long(), "token_type_ids": ids * 0}
    session = onnxruntime.InferenceSession(fused.model.SerializeToString())
    (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    if torch.allclose(torch.from_numpy(logits)[:, 4:], module(**feed).logits[:, 4:], atol=1e-3):
        pytest.skip("this ONNX Runtime's fused attention reads the whole mask")

    spec = {**spec, "candidate": {"name": "onnx", "optimize": True}, "inputs": {"padding": "right"}}
    case = case_of({**spec, "probes": ["padding"]})
    assert "onnxruntime::Attention" in case.candidate.kernels
    assert (case.verdict, case.probes[0].detail) == ("fail", "padding left")
