"""Rewrites of DistilGPT2 and MiniLM. Only building an entry imports transformers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Flash
from .mlps import GeluKernel
from .norms import LayerNormKernel
from .recipes import BF16, FP16, FP32, Recipe, Variant, Workload, derived, fault, sound
from .transformer import merge_heads, split_heads

PROSE = [
    "The ferry left the harbour an hour late because fog had settled over the bay, and the "
    "passengers on the upper deck could hear the gulls long before they could see them.",
    "To make the soup, soften two onions in butter, add the carrots and a litre of stock, and let "
    "everything simmer until the vegetables fall apart under the back of a spoon.",
]
QUERY_AND_PASSAGE = [
    "Why do the leaves of some trees turn red in autumn while others turn yellow?",
    "As the days shorten, trees break down the green pigment in their leaves, which uncovers the "
    "yellow ones, and some species make new red pigments from sugar.",
]


def _load(name: str, auto_class: str, texts: list[str], padding: bool) -> Workload:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(texts, padding=padding, truncation=True, max_length=30, return_tensors="pt")
    model = getattr(transformers, auto_class).from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", use_cache=False
    )
    return Workload(model, kwargs={key: batch[key] for key in ("input_ids", "attention_mask")})


def gpt2() -> Workload:
    return _load("distilbert/distilgpt2", "AutoModel", PROSE, padding=False)


def gpt2_with_head() -> Workload:
    return _load("distilbert/distilgpt2", "AutoModelForCausalLM", PROSE, padding=False)


def minilm() -> Workload:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return _load(name, "AutoModel", QUERY_AND_PASSAGE, padding=True)


class MeanPool(nn.Module):
    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        weights = mask[..., None].to(states.dtype)
        return F.normalize((states * weights).sum(1) / weights.sum(1), dim=-1)


class SentenceEncoder(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.pool = body, MeanPool()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        out: Tensor = self.pool(states, attention_mask)
        return out


def sentence_encoder() -> Workload:
    workload = minilm()
    return Workload(SentenceEncoder(workload.model), kwargs=workload.kwargs)


def by_class(
    workload: Callable[[], Workload], **rewrites: Callable[[Any, Variant], nn.Module]
) -> Recipe:
    """Replace modules by the name of their class, which needs no import of that class."""
    return Recipe(workload, tuple(rewrites), lambda old, v: rewrites[type(old).__name__](old, v))


class Gpt2Flash(nn.Module):
    """Causal attention for batches without padding."""

    def __init__(self, old: Any, variant: Variant) -> None:
        super().__init__()
        self.c_attn, self.c_proj, self.head_dim = old.c_attn, old.c_proj, old.head_dim
        self.flash = Flash(variant, causal=True)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        last = None if attention_mask is None else attention_mask[..., -1, :]
        if last is not None and not (last if last.dtype == torch.bool else last == 0).all():
            raise ValueError("this kernel takes no padding")
        q, k, v = (split_heads(x, self.head_dim) for x in self.c_attn(hidden_states).chunk(3, -1))
        return self.c_proj(merge_heads(self.flash(q, k, v))), None


class Gpt2Prescaled(nn.Module):
    """Transposes the packed projection and folds the score scale into its query rows."""

    def __init__(self, old: Any, variant: Variant) -> None:
        super().__init__()
        scale = torch.ones(3 * old.embed_dim)
        scale[: old.embed_dim] = old.scaling
        bias = old.c_attn.bias.float()
        if variant.flaw != "gpt2-score-scale-misses-query-bias":
            bias = bias * scale
        self.qkv_weight = derived((old.c_attn.weight.float() * scale).T, variant.dtype)
        self.qkv_bias = derived(bias, variant.dtype)
        self.c_proj, self.head_dim = old.c_proj, old.head_dim

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        packed = F.linear(hidden_states, self.qkv_weight, self.qkv_bias)
        q, k, v = (split_heads(x, self.head_dim) for x in packed.chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, attention_mask, scale=1.0)
        return self.c_proj(merge_heads(mixed)), None


class BertFlash(nn.Module):
    """Attention for batches that are padded on the right."""

    def __init__(self, old: Any, variant: Variant) -> None:
        super().__init__()
        self.query, self.key, self.value = old.query, old.key, old.value
        self.head_dim, self.flash = old.attention_head_size, Flash(variant, causal=False)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        projections = (self.query, self.key, self.value)
        q, k, v = (split_heads(project(hidden_states), self.head_dim) for project in projections)
        lengths = None
        if attention_mask is not None:
            lengths = (real := attention_mask[:, 0, 0] == 0).sum(-1)
            if (real[:, 1:] > real[:, :-1]).any():
                raise ValueError("this kernel takes padding on the right only")
            if self.flash.variant.flaw == "minilm-flash-reads-one-padding-key":
                lengths = (lengths + 1).clamp(max=k.shape[2])
        return merge_heads(self.flash(q, k, v, lengths)), None


class BertPacked(nn.Module):
    def __init__(self, old: Any, variant: Variant) -> None:
        super().__init__()
        weights = [old.query.weight, old.key.weight, old.value.weight]
        biases = [old.query.bias, old.key.bias, old.value.bias]
        if variant.flaw == "minilm-packing-drops-value-bias":
            biases[2] = torch.zeros_like(biases[2])
        self.qkv_weight = derived(torch.cat(weights), variant.dtype)
        self.qkv_bias = derived(torch.cat(biases), variant.dtype)
        self.head_dim = old.attention_head_size

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        packed = F.linear(hidden_states, self.qkv_weight, self.qkv_bias)
        q, k, v = (split_heads(x, self.head_dim) for x in packed.chunk(3, -1))
        return merge_heads(F.scaled_dot_product_attention(q, k, v, attention_mask)), None


class BertLateBias(nn.Module):
    """Moves the projection's bias into the addition of the residual."""

    def __init__(self, old: Any, variant: Variant) -> None:
        super().__init__()
        self.dense, self.LayerNorm, self.variant = old.dense, old.LayerNorm, variant

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        twice = self.variant.flaw == "minilm-output-bias-added-twice"
        product = F.linear(hidden_states, self.dense.weight, self.dense.bias if twice else None)
        total = product.float() + self.dense.bias.float() + input_tensor.float()
        out: Tensor = self.LayerNorm(total.to(product.dtype))
        return out


class BertLateValueBias(nn.Module):
    """Attention weights sum to one, so the value bias can join the output projection's."""

    def __init__(self, old: Any, _variant: Variant) -> None:
        super().__init__()
        self.self, self.output = old.self, old.output

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        inner, dense = self.self, self.output.dense
        values = F.linear(hidden_states, inner.value.weight)
        parts = (inner.query(hidden_states), inner.key(hidden_states), values)
        q, k, v = (split_heads(x, inner.attention_head_size) for x in parts)
        mixed = merge_heads(F.scaled_dot_product_attention(q, k, v, attention_mask))
        out = F.linear(mixed, dense.weight, dense(inner.value.bias))
        return self.output.LayerNorm(out + hidden_states), None


class ProductPool(nn.Module):
    """Pools with one product; normalising makes the division by the length needless."""

    def __init__(self, _old: MeanPool, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        if self.variant.flaw == "minilm-pooling-includes-padding":
            mask = torch.ones_like(mask)
        return F.normalize((mask[:, None].to(states.dtype) @ states)[:, 0], dim=-1)


ENTRIES = (
    fault(
        "gpt2-gelu-kernel-uses-sigmoid-form",
        "One layer's kernel computes x * sigmoid(1.702 x) instead of the tanh form of GELU.",
        by_class(gpt2, NewGELUActivation=GeluKernel),
        BF16,
        "h.2.mlp.act",
    ),
    fault(
        "gpt2-flash-skips-mask-on-last-tile",
        "In one layer, the last tile of queries sees the later keys of its own tile.",
        by_class(gpt2_with_head, GPT2Attention=Gpt2Flash),
        BF16,
        "transformer.h.4.attn",
    ),
    fault(
        "gpt2-norm-bias-gradient-scaled-by-gain",
        "One norm sums its bias gradient after multiplying by the gain.",
        by_class(gpt2, LayerNorm=LayerNormKernel),
        FP32,
        "h.3.ln_2",
    ),
    fault(
        "gpt2-score-scale-misses-query-bias",
        "One layer folds the score scale into its query weights but not its query bias.",
        by_class(gpt2, GPT2Attention=Gpt2Prescaled),
        BF16,
        "h.5.attn",
    ),
    fault(
        "minilm-flash-reads-one-padding-key",
        "One layer takes each sequence to be one token longer than it is.",
        by_class(minilm, BertSelfAttention=BertFlash),
        BF16,
        "encoder.layer.1.attention.self",
    ),
    fault(
        "minilm-packing-drops-value-bias",
        "One layer's packed projection has zeros in place of the value bias.",
        by_class(minilm, BertSelfAttention=BertPacked),
        FP16,
        "encoder.layer.3.attention.self.value",
    ),
    fault(
        "minilm-output-bias-added-twice",
        "One layer adds a bias with the residual and still adds it in the projection.",
        by_class(minilm, BertOutput=BertLateBias),
        BF16,
        "encoder.layer.4.output",
    ),
    fault(
        "minilm-pooling-includes-padding",
        "The sentence embedding averages over padding as well as text.",
        Recipe(sentence_encoder, MeanPool, ProductPool),
        FP32,
        "pool",
    ),
    sound(
        "gpt2-flash",
        "A tiled causal kernel in every layer of DistilGPT2.",
        by_class(gpt2_with_head, GPT2Attention=Gpt2Flash),
        BF16,
    ),
    sound(
        "gpt2-norm-and-gelu-kernels",
        "Fused layer norms and GELUs throughout DistilGPT2.",
        by_class(gpt2, LayerNorm=LayerNormKernel, NewGELUActivation=GeluKernel),
        FP32,
    ),
    sound(
        "gpt2-score-scale-folded-into-queries",
        "The score scale moves into a transposed projection, before torch's fused attention.",
        by_class(gpt2, GPT2Attention=Gpt2Prescaled),
        BF16,
    ),
    sound(
        "minilm-packed-qkv",
        "One packed projection and torch's fused attention in every layer of MiniLM.",
        by_class(minilm, BertSelfAttention=BertPacked),
        FP16,
    ),
    sound(
        "minilm-flash-with-lengths",
        "A tiled kernel that takes sequence lengths in place of a padding mask.",
        by_class(sentence_encoder, BertSelfAttention=BertFlash),
        BF16,
    ),
    sound(
        "minilm-value-bias-moved-past-attention",
        "Each value bias is applied after attention, through the output projection.",
        by_class(minilm, BertAttention=BertLateValueBias),
        BF16,
    ),
)
