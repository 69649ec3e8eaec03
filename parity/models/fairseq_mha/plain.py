"""The reference: fairseq's attention step by step, with its parameter names and initialisation.

fairseq either delegates to torch or computes by hand. Where the two disagree, we follow its docs: a
boolean or uint8 `attn_mask` hides, a float one is added, and any non-zero `key_padding_mask` hides.
Shapes: T queries, S keys, B rows, H heads of width D.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.models.attention import wide
from parity.models.fairseq_mha.cache import CachedAttention, IncrementalState
from parity.models.fairseq_mha.masks import outside_layout
from parity.models.fairseq_mha.settings import Config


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
