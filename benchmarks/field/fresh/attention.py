"""Attention."""

from functools import partial

import torch
from torch.autograd.function import once_differentiable

from .build import BF16, FP16, fault, functions, fused, load, sound, swapped
from .decoder import Core, attend, padded, plain, share_heads

BLOCK = 32


class TiledHeads(Core):
    def forward(self, q, k, v, mask):
        allowed = self.allowed(mask)
        heads = torch.arange(q.shape[1]) % k.shape[1]
        return fused(lambda q, k, v: attend(q, k[:, heads], v[:, heads], allowed), q, k, v)


class GroupedHeads(Core):
    def forward(self, q, k, v, mask):
        grouped = q.unflatten(1, (k.shape[1], -1))
        scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped, k) * q.shape[-1] ** -0.5
        weights = scores.masked_fill(~self.allowed(mask)[:, :, None], -torch.inf).softmax(-1)
        return torch.einsum("bhgqk,bhkd->bhgqd", weights, v).flatten(1, 2)


def online_attention(q, k, v, allowed, rescale):
    k, v = share_heads(k, q), share_heads(v, q)
    peak = torch.full_like(q[..., :1], -torch.inf)
    total, out = torch.zeros_like(peak), 0
    for start in range(0, k.shape[2], BLOCK):
        block = slice(start, start + BLOCK)
        scores = q @ k[:, :, block].mT * q.shape[-1] ** -0.5
        scores = scores.masked_fill(~allowed[..., block], -torch.inf)
        previous, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        shift = peak.masked_fill(peak.isneginf(), 0)
        weights, correction = (scores - shift).exp(), (previous - shift).exp()
        total = total * correction + weights.sum(-1, keepdim=True)
        out = (out * correction if rescale else out) + weights @ v[:, :, block]
    return out / total


class Online(Core):
    rescale = True

    def forward(self, q, k, v, mask):
        body = partial(online_attention, allowed=self.allowed(mask), rescale=self.rescale)
        return fused(body, q, k, v)


class OnlineUnscaled(Online):
    rescale = False


class ByLengths(Core):
    def forward(self, q, k, v, mask):
        prefix = torch.arange(mask.shape[-1]) < mask.bool().sum(-1, keepdim=True)
        return fused(partial(attend, allowed=self.allowed(prefix)), q, k, v)


class InclusiveWindow(Core):
    def allowed(self, mask):
        length = mask.shape[-1]
        band = torch.ones(length, length, dtype=torch.bool).tril().triu(-self.window)
        return band & (mask.bool()[:, None, None, :] | torch.eye(length, dtype=torch.bool))


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale_keys):
        ctx.save_for_backward(q, k, v)
        ctx.scale_keys = scale_keys
        return attention(*load(q, k, v)).to(q.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, grad = load(*ctx.saved_tensors, grad)
        scale = q.shape[-1] ** -0.5
        weights = (q @ k.mT * scale).softmax(-1)
        d_weights = grad @ v.mT
        d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
        d_keys = d_scores.mT @ q
        if ctx.scale_keys:
            d_keys = d_keys * scale
        return d_scores @ k * scale, d_keys, weights.mT @ grad, None


def causal(q, k, v):
    """The queries are the last tokens of the sequence of keys."""
    queries, keys = q.shape[-2], k.shape[-2]
    allowed = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return attend(q, k, v, allowed)


def causal_sdpa(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def capped(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (50 * torch.tanh(scores / 50)).softmax(-1) @ v


def capped_early(q, k, v):
    scores = 50 * torch.tanh(q @ k.mT / 50)
    return (scores * q.shape[-1] ** -0.5).softmax(-1) @ v


def qkv():
    return tuple(torch.randn(2, 2, 16, 16) for _ in range(3))


ENTRIES = [
    fault(
        "gqa-heads-tiled",
        "Query heads are mapped to key heads by remainder rather than by quotient.",
        swapped(plain, "layers.1.attn.core", TiledHeads, BF16),
    ),
    fault(
        "online-softmax-stale-accumulator",
        "The output accumulator is not rescaled when a later block of 32 keys raises the maximum.",
        swapped(plain, "layers.0.attn.core", OnlineUnscaled, FP16),
    ),
    fault(
        "mask-read-as-lengths",
        "The key mask is reduced to lengths, which is wrong unless padding is on the right.",
        swapped(padded, "layers.0.attn.core", ByLengths, BF16),
    ),
    fault(
        "sliding-window-one-wider",
        "The window admits 97 keys rather than 96, which shows on longer sequences only.",
        swapped(padded, "layers.1.attn.core", InclusiveWindow),
    ),
    fault(
        "attention-key-gradient-unscaled",
        "The backward pass leaves the softmax scale out of the gradient of the keys.",
        functions(attention, lambda q, k, v: Flash.apply(q, k, v, False), qkv, FP16),
    ),
    fault(
        "causal-mask-top-left",
        "The causal mask is aligned top left, which is wrong with fewer queries than keys.",
        functions(causal, causal_sdpa, qkv),
    ),
    fault(
        "softcap-before-scale",
        "The scores are soft-capped before the softmax scale rather than after it.",
        functions(capped, capped_early, qkv),
    ),
    sound(
        "online-softmax",
        "Attention by blocks of keys with a running maximum.",
        swapped(padded, "layers.1.attn.core", Online, FP16),
    ),
    sound(
        "gqa-without-copies",
        "Query heads are grouped, so keys and values are not repeated.",
        swapped(padded, "layers.0.attn.core", GroupedHeads),
    ),
    sound(
        "attention-recomputed-backward",
        "A hand-written backward pass recomputes the attention weights.",
        functions(attention, lambda q, k, v: Flash.apply(q, k, v, True), qkv, BF16),
    ),
]
