"""What fairseq's xformers route does: convert and merge the masks, then call one fused kernel.

Projections of the same input share one matmul, and pruned heads are removed, not zeroed.
"""

import math
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.models.fairseq_mha.plain import (
    CachedAttention,
    IncrementalState,
    MultiheadAttention,
    block_layout,
    convert_mask,
    outside_layout,
)
from parity.sides.torch.context import Context
from parity.sides.torch.weights.links import Link, Piece


class FusedAttention(CachedAttention):
    def __init__(self, plain: MultiheadAttention, context: Context | None = None) -> None:
        super().__init__()
        self.config = config = plain.config
        self.head_dim = plain.head_dim
        self.weight_links: list[Link] = []
        self.groups = ["q", "kv"] if config.encoder_decoder_attention else ["q", "k", "v"]
        if config.self_attention:
            self.groups = ["qkv"]

        ranges = kept_ranges(plain)

        def take(target: str, sources: list[str], dim: int) -> nn.Parameter:
            links = gathered(target, sources, ranges, dim)
            self.weight_links += links
            pieces = [link.source.of(plain.get_parameter(link.source.name)) for link in links]
            return nn.Parameter(torch.cat(pieces, dim).detach())

        for group in self.groups:
            sources = [f"{letter}_proj" for letter in group]
            weight = take(f"{group}_proj.weight", [f"{s}.weight" for s in sources], 0)
            biases = [f"{s}.bias" for s in sources]
            bias = take(f"{group}_proj.bias", biases, 0) if config.bias else None
            self.add_module(f"{group}_proj", _linear(weight, bias))
        self.out_proj = _linear(
            take("out_proj.weight", ["out_proj.weight"], 1), plain.out_proj.bias
        )
        if config.add_bias_kv:
            self.bias_k, self.bias_v = take("bias_k", ["bias_k"], 2), take("bias_v", ["bias_v"], 2)
        self.train(plain.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        incremental_state: IncrementalState | None = None,
        need_weights: bool = False,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        need_head_weights: bool = False,
    ) -> tuple[Tensor, None]:
        if need_weights or need_head_weights:
            raise Refusal(
                "A fused kernel never holds the attention weights. "
                "Leave need_weights and need_head_weights out of inputs."
            )
        entry = self._entry(incremental_state)
        cached = static_kv and "prev_key" in entry
        inputs = {"q": query, "k": key, "v": value}
        queries, *projected = (
            part
            for group in self.groups[: 1 if cached else None]
            for part in self._heads(
                self.get_submodule(f"{group}_proj")(inputs[group[0]]), len(group)
            )
        )
        if not cached:
            self._append(entry, projected[0], projected[1], key_padding_mask)
        mask = _merged(attn_mask, entry["prev_key_padding_mask"], queries)
        first = self._advance(entry, len(query))
        heads = self._attend(queries, entry["prev_key"], entry["prev_value"], mask, first)
        return self.out_proj(heads.permute(2, 0, 1, 3).flatten(2)), None

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, first: int
    ) -> Tensor:
        """Attention under the layout, for (B, H, T, D) queries from position `first` on."""
        if self.config.layout is not None:
            hidden = outside_layout(self.config, first, queries.shape[2], keys.shape[2])
            layout = convert_mask(hidden.to(queries.device), queries.dtype)
            mask = layout if mask is None else mask + layout
        return self._kernel(queries, [keys], [values], mask)

    def _kernel(
        self, queries: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor | None
    ) -> Tensor:
        """Attend to these blocks of keys and to the bias and zero keys, which are never masked."""
        extra = 0
        one_key = (*queries.shape[:2], 1, self.head_dim)
        if self.config.add_bias_kv:
            keys = [*keys, self._heads(self.bias_k, 1)[0].expand(one_key)]
            values = [*values, self._heads(self.bias_v, 1)[0].expand(one_key)]
            extra += 1
        if self.config.add_zero_attn:
            zero = queries.new_zeros(one_key)
            keys, values, extra = [*keys, zero], [*values, zero], extra + 1
        return F.scaled_dot_product_attention(
            queries,
            keys[0] if len(keys) == 1 else torch.cat(keys, dim=2),
            values[0] if len(values) == 1 else torch.cat(values, dim=2),
            F.pad(mask, (0, extra)) if mask is not None and extra else mask,
            dropout_p=self.config.dropout if self.training else 0.0,
        )

    def _heads(self, packed: Tensor, parts: int) -> list[Tensor]:
        """(T, B, parts * H * D) as `parts` tensors of (B, H, T, D)."""
        split = packed.unflatten(-1, (parts, -1, self.head_dim))
        return [part.permute(1, 2, 0, 3) for part in split.unbind(2)]


def _merged(attn_mask: Tensor | None, padding: Tensor | None, queries: Tensor) -> Tensor | None:
    """One additive mask that broadcasts to (B, H, T, S)."""
    if attn_mask is not None:
        attn_mask = convert_mask(attn_mask, queries.dtype)
        if attn_mask.dim() == 3:
            attn_mask = attn_mask.unflatten(0, queries.shape[:2])
    if padding is None:
        return attn_mask
    if attn_mask is None:
        return convert_mask(padding[:, None, None], queries.dtype)
    return torch.where(padding[:, None, None], -math.inf, attn_mask)


def _linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


class BlockSparseAttention(FusedAttention):
    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, first: int
    ) -> Tensor:
        size, count = self.config.block_size, queries.shape[2]
        layout = [
            tuple(row) for row in block_layout(self.config, first + count, keys.shape[2]).tolist()
        ]
        # Neighbouring queries that see the same blocks share one call of the kernel.
        rows = (layout[position // size] for position in range(first, first + count))
        runs = [(row, sum(1 for _ in run)) for row, run in groupby(rows)]
        lengths = [length for _, length in runs]

        # Split once instead of slicing: each slice allocates a full-size gradient in backward.
        key_blocks, value_blocks = keys.split(size, dim=2), values.split(size, dim=2)
        masks = (
            None if mask is None else mask.expand(*mask.shape[:-2], count, -1).split(lengths, -2)
        )
        outputs = []
        for index, block in enumerate(queries.split(lengths, dim=2)):
            kept = [column for column, exists in enumerate(runs[index][0]) if exists]
            if not kept and not (self.config.add_bias_kv or self.config.add_zero_attn):
                outputs.append(torch.zeros_like(block))
                continue
            part = None
            if masks is not None and kept:
                columns = masks[index].split(size, dim=-1)
                part = torch.cat([columns[column] for column in kept], dim=-1)
            seen = [key_blocks[c] for c in kept], [value_blocks[c] for c in kept]
            outputs.append(self._kernel(block, *seen, part))
        return torch.cat(outputs, dim=2)


def kept_ranges(plain: MultiheadAttention) -> list[tuple[int, int]]:
    """(start, length) along the heads' axis: one for each kept head, or one for them all."""
    if not plain.kept_heads:
        return [(0, plain.embed_dim)]
    return [(head * plain.head_dim, plain.head_dim) for head in plain.kept_heads]


def gathered(
    target: str, sources: list[str], ranges: list[tuple[int, int]], dim: int
) -> list[Link]:
    """Links for a `target` that holds `ranges` of each of `sources`, end to end along `dim`."""
    pieces = [Piece(name, dim, start, length) for name in sources for start, length in ranges]
    length = ranges[0][1]
    return [Link(piece, Piece(target, dim, n * length, length)) for n, piece in enumerate(pieces)]
