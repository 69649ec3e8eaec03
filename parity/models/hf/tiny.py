"""`size: tiny`: the config keys that make an architecture small and leave its features working.

Sizes are recognised by the names that transformers' configs share, not by model type. Heads stay
grouped, windows and chunks become shorter than the default input, a router still picks a subset
of the experts, and one layer of each kind is kept.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from parity.models.hf.keys import declared

_LAYERS, _MAX_LAYERS = 2, 6
_LAYER_COUNTS = (
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth"
)
# Some types' defaults leave these unset, and then cannot be built.
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)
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


def shrink(full: Any, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that shrink the config `full`, chosen to suit the keys that the user has `fixed`."""
    stored = {name: full.attribute_map.get(name, name) for name in declared(type(full))}
    values = {name: vars(full)[key] for name, key in stored.items() if key in vars(full)}
    sizes = {name: value for name, value in values.items() if type(value) is int and value > 0}
    sizes |= {name: 2**24 for name, value in values.items() if value is None and name in _NEEDED}
    small: dict[str, Any] = {n: min(size, top) for n, size in sizes.items() if (top := _ceiling(n))}
    small |= _attention(sizes, fixed)
    small |= _layers({**values, "per_layer_config": full.to_dict().get("per_layer_config")}, fixed)
    for overrides in small.get("per_layer_config", {}).values():
        overrides.update(
            {name: small[name] for name in overrides if name in sizes and name in small}
        )
    small |= _both_kinds({**values, **small})
    small |= _state_space({**values, **small, **fixed})
    small |= _stages(values)
    small |= _rotary(values, {**values, **small, **fixed})
    for name, part in values.items():
        if name in full.sub_configs and part is not None:
            typed = {"model_type": part.model_type} if part.model_type else {}
            small[name] = typed | shrink(part, fixed.get(name) or {})
    return small


def _layers(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Shrink the layer count, the lists with an entry per layer, and the lists of layer indices."""
    counts = _named(_LAYER_COUNTS, values)
    if not counts:
        return {}
    total = values[counts[0]]
    lists = {n: list(v) for n, v in values.items() if isinstance(v, list | tuple) and v}
    numbered = {
        name: entries
        for name, entries in lists.items()
        if re.search(r"layers|layer_i\w+s|idxs|indexes", name) and _are_layers(entries, total)
    }
    tables = {n: v[:total] for n, v in lists.items() if len(v) == total > 4 and n not in numbered}
    kinds = [
        repr([[t[i] for t in tables.values()], [i in v for v in numbered.values()]])
        for i in range(total)
    ]
    kept = [i for i, kind in enumerate(kinds) if kind not in kinds[:i]][:_MAX_LAYERS]
    # The last layer may share the cache of an earlier one, which must then be of its kind.
    extra = bool(values.get("num_kv_shared_layers"))
    cycle = len(lists.get("block_types", ()))
    count = _stated(_LAYER_COUNTS, fixed, max(len(kept) + extra, cycle, _LAYERS))
    kept = [kept[i % len(kept)] for i in range(count)] if kept else []
    small: dict[str, Any] = dict.fromkeys(counts, count)
    for name, table in tables.items():
        small[name] = [_entry(name, table[i]) for i in kept]
    if per_layer := {int(i): keys for i, keys in (values["per_layer_config"] or {}).items()}:
        small["per_layer_config"] = {
            new: dict(per_layer[old]) for new, old in enumerate(kept) if old in per_layer
        }
    if "attention_types" in lists:  # Runs of [pattern, repeats].
        pattern = lists["attention_types"][0][0]
        small["attention_types"] = [[[pattern[i % len(pattern)] for i in range(count)], 1]]
    for name, entries in numbered.items():
        small[name] = [new for new, old in enumerate(kept) if old in entries]
    return small


def _both_kinds(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing kind of layer to hybrid models whose default config has only one kind."""
    if keys.get("attn_layer_indices", True) is None:
        return {"attn_layer_indices": [1]}
    kinds = keys.get("layer_types") or ()
    if "conv_L_cache" in keys and "conv" not in kinds:
        return {"layer_types": ["conv", *["full_attention"] * (keys["num_hidden_layers"] - 1)]}
    if "num_key_value_heads" in keys and set(kinds) == {"linear_attention"}:
        return {"layer_types": [*kinds[:-1], "full_attention"]}
    return {}


def _are_layers(entries: Sequence[Any], total: int) -> bool:
    numbers = all(type(entry) is int and 0 <= entry < total for entry in entries)
    return numbers and len(set(entries)) == len(entries)


def _entry(name: str, entry: Any) -> Any:
    if type(entry) is not int:
        return entry
    return HEADS if "heads" in name else min(entry, _ceiling(name) or entry)


def _state_space(keys: Mapping[str, Any]) -> dict[str, int]:
    """In Mamba, the head count times the head width must equal the expanded width."""
    expand = _stated("(mamba_)?expand", keys, 0)
    if not expand:
        return {}
    inner = expand * _stated(WIDTHS, keys, WIDTH)
    counts = _named("mamba_n(um)?_heads|n_mamba_heads", keys) or _named("num_heads", keys)
    widths = _named("mamba_(d_head|head_?dim)", keys) or _named("head_dim", keys) * bool(counts)
    small = dict.fromkeys(_named("mamba_d_ssm", keys), inner)
    return small | dict.fromkeys(counts, HEADS) | dict.fromkeys(widths, inner // HEADS)


def _stages(values: Mapping[str, Any]) -> dict[str, Any]:
    """Vision and audio encoders with a size for each stage. Widths keep their proportions."""
    small: dict[str, Any] = {}
    for name in ("depths", "hidden_sizes", "conv_dim"):
        if isinstance(stages := values.get(name), list | tuple):
            divisor = max(min(stages) // 16, 1)
            small[name] = [min(n, 2) if name == "depths" else n // divisor for n in stages]
    if (
        "depths" in small
        and "embed_dim" in values
        and isinstance(values.get("num_heads"), Sequence)
    ):
        small["embed_dim"] = 4 * values["num_heads"][0]
    if "depths" in small and "image_size" in values:
        small["image_size"] = 64  # Each stage halves it.
    return small


def _rotary(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Shrink RoPE's per-frequency tables, and the length at which its scaling starts."""
    rope = before.get("rope_parameters")
    if not isinstance(rope, Mapping) or "rope_type" not in rope:
        return {}
    width = _stated(WIDTHS, after, WIDTH) // _stated(HEAD_COUNTS, after, HEADS)
    pairs = int((after.get("head_dim") or width) * rope.get("partial_rotary_factor", 1)) // 2
    small = dict(rope)
    for name, value in rope.items():
        if name in ("short_factor", "long_factor"):
            small[name] = value[:pairs]
        elif name == "mrope_section":
            small[name] = [len(range(axis, pairs, len(value))) for axis in range(len(value))]
        elif type(value) is int:
            small[name] = min(value, _ceiling(name) or value)
    return {"rope_parameters": small}


def _ceiling(name: str) -> int | None:
    return next((top for pattern, top in _CEILINGS.items() if re.fullmatch(pattern, name)), None)


def _named(pattern: str, keys: Mapping[str, Any]) -> list[str]:
    return [n for n, value in keys.items() if type(value) is int and re.fullmatch(pattern, n)]


def _stated(pattern: str, keys: Mapping[str, Any], default: int) -> int:
    return next((max(keys[name], 1) for name in _named(pattern, keys)), default)


def _attention(sizes: Mapping[str, int], fixed: Mapping[str, Any]) -> dict[str, int]:
    width, heads = _stated(WIDTHS, fixed, WIDTH), _stated(HEAD_COUNTS, fixed, HEADS)
    small = dict.fromkeys(_named(WIDTHS, sizes), width)
    small |= dict.fromkeys(_named(HEAD_COUNTS, sizes), heads)
    small |= dict.fromkeys(_named(_HEAD_WIDTHS, sizes), max(width // heads, 1))
    # Latent attention expands its keys for every head, and rotates only a part of each.
    if "qk_rope_head_dim" in sizes and "head_dim" in sizes:
        small["head_dim"] = fixed.get("qk_rope_head_dim") or _ceiling("qk_rope_head_dim") or 1
    groups = heads if "kv_lora_rank" in sizes else heads // 2 if heads % 2 == 0 else 1
    small |= {name: min(groups, sizes[name]) for name in _named(_GROUPS, sizes)}
    return small
