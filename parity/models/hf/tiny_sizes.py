"""What `size: tiny` makes of each plain size, by its name. This needs no transformers."""

import re
from collections.abc import Mapping
from typing import Any

# A head is then 16 wide, the least that the fused GPU kernels take.
WIDTH, HEADS = 64, 4

WIDTHS = r"(hidden|projection)_size|d_model|n_embd|(emb_|embedding_|word_embed_proj_)?dim|lru_width"
HEAD_COUNTS = r"(\w+_)?attention_heads|n_heads?|num_heads"
_GROUPS = r"(\w+_)?key_value_heads|num_kv_heads|kv_n_heads|num_query_groups"
_HEAD_WIDTHS = r"((swa|global|index|indexer)_)?head_dim|d_kv|d_head|dim_head|kv_channels"
#: The upper limit of each size, by the pattern of its name. The first match counts.
_CEILINGS = {
    r"\w*vocab(_size)?(_base|_per_layer_input)?": 160,
    # One past the longest probe, with room for the offsets that some position tables have.
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 256,
    r"original_max_position_embeddings": 64,
    r"max_source_positions|max_length": 32,
    r"\w*(sliding_window|window_size|window_len)(_size)?|local_attention|\w*index(er)?_topk": 6,
    r"\w*chunk_(size|length)|block_size|index_block_size": 4,
    r"\w*(experts_per_tok(en)?|moe_top_?k|moe_k|topk_blocks)|n_group|num_expert_group": 2,
    r"topk_group|(mamba_)?n_groups|n(um)?_shared_experts|(first_k|num)_dense_\w+": 1,
    r"\w*num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"(moe|expert|shared)\w*_(intermediate|hidden)_size": 24,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|[dn]_inner|hidden_dim"
    r"|feed_forward_size|mlp_dim": 96,
    r"\w*(_rank|_lowrank)|\w*d_state|\w*state_size|qk_rope_head_dim|rotary_dim|d_rel": 8,
    r"qk_nope_head_dim|v_head_dim|linear_\w*head_dim|\w+_per_layer_input|\w*multiple_of": 16,
    r"\w*embedding_size|\w*conv_channels|\w*embed_dim|projection_dim|\w*proj_size": 48,
    r"router_hidden_size": 48,
    r"linear_num_key_heads|heads_per_ngram|o_groups": 2,
    r"(linear|index)_num_(value_)?heads|patch_size|num_conv_pos_embedding_groups": 4,
    r"num_conv_pos_embeddings|num_mel_bins|prompt_length|prompt_mid_dim|rel_extent": 16,
    r"max_window_layers|num_kv_shared_layers|\w+_layer_offset": 1,
    r"\w+_layer_period|hc_sinkhorn_iters|num_layers_per_stack": 2,
    # With fewer heads, the indexer's scores tie at 0 after the ReLU, so its top keys are arbitrary.
    r"index(er)?_n_heads": 32,
    r"image_size": 32,
}


def small_sizes(sizes: Mapping[str, int], fixed: Mapping[str, Any]) -> dict[str, int]:
    small = {name: min(size, top) for name, size in sizes.items() if (top := ceiling(name))}
    return small | _attention(sizes, fixed)


def ceiling(name: str) -> int | None:
    return next((top for pattern, top in _CEILINGS.items() if re.fullmatch(pattern, name)), None)


def named(pattern: str, keys: Mapping[str, Any]) -> list[str]:
    return [n for n, value in keys.items() if type(value) is int and re.fullmatch(pattern, n)]


def stated(pattern: str, keys: Mapping[str, Any], default: int) -> int:
    return next((max(keys[name], 1) for name in named(pattern, keys)), default)


def _attention(sizes: Mapping[str, int], fixed: Mapping[str, Any]) -> dict[str, int]:
    width, heads = stated(WIDTHS, fixed, WIDTH), stated(HEAD_COUNTS, fixed, HEADS)
    small = dict.fromkeys(named(WIDTHS, sizes), width)
    small |= dict.fromkeys(named(HEAD_COUNTS, sizes), heads)
    small |= dict.fromkeys(named(_HEAD_WIDTHS, sizes), max(width // heads, 1))
    # Latent attention expands its keys for every head, and rotates only a part of each.
    if "qk_rope_head_dim" in sizes and "head_dim" in sizes:
        small["head_dim"] = fixed.get("qk_rope_head_dim") or ceiling("qk_rope_head_dim") or 1
    groups = heads if "kv_lora_rank" in sizes else heads // 2 if heads % 2 == 0 else 1
    small |= {name: min(groups, sizes[name]) for name in named(_GROUPS, sizes)}
    return small
