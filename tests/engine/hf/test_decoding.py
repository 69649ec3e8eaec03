import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.hf.specs import SUBJECTS, attention, case_of, model_of, tiny


def decoding(model_type, config=None, **keys):
    return tiny(model_type, config, **{"candidate": "eager", "checks": ["decode"], **keys})


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", "float32"), ("mistral", "bfloat16"), ("t5", "float32"), ("roberta", "float32")],
)
def test_a_sound_cache_passes(model_type, dtype):
    config = {"task": "causal-lm"} if model_type == "roberta" else {}
    case = case_of(decoding(model_type, config, dtype=dtype))
    assert case.verdict == "pass", case.summary


def test_the_cache_is_passed_under_the_name_that_the_model_reads():
    """RWKV calls it `state`, and takes any other name without a word."""
    model = model_of(decoding("rwkv"))
    ids, module = torch.arange(8)[None], model.module({}).eval()
    state = module(ids[:, :7], use_cache=True).state
    swallowed = module(ids[:, 7:], past_key_values=state).logits[0, 0]
    assert not torch.allclose(swallowed, module(ids).logits[0, 7], atol=1e-4)
    assert case_of(decoding("rwkv", inputs={"batch": 1}, probes="none")).verdict == "pass"


@pytest.mark.parametrize("candidate", [attention("top_left"), f"{SUBJECTS}:forgets_its_cache"])
def test_a_fault_that_only_decoding_shows(candidate):
    spec = decoding("llama", candidate=candidate, probes="none")
    assert case_of({**spec, "checks": ["forward"]}).verdict == "pass"
    assert case_of(spec).verdict == "fail"


def test_mamba2_takes_right_padding_into_its_state():
    model = model_of(decoding("mamba2"))
    ids, module = torch.arange(1, 13)[None], model.module({}).eval()
    name = model._decoder._cache
    mask = (torch.arange(12) < 8).long()[None]
    cache = module(ids, attention_mask=mask, use_cache=True)[name]
    stepped = module(ids[:, 8:9], use_cache=True, **{name: cache}).logits[0, 0]
    if torch.allclose(stepped, module(ids[:, :9]).logits[0, 8], atol=1e-5):
        pytest.skip("this transformers' Mamba2 skips padding")

    for padding, verdict in (("right", "fail"), ("left", "pass"), ("none", "pass")):
        spec = decoding("mamba2", inputs={"padding": padding, "seq_len": 11}, probes="none")
        assert case_of(spec).verdict == verdict, padding


def test_a_model_without_attention_gets_a_mask_for_its_prompt_only():
    model = model_of(decoding("mamba", inputs={"padding": "left"}))
    module, example = model.module({}).eval(), model.decoding(model.example(model.case.inputs))
    with torch.no_grad():
        full = module(*example.args, **example.kwargs).logits
        stepped = model.decode(module, example, [13, 1, 1, 1])["logits"]
    torch.testing.assert_close(stepped[:, -3:], full[:, -3:])


@pytest.fixture(scope="module")
def llama():
    model = model_of(decoding("llama"))
    return model, model.module({}).eval()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    steps=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    padding=st.sampled_from(["none", "right", "left", "holes"]),
)
def test_any_steps_give_the_full_pass(llama, steps, padding):
    model, module = llama
    torch.manual_seed(sum(steps))
    inputs = model.vary({"batch": 3, "seq_len": sum(steps), "padding": padding})
    example = model.decoding(model.example(inputs))
    with torch.no_grad():
        full = example.select(module(*example.args, **example.kwargs))["logits"]
        stepped = model.decode(module, example, steps)["logits"]
    real = example.kwargs["attention_mask"].bool()
    torch.testing.assert_close(stepped[real], full[real])
