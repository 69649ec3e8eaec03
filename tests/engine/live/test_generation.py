import copy

import pytest
import torch
import transformers
from torch import nn

import parity
from tests.engine.hf.subjects import attention

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
IDS = torch.randint(3, 64, (2, 6), generator=torch.Generator().manual_seed(0))


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **SIZES)
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    model.set_attn_implementation("eager")
    return model


def sdpa(model):
    model.set_attn_implementation("sdpa")


def loses_old_keys(module, query, key, value, attention_mask, **kwargs):
    """In the second layer, a cached step sees only the last ten keys."""
    if module.layer_idx == 1 and query.shape[2] == 1:
        key, value = key[:, :, -10:], value[:, :, -10:]
    positions = torch.arange(key.shape[2])
    later = positions > positions[-query.shape[2] :, None]
    mask = torch.zeros(later.shape, dtype=query.dtype).masked_fill(later, -torch.inf)
    return attention(module, query, key, value, mask, **kwargs)


def short_cache(model):
    transformers.AttentionInterface.register("loses_old_keys", loses_old_keys)
    model.set_attn_implementation("loses_old_keys")


def decode(model, optimize, *args, **options):
    options = {"checks": {"decode": {"tokens": 12}}, "probes": "none"} | options
    return parity.compare(model, optimize=optimize, args=args, **options).cases[0]


@pytest.mark.parametrize("mask", [None, [[1] * 6, [0, 0, 1, 1, 1, 1]], [[1] * 6, [1] * 4 + [0, 0]]])
def test_a_sound_generator_passes(mask):
    case = decode(llama(), sdpa, IDS, mask and torch.tensor(mask), probes="auto")
    assert case.verdict == "pass", case.summary
    assert (case.generation.steps, case.generation.divergence) == (12, None)


def test_a_fault_names_its_step_its_module_and_the_token_that_generate_changes():
    case = decode(model := llama(), short_cache, IDS, checks="decode")
    assert case.verdict == "fail"
    assert case.generation.first_failing_step == 6  # It is the first with 11 keys.
    assert case.diagnosis.module == "model.layers.1.self_attn"
    short_cache(faulty := copy.deepcopy(model))
    right, wrong = (
        m.generate(IDS, max_new_tokens=32, do_sample=False, eos_token_id=None)[:, 6:]
        for m in (model, faulty)
    )
    at, row = (right != wrong).T.nonzero()[0].tolist()
    found = case.generation.divergence
    assert (found.step, found.row, found.is_near_tie) == (at + 1, row, False)
    assert (found.reference, found.candidate) == (f"{right[row, at]}", f"{wrong[row, at]}")


class Mirrored(nn.Linear):
    """Adds in another order."""

    def forward(self, x):
        return nn.functional.linear(x.flip(-1), self.weight.flip(-1))


def test_a_near_tie_passes_and_says_so_and_a_fault_beside_it_fails():
    model = llama()
    weight = model.lm_head.weight.data
    weight[32:] = weight[:32] * (1 + 1e-7 * torch.randn(32, 32))

    def mirrored(model):
        model.lm_head.__class__ = Mirrored

    case = decode(model, mirrored, IDS)
    assert case.verdict == "pass" and case.generation.divergence.is_near_tie
    assert "near tie" in case.summary
    faulty = decode(model, lambda m: (mirrored(m), short_cache(m))[1], IDS, diagnose=False)
    assert (faulty.verdict, faulty.generation.first_failing_step) == ("fail", 6)


@pytest.mark.parametrize(("shared", "verdict"), [(True, "pass"), (False, "fail")])
def test_steps_that_the_reference_gets_wrong_too_are_no_fault_of_the_candidate(shared, verdict):
    def reverses_three_tokens(layer, args, kwargs):
        if kwargs["hidden_states"].shape[1] == 3:
            return args, {**kwargs, "hidden_states": kwargs["hidden_states"].flip(1)}
        return None

    def plant(model):
        model.model.layers[1].self_attn.register_forward_pre_hook(
            reverses_three_tokens, with_kwargs=True
        )

    model = llama()
    if shared:
        plant(model)
    case = decode(model, sdpa if shared else plant, IDS, diagnose=False)
    assert case.verdict == verdict, case.summary
    assert any("reference's own cache" in note for note in case.notes) == shared


def test_a_model_that_does_not_generate_is_refused():
    with pytest.raises(parity.SpecError, match="transformers model that generates"):
        parity.compare(nn.SiLU(), nn.SiLU(), torch.randn(3), checks="decode")


class Loop(nn.Module):
    def __init__(self, model, static):
        super().__init__()
        self.model, self.static = model, static

    def forward(self, ids):
        config = self.model.config
        cache = transformers.StaticCache(config, 16) if self.static else transformers.DynamicCache()
        steps = ids.split([ids.shape[1] - 3, 1, 1, 1], 1)
        return torch.cat([self.model(step, past_key_values=cache).logits for step in steps], 1)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("static", "change", "verdict"),
    [(False, sdpa, "pass"), (True, sdpa, "pass"), (False, short_cache, "fail")],
)
def test_a_users_own_loop_over_a_cache(static, change, verdict):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager", dtype=torch.bfloat16, n_layer=2
    )
    ids = torch.randint(50_000, (1, 13), generator=torch.Generator().manual_seed(0))
    report = parity.compare(
        Loop(model, static).eval(),
        optimize=lambda loop: change(loop.model),
        args=ids,
        checks="forward",
        probes="none",
    )
    assert report.verdict == verdict, report
    if verdict == "fail":
        assert report.diagnosis.module == "model.transformer.h.1.attn"


@pytest.mark.long
def test_a_trained_encoder_decoder_gives_its_tokens_as_text():
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    texts = ["translate English to German: The house is small.", "translate English to French: Hi"]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    options = {"kwargs": batch, "checks": {"decode": {"tokens": 6}}, "diagnose": False}
    assert decode(model, sdpa, **options).verdict == "pass"

    def no_source(model):
        for block in model.decoder.block:
            block.layer[1].EncDecAttention.o.register_forward_hook(lambda _, __, out: out * 0)

    case = decode(model, no_source, **options)
    assert (case.verdict, case.generation.divergence.reference) == ("fail", "Das")
