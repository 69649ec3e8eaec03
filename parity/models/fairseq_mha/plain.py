"""The reference: fairseq's attention step by step, with its parameter names and initialisation.

fairseq either delegates to torch or computes by hand. Where the two disagree, we follow its docs: a
boolean or uint8 `attn_mask` hides, a float one is added, and any non-zero `key_padding_mask` hides.
Shapes: T queries, S keys, B rows, H heads of width D.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.models.attention import wide
from parity.models.fairseq_mha import Config

IncrementalState = dict[str, dict[str, Any]]


def join_padding(new: Tensor | None, old: Tensor | None, length: int) -> Tensor | None:
    """The (B, length) padding flags of cached keys and then new ones. A step that came with no
    mask had no padding."""
    if old is not None and new is not None:
        return torch.cat([old != 0, new != 0], dim=1)
    if old is not None:
        return F.pad(old != 0, (0, length - old.shape[1]))
    return None if new is None else F.pad(new != 0, (length - new.shape[1], 0))


class CachedAttention(nn.Module):
    """The cache holds `prev_key` and `prev_value`, (B, H, S, D), and `prev_key_padding_mask`."""

    def reorder_incremental_state(
        self, incremental_state: IncrementalState, new_order: Tensor
    ) -> IncrementalState:
        """Keep these rows of the batch, in this order. Unlike fairseq, this also moves the rows of
        an encoder-decoder cache when their number stays the same."""
        entry = self._entry(incremental_state)
        for name, cached in entry.items():
            if isinstance(cached, Tensor):
                entry[name] = cached.index_select(0, new_order)
        return incremental_state

    def _entry(self, state: IncrementalState | None) -> dict[str, Any]:
        """This module's cache entry, not shared with its copies. A temporary one if no `state`."""
        return {} if state is None else state.setdefault(f"{id(self)}.attn_state", {})

    @staticmethod
    def _append(entry: dict[str, Any], key: Tensor, value: Tensor, padding: Tensor | None) -> None:
        if "prev_key" in entry:
            key = torch.cat([entry["prev_key"], key], dim=2)
            value = torch.cat([entry["prev_value"], value], dim=2)
        padding = join_padding(padding, entry.get("prev_key_padding_mask"), key.shape[2])
        entry.update(prev_key=key, prev_value=value, prev_key_padding_mask=padding)

    @staticmethod
    def _advance(entry: dict[str, Any], queries: int) -> int:
        """The position of this step's first query, which picks its rows of a layout."""
        first: int = entry.get("queries", 0)
        entry["queries"] = first + queries
        return first


class MultiheadAttention(CachedAttention):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_dim = width = config.embed_dim
        self.num_heads, self.head_dim = config.num_heads, width // config.num_heads
        self.scaling: float = self.head_dim**-0.5
        self.k_proj = nn.Linear(config.key_width, width, bias=config.bias)
        self.v_proj = nn.Linear(config.value_width, width, bias=config.bias)
        self.q_proj = nn.Linear(width, width, bias=config.bias)
        self.out_proj = nn.Linear(width, width, bias=config.bias)
        self.bias_k = nn.Parameter(torch.empty(1, 1, width)) if config.add_bias_kv else None
        self.bias_v = nn.Parameter(torch.empty(1, 1, width)) if config.add_bias_kv else None

        gain = 1 / math.sqrt(2) if config.key_width == config.value_width == width else 1.0
        for projection in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(projection.weight, gain=gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        if config.bias:
            nn.init.zeros_(self.out_proj.bias)
        if self.bias_k is not None and self.bias_v is not None:
            nn.init.xavier_normal_(self.bias_k)
            nn.init.xavier_normal_(self.bias_v)
        #: Chosen once, as pruning does: later changes of the weights do not bring a head back.
        self.kept_heads = self.ranked_heads()[: config.keep_heads] if config.keep_heads else None

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        incremental_state: IncrementalState | None = None,
        need_weights: bool = True,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        need_head_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """(T, B, E) and its weights: (B, T, S), or (H, B, T, S) with `need_head_weights`."""
        if self.config.self_attention:
            key = value = query
        elif self.config.encoder_decoder_attention:
            value = key
        entry = self._entry(incremental_state)
        if not (static_kv and "prev_key" in entry):
            keys, values = self._heads(self.k_proj(key)), self._heads(self.v_proj(value))
            self._append(entry, keys, values, key_padding_mask)
        keys, values = self._with_extra_keys(entry["prev_key"], entry["prev_value"])

        scores = self._heads(self.q_proj(query) * self.scaling) @ keys.mT
        length, first = entry["prev_key"].shape[2], self._advance(entry, len(query))
        masks = [attn_mask]
        if (padding := entry["prev_key_padding_mask"]) is not None:
            masks.append(padding[:, None, None])
        if self.config.layout is not None:
            masks.append(outside_layout(self.config, first, len(query), length).to(query.device))
        for mask in masks:
            scores = scores if mask is None else _masked(scores, mask, keys.shape[2] - length)

        weights = F.dropout(_softmax(scores), self.config.dropout, self.training)
        heads = weights @ values
        if kept := self.kept_heads:
            heads = (
                heads * heads.new_tensor([h in kept for h in range(self.num_heads)])[:, None, None]
            )
            weights = weights[:, kept]
        output = self.out_proj(heads.permute(2, 0, 1, 3).flatten(2))
        if need_head_weights:
            return output, weights.transpose(0, 1)
        return output, weights.mean(1) if need_weights else None

    def ranked_heads(self) -> list[int]:
        """Best first, by the sum of absolute values of query, key and value weights and biases."""
        score = torch.zeros(self.num_heads, dtype=torch.float64)
        for projection in (self.q_proj, self.k_proj, self.v_proj):
            for weight in projection.parameters():
                score += weight.detach().cpu().double().abs().reshape(self.num_heads, -1).sum(1)
        return score.argsort(descending=True, stable=True).tolist()

    def _heads(self, projected: Tensor) -> Tensor:
        """(T, B, H * D) as (B, H, T, D)."""
        return projected.view(*projected.shape[:2], -1, self.head_dim).permute(1, 2, 0, 3)

    def _with_extra_keys(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The learnt key and value, then the zero ones. They come last, so are never cached."""
        if self.bias_k is not None and self.bias_v is not None:
            keys = torch.cat([keys, self._heads(self.bias_k.expand(1, len(keys), -1))], dim=2)
            values = torch.cat([values, self._heads(self.bias_v.expand(1, len(keys), -1))], dim=2)
        if self.config.add_zero_attn:
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        return keys, values


def _masked(scores: Tensor, mask: Tensor, extra_keys: int) -> Tensor:
    if mask.dim() == 3:  # One for each row and head: (B * H, T, S).
        mask = mask.unflatten(0, scores.shape[:2])
    mask = F.pad(mask, (0, extra_keys))
    return scores + mask if mask.is_floating_point() else scores.masked_fill(mask != 0, -math.inf)


def _softmax(scores: Tensor) -> Tensor:
    """A query with no key attends to nothing, as in torch's fused kernels. fairseq gives NaN."""
    empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1, dtype=wide(scores.dtype))
    return weights.masked_fill(empty, 0).to(scores.dtype)


def convert_mask(mask: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An attention mask for a fused kernel: additive, or flags in which True *keeps* a key.

    fairseq's `_mask_for_xformers` does the same, but takes only float32 and float16 as additive.
    As flags, any negative bias hides its key.
    """
    dtype = dtype or mask.dtype
    if mask.is_floating_point() and dtype.is_floating_point:
        return mask.to(dtype)
    hidden = mask < 0 if mask.is_floating_point() else mask != 0
    if dtype.is_floating_point:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(hidden, -math.inf)
    return (~hidden).to(dtype)


def block_layout(config: Config, queries: int, keys: int) -> Tensor:
    """Which blocks of scores exist, on the CPU. The last block of each axis may be short."""
    rows, columns = (math.ceil(length / config.block_size) for length in (queries, keys))
    if config.layout is None:
        return torch.ones(rows, columns, dtype=torch.bool)
    if isinstance(config.layout, str):
        row, column = torch.arange(rows)[:, None].clamp(max=columns - 1), torch.arange(columns)
        if config.layout == "local":
            return (row - column).abs() <= 1
        return (row == column) | (column % 4 == 0)
    grid = torch.tensor(config.layout, dtype=torch.bool)
    if rows > grid.shape[0] or columns > grid.shape[1]:
        covered = " x ".join(str(count * config.block_size) for count in grid.shape)
        raise Refusal(f"The layout covers {covered} positions, not {queries} x {keys}. Extend it.")
    return grid[:rows, :columns]


def outside_layout(config: Config, first: int, queries: int, keys: int) -> Tensor:
    """(queries, keys) flags that hide what the layout leaves out, for queries from `first` on."""
    rows = torch.arange(first, first + queries) // config.block_size
    columns = torch.arange(keys) // config.block_size
    return ~block_layout(config, first + queries, keys)[rows][:, columns]
