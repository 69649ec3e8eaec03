"""Checkpoints from the hub and from folders, text, and pasted config.json files."""

import json
import re
import shutil

import httpx
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import AutoModel, GPT2Config, GPT2LMHeadModel

import parity
from parity.core.errors import SpecError
from parity.core.registry import load
from parity.core.settings import validate
from parity.models.pretrained import Checkpoint
from parity.spec.cases import expand
from parity.spec.schema import Spec
from tests.engine.models.running import run

pytestmark = pytest.mark.long

GPT2 = "distilbert/distilgpt2"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The two sides agree.", "A much longer sentence makes the first one need padding."]


def model_of(**spec):
    (case,) = expand([validate(Spec, spec)])
    return load(case.family.model)(case)


def example_of(**spec):
    model = model_of(**spec)
    model.module({})
    return model.example(model.case.inputs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    config = GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=1, n_positions=20)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_minilm_passes_on_text():
    spec = {"pretrained": BERT, "inputs": {"text": TEXTS}, "candidate": ["fused", "sdpa"]}
    run("bert-attention", "pass", **spec)
    run("bert-attention", "pass", dtype="bfloat16", config={"layer": 5}, probes="none", **spec)


def test_distilgpt2_passes_on_text():
    inputs = {"text": TEXTS, "padding": "left"}
    # Its first two layers: the vocabulary alone makes this the slowest test here.
    spec = {"pretrained": GPT2, "config": {"n_layer": 2}, "probes": "none", "checks": "forward"}
    (case,) = run("gpt2-lm", "pass", inputs=inputs, **spec)
    assert {row.name for row in case.tensors} == {"logits", "loss"}


def test_the_block_gets_the_hidden_states_and_weights_of_its_own_model():
    model = model_of(
        model="bert-attention", pretrained=BERT, config={"layer": 2}, inputs={"text": TEXTS}
    )
    example = model.example(model.case.inputs)
    output = model.module({}).eval()(*example.args, **example.kwargs)[0]

    whole, seen = AutoModel.from_pretrained(BERT), []
    whole.encoder.layer[2].attention.register_forward_hook(lambda *call: seen.append(call[2][0]))
    tokens = model.checkpoint.tokenizer(TEXTS, padding=True, return_tensors="pt")
    whole(**tokens)
    real = tokens["attention_mask"].bool()
    torch.testing.assert_close(output[real], seen[0][real], atol=1e-4, rtol=1e-4)


def test_a_folder_gives_its_weights_whole_or_in_shards(folder, tmp_path):
    module = model_of(model="gpt2-lm", pretrained=str(folder)).module({})
    stored = load_file(folder / "model.safetensors")["transformer.wte.weight"]
    assert module.lm_head.weight is module.transformer.wte.weight
    assert torch.equal(module.lm_head.weight, stored)

    module.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert not (tmp_path / "shards" / "model.safetensors").exists()
    run("gpt2-lm", "pass", pretrained=str(tmp_path / "shards"), probes="none")


def test_a_checkpoints_own_code_and_kernel_choice_are_ignored(folder):
    config = json.loads((folder / "config.json").read_text())
    config.update(auto_map={"AutoConfig": "own.Config"}, _attn_implementation="sdpa")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit")
    module = model_of(model="gpt2-lm", pretrained=str(folder)).module({})
    assert module.config._attn_implementation == "eager"


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def incomplete(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "ln_f" not in k}, folder / "part")
    (folder / "part").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "spec", "message"),
    [
        (pickled, {}, "Pickled weights"),
        (incomplete, {}, "lacks 2 of the model's weights, transformer.ln_f.bias"),
        (lambda f: (f / "model.safetensors").write_text("cut"), {}, "could not be read"),
        (lambda f: (f / "config.json").unlink(), {}, "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), {}, "unreadable config.json"),
        (None, {"config": {"n_embd": 16}}, "but the config makes it"),
        (None, {"config": {"n_head": 3}}, "3 does not divide n_embd 8"),
        (None, {"inputs": {"seq_len": 21}}, "the model takes 20"),
        (None, {"inputs": {"text": "hello"}}, "tokenizer"),
        (None, {"model": "bert-attention"}, "is a 'gpt2' model"),
    ],
)
def test_an_unfit_checkpoint_is_refused_with_the_cause(folder, damage, spec, message):
    if damage:
        damage(folder)
    with pytest.raises(SpecError, match=message):
        example_of(**{"model": "gpt2-lm", "pretrained": str(folder), **spec})


@pytest.mark.parametrize(("model", "name"), [("gpt2-lm", GPT2), ("bert-attention", BERT)])
def test_an_old_config_json_can_be_pasted(model, name):
    stored = Checkpoint(name).config
    built = model_of(model=model, config=stored)
    assert "architectures" in built.notes[0]
    assert all(stored.get(key, value) == value for key, value in built.case.config)


def test_a_new_config_json_can_be_pasted(saved):
    config = json.loads((saved / "config.json").read_text())
    (case,) = run("gpt2-lm", "pass", config=config, probes="none")
    assert any("transformers_version" in note for note in case.notes)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"config": {"hidden_sise": 8}}, "Did you mean 'hidden_size'"),
        ({"config": {"hidden_size": 10}}, "4 does not divide hidden_size 10"),
        ({"config": {"position_embedding_type": "relative_key"}}, "only takes 'absolute'"),
        ({"inputs": {"text": "hello"}}, "Set pretrained"),
        ({"model": "gpt2-lm", "config": {"n_embd": 8, "hidden_size": 16}}, "Given twice"),
    ],
)
def test_bad_settings_name_the_fix(spec, message):
    with pytest.raises(SpecError, match=message):
        parity.run({"model": "bert-attention", **spec})


def test_a_revision_is_recorded_as_its_commit_which_then_runs_offline(monkeypatch):
    spec = {"pretrained": BERT, "probes": "none", "checks": "forward"}
    (case,) = run("bert-attention", "pass", revision="main", **spec)
    commit = case.reference.settings["checkpoint.commit"]
    assert re.fullmatch("[0-9a-f]{40}", commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (again,) = run("bert-attention", "pass", revision=commit, **spec)
    assert again.reference.settings["checkpoint.commit"] == commit


@pytest.mark.parametrize(
    ("status", "advice"),
    [(429, "rate limit was reached"), (503, "answered 503"), (403, "Accept the model's terms")],
)
def test_the_hubs_reason_for_a_failed_download_is_named(monkeypatch, status, advice):
    def download(*_, **__):
        response = httpx.Response(status, request=httpx.Request("HEAD", "http://127.0.0.1"))
        if status == 403:
            raise errors.GatedRepoError("gated", response=response)
        cause = errors.HfHubHTTPError("refused", response=response)
        raise errors.LocalEntryNotFoundError("not in the cache") from cause

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(SpecError, match=advice):
        Checkpoint("acme/model").config  # noqa: B018


def test_a_folder_has_no_revision(folder):
    with pytest.raises(SpecError, match="is a folder, which has none"):
        model_of(model="gpt2-lm", pretrained=str(folder), revision="main").module({})
