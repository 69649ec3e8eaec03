"""Faults that the five upstream parity tests let through. Each must fail under `auto`."""

import pytest

import parity
from tests.engine.models.running import mutant, run

pytestmark = pytest.mark.long

ERF = {"activation_function": "gelu"}
DECODER = {"config": {"self_attention": True}, "checks": ["decode"]}
STATIC = {"config": {"encoder_decoder_attention": True}, "checks": ["decode"]}
SPARSE = {"config": {"layout": "local", "block_size": 4}}
PRUNED = {"config": {"keep_heads": 2}}
BLOCKS = {"inputs": {"batch": 1, "heads": 2, "seq_len": 64}}


@pytest.mark.parametrize(
    ("model", "name", "spec"),
    [
        ("sdpa", "faithful_blocks", BLOCKS),
        ("bert-attention", "faithful_port", {}),
        ("bert-attention", "faithful_port", {"mode": "train"}),
        # The key bias cancels in the softmax, whatever the weights and inputs.
        ("bert-attention", "no_key_bias", {}),
        ("gpt2-lm", "faithful_mask", {}),
        ("fairseq-mha", "faithful_fused", DECODER),
        ("overlapped-io", "faithful_transfers", {}),
    ],
)
def test_the_faithful_versions_pass(model, name, spec):
    run(model, "pass", candidate=mutant(name), **spec)


@pytest.mark.parametrize(
    ("model", "name", "spec"),
    [
        ("sdpa", "unequal_blocks", BLOCKS),
        ("sdpa", "no_max_subtraction", BLOCKS),
        ("sdpa", "finite_causal_mask", BLOCKS),
        ("sdpa", "error_below_atol", BLOCKS),
        ("sdpa", "odd_lengths", BLOCKS),
        ("sdpa", "assumes_contiguous", BLOCKS),
        ("bert-attention", "epsilon", {}),
        ("bert-attention", "norm_weights_ignored", {}),
        ("bert-attention", "mask_of_minus_ten", {}),
        ("bert-attention", "no_query_bias", {}),
        ("bert-attention", "scaled_by_width", {}),
        ("bert-attention", "query_and_key_swapped", {}),
        ("bert-attention", "no_attention_dropout", {"mode": "train"}),
        ("gpt2-lm", "sees_the_next_token", {}),
        ("gpt2-lm", "no_causal_mask", {}),
        ("gpt2-lm", "head_not_tied", {}),
        ("gpt2-lm", "head_not_tied", {"checks": ["training"]}),
        ("gpt2-lm", "loss_of_the_first_row", {}),
        ("gpt2-lm", "cache_ignored", {"checks": ["decode"]}),
        ("fairseq-mha", "averaging", {}),
        ("fairseq-mha", "layout_ignored", SPARSE),
        ("fairseq-mha", "keys_cut_to_queries", {}),
        ("fairseq-mha", "wrong_heads_pruned", PRUNED),
        ("fairseq-mha", "padding_history_lost", DECODER),
        ("fairseq-mha", "values_not_reordered", DECODER),
        ("fairseq-mha", "static_padding_lost", STATIC),
        ("overlapped-io", "stale_buffer", {}),
        ("overlapped-io", "swapped_buffers", {}),
        ("overlapped-io", "dropped_buffer", {}),
        ("overlapped-io", "reordered_micro_batches", {}),
        ("overlapped-io", "last_step_skipped", {}),
    ],
)
def test_mutant_fails(model, name, spec):
    run(model, "fail", candidate=mutant(name), matrix={"dtype": ["float32", "bfloat16"]}, **spec)


@pytest.mark.parametrize(
    ("model", "config", "override"),
    [
        ("bert-attention", {}, {"layer_norm_eps": 1e-5}),
        ("gpt2-lm", ERF, {"activation_function": "gelu_new"}),
        ("gpt2-lm", {}, {"scale_attn_weights": False}),
        ("gpt2-lm", {}, {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2-lm", {}, {"tie_word_embeddings": False}),
        ("fairseq-mha", {}, {"add_zero_attn": True}),
        ("overlapped-io", {}, {"reduction": "sum"}),
    ],
)
def test_a_default_candidate_with_another_option_fails(model, config, override):
    dtypes = {"dtype": ["float32", "bfloat16"]}
    run(model, "fail", config=config, candidate={"config": override}, matrix=dtypes)


@pytest.mark.parametrize(
    ("model", "name"), [("bert-attention", "self.value.weight"), ("fairseq-mha", "v_proj.weight")]
)
def test_one_wrong_weight_gradient_is_named(model, name):
    (case,) = run(model, "fail", candidate=mutant("wrong_weight_gradient"))
    assert [(row.kind, row.name) for row in case.failures] == [("param_grad", name)]


@pytest.mark.parametrize(
    "candidate",
    [
        mutant("sees_the_next_token"),
        mutant("gradients_doubled"),
        {"optimizer": {"weight_decay": 0}},
        {"optimizer": {"eps": 1e-6}},
        {"config": {"activation_function": "gelu_new"}},
    ],
    ids=["next token", "doubled", "no decay", "adam epsilon", "tanh gelu"],
)
def test_training_mutant_fails_at_the_first_step(candidate):
    (case,) = run("gpt2-lm", "fail", config=ERF, candidate=candidate, checks=["training"])
    assert case.training.first_failing_step == 1


def test_matching_nans_are_no_pass():
    sides = {"reference": mutant("gives_nan"), "candidate": mutant("gives_nan")}
    assert parity.run({"model": "fairseq-mha", **sides}).verdict in ("fail", "inconclusive")


def test_no_overlap_at_all_is_no_pass():
    unmarked = {"config": {"input_overlap": "none", "output_overlap": "none"}}
    report = parity.run({"model": "overlapped-io", "candidate": unmarked})
    assert report.verdict in ("fail", "inconclusive")
