"""GPT-2 as Graphcore's training wrapper arranges it, with every option of the config honoured."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import EncoderDecoderCache
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from parity.models.attention import attend, split_heads, wide
from parity.models.gpt2_lm import OptimizedOptions
from parity.models.gpt2_lm.model import CACHE
from parity.models.tokens import IGNORED_LABEL
from parity.sides.torch.context import Context
from parity.sides.torch.weights.links import Link, Piece


class SplitEmbedding(nn.Module):
    """An embedding stored as several parameters, each holding a range of rows."""

    def __init__(self, plain: nn.Embedding, count: int) -> None:
        super().__init__()
        self.size = plain.num_embeddings
        self.rows = math.ceil(self.size / count)
        ranges = plain.weight.detach().split(self.rows)
        self.pieces = nn.ParameterList(nn.Parameter(rows.clone()) for rows in ranges)
        self.weight_links = [
            Link(Piece("weight", 0, index * self.rows, len(rows)), Piece(f"pieces.{index}"))
            for index, rows in enumerate(ranges)
        ]

    def forward(self, ids: Tensor) -> Tensor:
        # An id outside the vocabulary goes to the first or last piece, so its lookup still raises.
        owner = (ids // self.rows).clamp(0, len(self.pieces) - 1)
        found: Tensor = self.pieces[0].new_zeros(())
        for index, piece in enumerate(self.pieces):
            owned = owner == index
            rows = F.embedding(torch.where(owned, ids - index * self.rows, 0), piece)
            found = torch.where(owned[..., None], rows, found)
        return found


class SplitHead(nn.Module):
    """Computes the logits with one matmul for each range of the vocabulary. `source` is the head's
    weight, or the split embedding if the two are tied."""

    def __init__(self, source: nn.Parameter | SplitEmbedding, count: int) -> None:
        super().__init__()
        if isinstance(source, SplitEmbedding):
            # In a tuple, so that the pieces are registered once, under the embedding's name.
            self.tied: tuple[SplitEmbedding, ...] = (source,)
            self.rows = math.ceil(source.size / count)
        else:
            self.tied, self.weight = (), source
            self.rows = math.ceil(len(source) / count)

    def forward(self, hidden: Tensor) -> Tensor:
        tables = self.tied[0].pieces if self.tied else [self.weight]
        ranges = (rows for table in tables for rows in table.split(self.rows))
        return torch.cat([F.linear(hidden, rows) for rows in ranges], dim=-1)


class SlicedCrossEntropy(torch.autograd.Function):
    """Summed cross-entropy of (N, V) logits. The plain loss keeps a float32 log-softmax of them
    all, and its backward pass makes two more such matrices. This holds one slice at a time."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.tokens = tokens
        sums = [
            F.cross_entropy(rows.to(wide(rows.dtype)), wanted, reduction="sum")
            for rows, wanted in zip(logits.split(tokens), labels.split(tokens), strict=True)
        ]
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.tokens):
            part = slice(start, start + ctx.tokens)
            wanted = labels[part, None]
            rows = logits[part].softmax(-1, dtype=wide(logits.dtype))
            rows.scatter_add_(1, wanted.clamp(min=0), rows.new_full(wanted.shape, -1))
            gradient[part] = rows.mul_(upstream).masked_fill_(wanted == IGNORED_LABEL, 0)
        return gradient, None, None


def sliced_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    tokens: int,
    num_items_in_batch: Tensor | int | None = None,
    **unused: Any,
) -> Tensor:
    """A `loss_function` for transformers: the mean over all labels that are not ignored."""
    following = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL).flatten()
    total: Tensor = SlicedCrossEntropy.apply(logits.flatten(0, -2), following, tokens)  # type: ignore[no-untyped-call]
    if num_items_in_batch is None:
        return total / (following != IGNORED_LABEL).sum()
    return total / num_items_in_batch


class OptimizedAttention(nn.Module):
    """Takes the place of `GPT2Attention`. Causality and padding come in the additive mask."""

    c_attn: nn.Module
    q_attn: nn.Module
    c_proj: nn.Module
    attn_dropout: nn.Dropout
    resid_dropout: nn.Dropout

    def __init__(self, plain: Any, config: Any, layer: int) -> None:
        super().__init__()
        for name, child in plain.named_children():
            self.add_module(name, child)
        self.layer = layer
        self.heads: int = config.n_head
        self.upcast: bool = config.reorder_and_upcast_attn
        self.scale: float = (
            (config.n_embd // self.heads) ** -0.5 if config.scale_attn_weights else 1
        )
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        if encoder_hidden_states is not None:
            (query,) = split_heads(self.q_attn(hidden_states), 1, self.heads)
            key, value = split_heads(self.c_attn(encoder_hidden_states), 2, self.heads)
            attention_mask = encoder_attention_mask
        else:
            query, key, value = split_heads(self.c_attn(hidden_states), 3, self.heads)
            if (cache := kwargs.get(CACHE)) is not None:
                if isinstance(cache, EncoderDecoderCache):
                    cache = cache.self_attention_cache
                key, value = cache.update(key, value, self.layer)
        if self.upcast:
            query, key = query.to(wide(query.dtype)), key.to(wide(key.dtype))
        dropout = self.attn_dropout.p if self.attn_dropout.training else 0.0
        merged = attend(query, key, value, attention_mask, scale=self.scale, dropout=dropout)
        return self.resid_dropout(self.c_proj(merged)), None


class RecomputedBlock(GPT2Block):
    """A layer that keeps only its input for the backward pass, in eval mode too."""

    def __init__(self, plain: nn.Module) -> None:
        nn.Module.__init__(self)
        for name, child in plain.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states: Any, cache: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Do not recompute with a cache: the second run would append to it again.
        if cache is not None or not torch.is_grad_enabled():
            return super().forward(hidden_states, cache, *args, **kwargs)
        layer = partial(super().forward, **kwargs)
        return checkpoint(layer, hidden_states, None, *args, use_reentrant=False)


def build(module: Any, context: Context) -> Any:
    options: OptimizedOptions = context.options
    config, body = module.config, module.transformer
    for layer, block in enumerate(body.h):
        block.attn = OptimizedAttention(block.attn, config, layer)
        if config.add_cross_attention:
            block.crossattention = OptimizedAttention(block.crossattention, config, layer)
        if config.activation_function == "gelu_new":
            # The same formula in one kernel, where transformers spells it out in eight.
            block.mlp.act = nn.GELU(approximate="tanh")
        if options.recompute:
            body.h[layer] = RecomputedBlock(block)

    tied = module.lm_head.weight is body.wte.weight
    if options.embedding_pieces > 1:
        body.wte = SplitEmbedding(body.wte, options.embedding_pieces)
    if tied and options.embedding_pieces > 1:
        module.lm_head = SplitHead(body.wte, options.head_pieces)
    elif options.head_pieces > 1:
        module.lm_head = SplitHead(module.lm_head.weight, options.head_pieces)
    if options.loss_slice:
        module.loss_function = partial(sliced_loss, tokens=options.loss_slice)
    return module.train(module.training)
