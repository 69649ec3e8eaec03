"""`plain` held against the real fairseq class, and the fused implementations against `plain`."""

import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from parity.core.errors import Refusal
from parity.models.fairseq_mha import Config, install
from parity.models.fairseq_mha.fused import BlockSparseAttention
from parity.models.fairseq_mha.plain import MultiheadAttention, convert_mask, join_padding
from parity.models.fairseq_mha.real import load_fairseq
from tests.engine.models.running import run

QUICK = {"probes": "none"}
EXTRA_KEYS = {"config.add_bias_kv": [False, True], "config.add_zero_attn": [False, True]}
MASK_DTYPES = [torch.float32, torch.float16, torch.uint8, torch.bool]


def test_plain_is_the_real_class_with_extra_keys_masks_and_widths():
    matrix = {**EXTRA_KEYS, "inputs.attn_mask": ["none", "bool", "bias"]}
    config, inputs = {"kdim": 10, "vdim": 6}, {"key_len": 13, "need_weights": True}
    sides = {"reference": "fairseq", "candidate": "plain"}
    run("fairseq-mha", "pass", config=config, inputs=inputs, matrix=matrix, **sides, **QUICK)


def test_plain_is_the_real_manual_route():
    matrix = {"inputs.key_padding_mask": ["bool", "uint8", "float"], "config.bias": [True, False]}
    spec = {"config": {"add_zero_attn": True}, "inputs": {"need_head_weights": True}, **QUICK}
    run("fairseq-mha", "pass", candidate="fairseq-manual", matrix=matrix, **spec)


def test_fused_takes_every_mask_dtype():
    matrix = {
        "inputs.attn_mask": ["none", "uint8", "bool", "float"],
        "inputs.key_padding_mask": ["none", "uint8", "bool", "float"],
    }
    config = {"add_bias_kv": True, "add_zero_attn": True}
    run("fairseq-mha", "pass", config=config, matrix=matrix, **QUICK)


@pytest.mark.parametrize(
    ("candidate", "inputs"),
    [("fairseq-manual", {"attn_mask": "bool"}), ("fairseq", {"key_padding_mask": "float"})],
)
def test_the_real_routes_silent_mask_faults_are_found(candidate, inputs):
    run("fairseq-mha", "fail", candidate=candidate, inputs=inputs, **QUICK)


@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        ({"self_attention": True, "add_zero_attn": True}, {"padding": "holes"}),
        ({"kdim": 10, "vdim": 6}, {"reorder": "shuffle"}),
        ({"encoder_decoder_attention": True}, {"key_len": 7}),
        ({"encoder_decoder_attention": True}, {"static_kv": False}),
    ],
    ids=str,
)
def test_decoding(config, inputs):
    candidates = ["plain", "fused", "fairseq"]
    run("fairseq-mha", "pass", config=config, inputs=inputs, candidate=candidates, checks="decode")


def test_the_real_encoder_decoder_cache_goes_stale_when_sentences_swap():
    config, inputs = {"encoder_decoder_attention": True}, {"reorder": "shuffle"}
    spec = {"config": config, "inputs": inputs, "checks": "decode"}
    run("fairseq-mha", "fail", candidate="fairseq", **spec)
    run("fairseq-mha", "pass", candidate="fused", **spec)


def test_pruned_modules_equal_the_original_with_those_heads_zeroed():
    run("fairseq-mha", "pass", config={"keep_heads": 3}, candidate=["fused", "fairseq"])
    config = {"keep_heads": 1, "add_bias_kv": True, "bias": False, "self_attention": True}
    run("fairseq-mha", "pass", config=config, checks="forward, backward, decode", **QUICK)


@pytest.mark.parametrize("layout", ["local", "strided", [[0, 1, 0], [0, 0, 1], [1, 0, 1]]], ids=str)
def test_blocksparse_equals_dense_attention_under_the_layout(layout):
    size = 4 if isinstance(layout, str) else 9
    config = {"layout": layout, "block_size": size, "self_attention": True}
    spec = {"inputs": {"attn_mask": "bias"}, "checks": "forward, backward, decode", **QUICK}
    extra = {"config.add_bias_kv": [False, True]}
    run(
        "fairseq-mha",
        "pass",
        config=config,
        candidate=["blocksparse", "fused"],
        matrix=extra,
        **spec,
    )


def test_blocksparse_computes_only_the_blocks_that_the_layout_keeps(monkeypatch):
    kernel, scores = F.scaled_dot_product_attention, []

    def counting(query, key, *args, **kwargs):
        scores.append(query.shape[2] * key.shape[2])
        return kernel(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    module = BlockSparseAttention(MultiheadAttention(Config(layout="local", block_size=4)))
    module(*torch.randn(3, 32, 1, 48))
    assert sum(scores) == (3 * 8 - 2) * 4 * 4


@pytest.mark.parametrize("seed", range(3))
def test_heads_are_ranked_as_fairseq_ranks_them(seed):
    torch.manual_seed(seed)
    plain = MultiheadAttention(Config(num_heads=12, keep_heads=8))
    real = load_fairseq().MultiheadAttention(48, 12)
    real.load_state_dict(plain.state_dict())
    assert plain.kept_heads == [start // 4 for start, _ in real._get_reserve_head_index(8)]


@pytest.mark.parametrize("source", MASK_DTYPES)
@pytest.mark.parametrize("target", [*MASK_DTYPES, None])
def test_masks_convert_as_in_fairseq(source, target):
    mask = torch.tensor([-torch.inf, -1, 0, 2] if source.is_floating_point else [1, 0]).to(source)
    # fairseq's own function raises on uint8 to additive under today's torch.
    theirs = mask.bool() if source == torch.uint8 else mask
    expected = load_fairseq()._mask_for_xformers(theirs, target or source)
    torch.testing.assert_close(convert_mask(mask, target), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_masks_are_additive_in_the_float_dtypes_that_fairseq_forgets(dtype):
    assert convert_mask(torch.tensor([True, False]), dtype).tolist() == [-torch.inf, 0]
    assert convert_mask(torch.tensor([-2, 0], dtype=dtype)).tolist() == [-2, 0]


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ("", "", ""),
        ("1", "", "0001"),
        ("", "010", "0100"),
        ("1", "010", "0101"),
        ("0101", "", "0101"),
        ("", "0101", "0101"),
    ],
)
def test_padding_history(new, old, expected):
    def flags(digits):
        return torch.tensor([[digit == "1" for digit in digits]]) if digits else None

    torch.testing.assert_close(join_padding(flags(new), flags(old), 4), flags(expected))


def test_loading_leaves_no_hollow_package_behind():
    load_fairseq.__wrapped__()
    assert not [name for name in sys.modules if name.partition(".")[0] == "fairseq"]


def test_a_changed_file_is_not_run_and_the_message_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "FOLDER", shutil.copytree(install.FOLDER, tmp_path / "copy"))
    assert load_fairseq.__wrapped__().MultiheadAttention
    install.file_of("fairseq.utils", install.FOLDER).write_text("raise SystemExit")
    with pytest.raises(Refusal, match=install.COMMAND):
        load_fairseq.__wrapped__()
