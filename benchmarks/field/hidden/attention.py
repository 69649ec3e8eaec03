"""Opaque attention kernels."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..unseen.opaque import Array, rounded
from .launching import Single, pad_to, run
from .models import HEAD, Core, decoder, encoder
from .planting import planted, rewritten

BLOCK = 16


class Flash(Core):
    built_for = torch.bfloat16

    def kv_head(self, heads: int, kv_heads: int) -> Array:
        return np.arange(heads) // (heads // kv_heads)

    def keys(self, mask: Array) -> Array:
        return mask

    def band(self, distance: Array, window: int) -> Array:
        return (distance >= 0) & (distance < window)

    def fold(self, total: Array, owner: Array, per_head: Array) -> None:
        for head, kv in enumerate(owner):
            total[:, kv] += per_head[:, head]

    def kernel(self, q: Array, k: Array, v: Array, mask: Array) -> Single:
        length = q.shape[2]
        owner = self.kv_head(q.shape[1], k.shape[1])
        keys, values = (pad_to(t[:, owner], BLOCK, 2) for t in (k, v))
        mask = np.broadcast_to(mask, (q.shape[0], length))
        allowed = pad_to(self.keys(mask), BLOCK, 1)[:, None, None, :]
        if self.window is not None:
            distance = np.arange(length)[:, None] - np.arange(keys.shape[2])
            allowed = allowed & self.band(distance, self.window)
        scale = HEAD**-0.5
        scores = np.where(allowed, q @ keys.mT * scale, np.finfo(np.float32).min)
        p = np.exp(scores - scores.max(-1, keepdims=True))
        p = p / p.sum(-1, keepdims=True) * allowed

        def backward(dy: Array) -> Sequence[Array]:
            dp = dy @ values.mT
            ds = p * (dp - (dp * p).sum(-1, keepdims=True)) * scale
            dk, dv = np.zeros_like(k), np.zeros_like(v)
            self.fold(dk, owner, (ds.mT @ q)[:, :, :length])
            self.fold(dv, owner, (p.mT @ dy)[:, :, :length])
            return ds @ keys, dk, dv

        return rounded(p, self.built_for) @ values, backward

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return run(self.kernel, self.built_for, q, k, v, mask.bool())


class HalfFlash(Flash):
    built_for = torch.float16


class AlignedFlash(Flash):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if q.shape[2] % 8:
            raise ValueError(f"the length must be a multiple of 8, not {q.shape[2]}")
        return super().forward(q, k, v, mask)


class PlannedFlash(HalfFlash):
    plans: dict[Hashable, Array] | None = None

    def signature(self, mask: Array) -> Hashable:
        return mask.shape, mask.tobytes()

    def keys(self, mask: Array) -> Array:
        if self.plans is None:
            self.plans = {}
        return self.plans.setdefault(self.signature(mask), mask.copy())


class ShapePlannedFlash(PlannedFlash):
    def signature(self, mask: Array) -> Hashable:
        return tuple(mask.shape)


class VarlenFlash(HalfFlash):
    def keys(self, mask: Array) -> Array:
        prefix: Array = np.arange(mask.shape[1]) < mask.sum(1, keepdims=True)
        return prefix


class TiledFlash(Flash):
    def kv_head(self, heads: int, kv_heads: int) -> Array:
        return np.arange(heads) % kv_heads


class StoringFlash(Flash):
    def fold(self, total: Array, owner: Array, per_head: Array) -> None:
        for head, kv in enumerate(owner):
            total[:, kv] = per_head[:, head]


class InclusiveFlash(HalfFlash):
    def band(self, distance: Array, window: int) -> Array:
        return (distance >= 0) & (distance <= window)


ENTRIES = (
    planted(
        "mask-as-lengths",
        "Attention reduces the key mask to a count per row and attends to that many leading keys, "
        "which is wrong when the mask has left padding or holes.",
        partial(encoder, torch.float16),
        "layers.0.attention.core",
        VarlenFlash,
        HalfFlash,
    ),
    planted(
        "plan-keyed-by-shape",
        "Attention caches its key mask by shape alone, so a later call with a different mask of "
        "the same shape uses the earlier call's mask.",
        partial(encoder, torch.float16, 3),
        "layers.1.attention.core",
        ShapePlannedFlash,
        PlannedFlash,
    ),
    planted(
        "kv-heads-tiled",
        "Attention pairs query head h with key and value head h % kv_heads instead of "
        "h // group_size.",
        partial(decoder, torch.bfloat16),
        "layers.1.attention.core",
        TiledFlash,
        Flash,
    ),
    planted(
        "kv-gradient-stored",
        "Attention's backward pass stores the key and value gradients of each query head instead "
        "of adding them, so only the last head of each group counts.",
        partial(decoder, torch.bfloat16, 3),
        "layers.1.attention.core",
        StoringFlash,
        Flash,
    ),
    planted(
        "window-one-too-wide",
        "Attention's sliding window includes its far edge, so a query sees 9 keys instead of 8.",
        partial(decoder, torch.float16),
        "layers.0.attention.core",
        InclusiveFlash,
        HalfFlash,
    ),
    rewritten(
        "attention-pads-keys",
        "Attention pads the keys to a block of 16, masks the padding and rounds its weights.",
        partial(encoder, torch.float16),
        Core,
        HalfFlash,
    ),
    rewritten(
        "attention-refuses-lengths",
        "Attention raises ValueError unless the length is a multiple of 8.",
        partial(decoder, torch.bfloat16),
        Core,
        AlignedFlash,
    ),
    rewritten(
        "plan-keyed-by-content",
        "Attention caches its key mask by shape and content.",
        partial(encoder, torch.float16, 3),
        Core,
        PlannedFlash,
    ),
)
