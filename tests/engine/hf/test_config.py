import json
from pathlib import Path

import pytest
import torch
import transformers

import parity
from parity.core.errors import SpecError
from parity.spec.cases import expand
from parity.spec.loading import parse_specs
from tests.engine.hf.specs import case_of, model_of, tiny


def config_of(spec):
    return model_of(spec).module({}).config


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[3].glob("examples/byo/*.yaml")))
def test_the_examples_are_valid_specs(path):
    assert expand(parse_specs(path.read_text()))


def test_tiny_keeps_features_live():
    mixtral = config_of(tiny("mixtral"))
    assert 1 < mixtral.num_key_value_heads < mixtral.num_attention_heads
    assert 1 < mixtral.num_experts_per_tok < mixtral.num_local_experts
    gemma = config_of(tiny("gemma3_text"))
    assert set(gemma.layer_types) == {"sliding_attention", "full_attention"}
    assert gemma.sliding_window < model_of(tiny("gemma3_text")).case.inputs.seq_len


def test_keys_written_by_hand_survive_tiny():
    given = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 3}
    config = config_of(tiny("gemma3_text", {**given, "rms_norm_eps": "1e-3"}))
    assert {key: getattr(config, key) for key in given} == given
    assert (config.head_dim, len(config.layer_types), config.rms_norm_eps) == (8, 3, 1e-3)
    assert config_of(tiny("gpt2", {"hidden_size": 24})).n_embd == 24


def test_a_pasted_config_is_shrunk_and_its_leftovers_are_reported():
    pasted = transformers.Qwen2Config(rms_norm_eps=0.01).to_dict() | {"use_mrope": False}
    model = model_of({"model": "hf", "config": {**pasted, "size": "tiny"}})
    config = model.module({}).config
    assert (config.hidden_size, config.rms_norm_eps) == (64, 0.01)
    assert "use_mrope" in model.notes[-1]


def test_older_spellings_and_infinities_arrive():
    config = config_of(tiny("llama", {"rope_theta": 123.0}))
    assert config.rope_parameters["rope_theta"] == 123.0
    limit = config_of(tiny("mamba2", {"time_step_limit": [0.5, float("inf")]})).time_step_limit
    assert list(limit) == [0.5, float("inf")]


def test_a_config_override_reaches_one_side():
    spec = tiny("llama", candidate={"name": "sdpa", "config": {"rope_theta": 500.0}}, probes="none")
    assert case_of(spec).verdict == "fail"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"model": "hf"}, "config.model_type: hf needs it"),
        (tiny("lama"), "Did you mean 'llama'"),
        (tiny("llama", {"hiden_size": 32}), "config.hiden_size: .* Did you mean 'hidden_size'"),
        (tiny("llama", {"hidden_size": 30, "num_attention_heads": 4}), "multiple of"),
        (tiny("llama", {"num_hidden_layers": 10**9}), "must be 0 to 1024"),
        (tiny("llama", {"task": "ctc"}), "Set config.task to one of: causal-lm"),
        (tiny("llama", {"vocab_size": 2**40}), "billion weights"),
        (tiny("gpt2", inputs={"seq_len": 300}), "the model takes 256"),
        (tiny("vit", inputs={"padding": "left"}), "inputs.padding: vit takes pixel_values"),
        (tiny("bert", checks=["decode"]), "decode needs a model that generates"),
        (tiny("openai-gpt", checks=["decode"]), "keeps no cache"),
        (tiny("timm_wrapper"), "No model type named"),
    ],
)
def test_a_bad_spec_names_the_cause(spec, message):
    with pytest.raises(SpecError, match=message):
        parity.run(spec)


@pytest.mark.parametrize(
    "key",
    [
        "auto_map",
        "trust_remote_code",
        "attn_implementation",
        "_attn_implementation_internal",
        "experts_implementation",
        "transformers_weights",
        "backbone",
    ],
)
def test_a_config_cannot_choose_code(key):
    with pytest.raises(SpecError, match="would choose the code"):
        model_of(tiny("llama", {key: "some/kernel"}))
    with pytest.raises(SpecError, match="would choose the code"):
        model_of(tiny("gemma3", {"text_config": {key: "some/kernel"}}))


def test_a_checkpoint_gives_its_weights_and_none_of_its_code(tmp_path):
    saved = model_of(tiny("bert", {"task": "token-classification", "num_labels": 5})).module({})
    saved.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    stored = json.loads((tmp_path / "config.json").read_text())
    stored |= {
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
        "attn_implementation": "some/kernel",
        "transformers_weights": "other.bin",
    }
    (tmp_path / "config.json").write_text(json.dumps(stored))

    loaded = model_of({"model": "hf", "pretrained": str(tmp_path)}).module({})
    assert type(loaded) is type(saved)
    assert torch.equal(loaded.classifier.weight, saved.classifier.weight)
    assert loaded.config._attn_implementation == "eager"
    assert not (tmp_path / "ran").exists()


def test_sixteen_bits_are_as_transformers_loads_them(tmp_path):
    for model_type in ("llama", "t5"):
        model = model_of(tiny(model_type))
        module = model.module({})
        module.save_pretrained(tmp_path / model_type)
        loaded = type(module).from_pretrained(tmp_path / model_type, dtype=torch.float16)

        def dtypes(module):
            return {n: t.dtype for n, t in (*module.named_parameters(), *module.named_buffers())}

        assert dtypes(model.cast(module, torch.float16)) == dtypes(loaded)
        assert torch.float32 in dtypes(loaded).values()
