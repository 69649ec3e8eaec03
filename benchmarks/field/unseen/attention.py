"""Tiled and fused attention."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch, rounded
from .recipes import BF16, FP16, FP32, Recipe, Variant, derived, fault, sound
from .transformer import HEAD_DIM, Attention, decoder, encoder, merge_heads, split_heads

TILE = 16
MASKED = -1e30


@dataclass(frozen=True)
class Flash:
    """Attention by online softmax over tiles of keys; the backward pass recomputes scores."""

    variant: Variant
    causal: bool
    window: int = 0
    cap: float = 0.0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            lengths = torch.full((k.shape[0],), k.shape[2])
        return launch(self.kernel, self.variant.dtype, q, k, v, lengths)[0]

    def scores(self, q: Array, k: Array, lengths: Array, start: int) -> tuple[Array, Array]:
        """Return one tile's masked scores, and their slope in the plain dot products."""
        scale = q.shape[-1] ** -0.5
        scores = q @ k[:, :, start : start + TILE].swapaxes(-1, -2) * scale
        slope = np.full_like(scores, scale)
        if self.cap:
            squashed = np.tanh(scores / self.cap)
            scores = self.cap * squashed
            if self.variant.flaw != "flash-backward-ignores-soft-cap":
                slope *= 1 - squashed**2
        keys = np.arange(start, start + TILE)
        visible = keys < lengths[:, None, None, None]
        if self.variant.flaw == "flash-attends-to-tile-padding":
            visible = np.ones_like(visible)
        if self.causal:
            age = np.arange(q.shape[2])[:, None] - keys
            if self.variant.flaw == "gpt2-flash-skips-mask-on-last-tile" and (
                start + TILE == k.shape[2]
            ):
                age[start:] = 0
            visible = visible & (age >= 0) & (age < (self.window or q.shape[2]))
        return np.where(visible, scores, MASKED), slope

    def kernel(self, q: Array, k: Array, v: Array, lengths: Array) -> Result:
        dtype, flaw = self.variant.dtype, self.variant.flaw
        batch, key_heads, length, size = k.shape
        group = q.shape[1] // key_heads
        padding = ((0, 0), (0, 0), (0, -length % TILE), (0, 0))
        k, v = (np.pad(x.repeat(group, 1), padding) for x in (k, v))

        peak = np.full_like(q[..., :1], MASKED)
        total, out = np.zeros_like(peak), np.zeros_like(q)
        for start in range(0, length, TILE):
            scores, _ = self.scores(q, k, lengths, start)
            new_peak = np.maximum(peak, scores.max(-1, keepdims=True))
            shrink, p = np.exp(peak - new_peak), np.exp(scores - new_peak)
            total = total * shrink + p.sum(-1, keepdims=True)
            if flaw != "flash-never-rescales-accumulator":
                out *= shrink
            out += rounded(p, dtype) @ v[:, :, start : start + TILE]
            peak = new_peak
        out = rounded(out / total, dtype)
        log_total = peak + np.log(total)

        def backward(grad: Array) -> tuple[Array, ...]:
            dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
            delta = (grad * out).sum(-1, keepdims=True)
            for start in range(0, length, TILE):
                tile = np.s_[:, :, start : start + TILE]
                scores, slope = self.scores(q, k, lengths, start)
                p = np.exp(scores - log_total)
                ds = p * (grad @ v[tile].swapaxes(-1, -2) - delta) * slope
                dq += ds @ k[tile]
                dk[tile] = ds.swapaxes(-1, -2) @ q
                dv[tile] = rounded(p, dtype).swapaxes(-1, -2) @ grad
            shape = (batch, key_heads, group, length, size)
            dk, dv = (x[:, :, :length].reshape(shape) for x in (dk, dv))
            if flaw == "flash-backward-overwrites-shared-key-gradient":
                return dq, dk[:, :, -1], dv.sum(2)
            return dq, dk.sum(2), dv.sum(2)

        return (out,), backward


class NewCore(nn.Module):
    """Keeps the projections of `Attention`; a subclass replaces what lies between them."""

    def __init__(self, old: Attention, variant: Variant) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o, self.rope = old.q, old.k, old.v, old.o, old.rope
        self.causal, self.window, self.cap = old.causal, old.window, old.cap
        self.group, self.variant = old.group, variant

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (split_heads(project(x)) for project in (self.q, self.k, self.v))
        out: Tensor = self.o(merge_heads(self.attend(self.rope(q), self.rope(k), v)))
        return out


class FlashAttention(NewCore):
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return Flash(self.variant, self.causal, self.window, self.cap)(q, k, v)


class BandedAttention(NewCore):
    """Gives each tile of queries only the keys that its window can reach."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        reach = self.window if self.variant.flaw == "window-one-key-too-wide" else self.window - 1
        positions = torch.arange(q.shape[2])
        tiles = []
        for start in range(0, q.shape[2], TILE):
            queries, keys = slice(start, start + TILE), slice(max(0, start - reach), start + TILE)
            age = positions[queries, None] - positions[keys]
            mask = (age >= 0) & (age <= reach)
            tile = F.scaled_dot_product_attention(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, enable_gqa=True
            )
            tiles.append(tile)
        return torch.cat(tiles, 2)


class SplitKeyAttention(NewCore):
    """Attends to three ranges of keys apart, in base 2, and merges by log-sum-exp."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outs, logs = [], []
        for keys, values in zip(k.chunk(3, 2), v.chunk(3, 2), strict=True):
            scores = q @ keys.mT * (HEAD_DIM**-0.5 * math.log2(math.e))
            peak = scores.amax(-1, keepdim=True).detach()
            p = torch.exp2(scores - peak)
            total = p.sum(-1, keepdim=True)
            outs.append(p @ values / total)
            logs.append(peak + total.log2())
        to_natural = 1.0 if self.variant.flaw == "split-keys-merged-in-wrong-base" else math.log(2)
        return ((torch.stack(logs) * to_natural).softmax(0) * torch.stack(outs)).sum(0)


class PackedAttention(nn.Module):
    """One projection for queries, keys and values, then torch's fused attention."""

    def __init__(self, old: Attention, variant: Variant) -> None:
        super().__init__()
        parts = [old.q.weight, old.k.weight, old.v.weight]
        self.qkv = derived(torch.cat([*parts]), variant.dtype)
        self.sizes = [len(part) for part in parts]
        self.o, self.rope, self.group, self.variant = old.o, old.rope, old.group, variant

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = map(split_heads, torch.split(F.linear(x, self.qkv), self.sizes, -1))
        q, k = self.rope(q), self.rope(k)
        if self.variant.flaw == "key-heads-tiled-not-interleaved":
            k, v = (t.repeat(1, self.group, 1, 1) for t in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out: Tensor = self.o(merge_heads(mixed))
        return out


ENTRIES = (
    fault(
        "flash-never-rescales-accumulator",
        "One layer's online softmax rescales its denominator but not its numerator.",
        Recipe(partial(decoder, 6), Attention, FlashAttention),
        BF16,
        "layers.4.attn",
    ),
    fault(
        "flash-backward-overwrites-shared-key-gradient",
        "In one layer, query heads that share a key head overwrite each other's key gradient.",
        Recipe(partial(decoder, 4), Attention, FlashAttention),
        BF16,
        "layers.2.attn",
    ),
    fault(
        "flash-attends-to-tile-padding",
        "One layer pads 61 keys to 64 with zeros and leaves the padding unmasked.",
        Recipe(partial(encoder, 5, 61), Attention, FlashAttention, only="layers.1.attn"),
        FP16,
        "layers.1.attn",
    ),
    fault(
        "flash-backward-ignores-soft-cap",
        "One layer's backward pass leaves out the derivative of the tanh that caps its scores.",
        Recipe(partial(decoder, 3, cap=15.0), Attention, FlashAttention),
        BF16,
        "layers.1.attn",
    ),
    fault(
        "window-one-key-too-wide",
        "One layer's sliding window holds 25 keys instead of 24.",
        Recipe(partial(decoder, 8, 64, window=24), Attention, BandedAttention),
        BF16,
        "layers.5.attn",
    ),
    fault(
        "key-heads-tiled-not-interleaved",
        "One layer expands its key and value heads with repeat instead of repeat_interleave.",
        Recipe(partial(decoder, 10), Attention, PackedAttention),
        BF16,
        "layers.7.attn",
    ),
    fault(
        "split-keys-merged-in-wrong-base",
        "One layer merges partial attention as if its base-2 log-sum-exp were in base e.",
        Recipe(partial(encoder, 6), Attention, SplitKeyAttention),
        FP32,
        "layers.3.attn",
    ),
    sound(
        "flash-causal-grouped",
        "A tiled causal kernel with shared key heads in all eight layers.",
        Recipe(partial(decoder, 8), Attention, FlashAttention),
        BF16,
    ),
    sound(
        "flash-ragged-length",
        "A tiled kernel on a length that is no multiple of its tile.",
        Recipe(partial(encoder, 5, 61), Attention, FlashAttention),
        FP16,
    ),
    sound(
        "flash-window-and-soft-cap",
        "A tiled kernel with a sliding window and capped scores.",
        Recipe(partial(decoder, 3, window=24, cap=15.0), Attention, FlashAttention),
        BF16,
    ),
    sound(
        "packed-qkv-fused-attention",
        "One packed projection and torch's fused attention in all twelve layers.",
        Recipe(partial(decoder, 12), Attention, PackedAttention),
        BF16,
    ),
    sound(
        "split-keys-in-base-two",
        "Attention over three ranges of keys with exp2, merged by log-sum-exp.",
        Recipe(partial(encoder, 6), Attention, SplitKeyAttention),
        FP32,
    ),
)
