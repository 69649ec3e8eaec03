import pytest
import torch

from tests.engine.hf.specs import SUBJECTS, attention, case_of, model_of, tiny

pytestmark = pytest.mark.long


def test_llama_passes_every_probe():
    case = case_of(tiny("llama"))
    assert (case.verdict, case.coverage.logic) == ("pass", True), case.summary
    assert {row.kind for row in case.tensors} == {"output", "param_grad"}
    passed = {probe.name for probe in case.probes if probe.status == "pass"}
    assert {"padding", "lengths", "variations", "sharp-attention", "causality"} <= passed


@pytest.mark.parametrize(
    ("model_type", "task", "padding", "output"),
    [
        ("mixtral", None, "left", "logits"),
        ("bert", None, "holes", "logits"),
        ("bert", "base", "left", "pooler_output"),
        ("qwen2", "sequence-classification", "right", "logits"),
        ("distilbert", "question-answering", "right", "start_logits"),
        ("t5", None, "left", "encoder_last_hidden_state"),
        ("vit", None, "none", "logits"),
        ("data2vec-vision", None, "none", "logits"),
        ("clip", None, "right", "logits_per_image"),
        ("wav2vec2", None, "right", "last_hidden_state"),
        ("whisper", None, "none", "logits"),
    ],
)
def test_each_kind_of_model_passes_against_sdpa(model_type, task, padding, output):
    case = case_of(tiny(model_type, {"task": task}, inputs={"padding": padding}, probes="none"))
    assert case.verdict == "pass", case.summary
    assert output in {row.name for row in case.tensors}


def test_the_other_checks_apply():
    case = case_of(tiny("llama", checks=[{"training": {"steps": 2}}, "memory"], probes="none"))
    assert case.verdict == "pass", case.summary
    assert case.training and case.memory


@pytest.mark.parametrize(
    ("model_type", "function", "verdict"),
    [
        ("mistral", "attention", "pass"),
        ("mistral", "tiled_groups", "fail"),
        ("mistral", "no_window", "fail"),
        ("llama", "no_window", "pass"),
    ],
)
def test_an_attention_function_meets_groups_and_windows(model_type, function, verdict):
    spec = tiny(model_type, candidate=attention(function), inputs={"padding": "left"})
    case = case_of({**spec, "probes": "none"})
    assert case.verdict == verdict, case.summary


def test_a_candidate_may_return_logits_alone():
    spec = tiny("gpt2", candidate=f"{SUBJECTS}:logits_alone", probes="none")
    assert case_of({**spec, "inputs": {"labels": "none"}}).verdict == "pass"
    assert "loss is missing" in case_of(spec).summary


@pytest.mark.parametrize(
    ("model_type", "candidate", "message"),
    [
        ("bloom", "sdpa", "BloomForCausalLM does not support sdpa"),
        ("mamba", "flex_attention", "does not support flex_attention"),
        ("bloom", attention("attention"), "does not take an attention function"),
        ("llama", "flash_attention_2", "flash_attention_2"),
    ],
)
def test_a_refused_implementation_is_an_error_that_says_so(model_type, candidate, message):
    case = case_of(tiny(model_type, candidate=candidate))
    assert case.verdict == "error"
    assert message in case.summary
    assert case.error.traceback is None


def test_eager_overflowing_in_float16_is_not_blamed_on_sdpa(tmp_path):
    model = model_of(tiny("qwen2"))
    module = model.module({})
    for name, bias in module.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            torch.nn.init.constant_(bias, 120)
    module.save_pretrained(tmp_path)
    if module.half()(torch.arange(12)[None]).logits.isfinite().all():
        pytest.skip("this transformers' eager attention no longer overflows")

    case = case_of({"model": "hf", "pretrained": str(tmp_path), "dtype": "float16"})
    assert case.verdict != "fail", case.summary
    assert any("the reference is the side at fault" in note for note in case.notes)


def test_pretrained_weights_pass_on_text():
    spec = {"model": "hf", "pretrained": "sentence-transformers/all-MiniLM-L6-v2"}
    texts = ["Is it the same model?", "It is."]
    case = case_of({**spec, "inputs": {"text": texts}, "checks": ["forward"], "probes": "none"})
    assert case.verdict == "pass", case.summary
    assert any(row.left_out for row in case.tensors)
