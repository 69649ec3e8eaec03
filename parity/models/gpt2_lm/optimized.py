"""GPT-2 as Graphcore's training wrapper arranges it, with every option of the config honoured."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import EncoderDecoderCache
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from parity.models.attention import attend, split_heads, wide
from parity.models.gpt2_lm.model import CACHE
from parity.models.gpt2_lm.pieces import SplitEmbedding, SplitHead
from parity.models.gpt2_lm.settings import OptimizedOptions
from parity.models.gpt2_lm.sliced_loss import sliced_loss
from parity.sides.torch.context import Context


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
