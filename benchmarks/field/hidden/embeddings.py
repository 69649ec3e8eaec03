"""Pooled embeddings and their kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..unseen.opaque import Array, rows
from .launching import Single, run
from .models import wide
from .planting import Hosted, planted, rewritten

WIDTH = 32
ITEMS = 64
SLOTS = 48


class MeanPool(nn.Module):
    """Averages each bag's leading items. An empty bag gives zero."""

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        keep = (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]
        return ((wide(x) * keep).sum(1) / keep.sum(1).clamp_min(1)).to(x)


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(ITEMS, WIDTH)
        self.pool = MeanPool()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        return torch.tanh(self.project(self.pool(self.embed(items), lengths)))


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList([Tower(), Tower()])
        self.head = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, items: Tensor, lengths: Tensor) -> Tensor:
        scores: Tensor = self.head(torch.cat([tower(items, lengths) for tower in self.towers], -1))
        return scores


def ranker(dtype: torch.dtype) -> Hosted:
    return Ranker().to(dtype), (torch.randint(ITEMS, (8, 16)), torch.randint(4, 17, (8,)))


class FusedPool(MeanPool):
    def counts(self, lengths: Array) -> Array:
        return lengths

    def total(self, terms: Array) -> Array:
        out: Array = terms.sum(1)
        return out

    def kernel(self, x: Array, lengths: Array) -> Single:
        keep = (np.arange(x.shape[1]) < self.counts(lengths)[:, None])[..., None]
        divisor = np.maximum(keep.sum(1), 1).astype(np.float32)

        def backward(dy: Array) -> Sequence[Array]:
            return [(dy / divisor)[:, None] * keep]

        return self.total(x * keep) / divisor, backward

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        if lengths.is_floating_point() or lengths.shape != x.shape[:1]:
            raise ValueError("expected one integer length for each bag")
        return run(self.kernel, torch.bfloat16, x, lengths)


class DoWhilePool(FusedPool):
    def counts(self, lengths: Array) -> Array:
        at_least_one: Array = np.maximum(lengths, 1)
        return at_least_one


class RingPool(FusedPool):
    """Accumulates in a ring of workspaces, so that calls in flight never share one."""

    ring: Array | None = None
    calls = 0

    def prepare(self, slot: Array) -> None:
        slot.fill(0)

    def total(self, terms: Array) -> Array:
        size = terms.shape[0] * terms.shape[2]
        if self.ring is None or self.ring.shape[1] < size:
            self.ring = np.zeros((SLOTS, size), np.float32)
        slot = self.ring[self.calls % SLOTS, :size].reshape(terms.shape[0], terms.shape[2])
        self.calls += 1
        self.prepare(slot)
        slot += terms.sum(1)
        return slot


class UnclearedRingPool(RingPool):
    def prepare(self, slot: Array) -> None:
        pass


class FusedEmbedding(nn.Embedding):
    def scatter(self, table: Array, items: Array, dy: Array) -> None:
        np.add.at(table, items, dy)

    def kernel(self, weight: Array, items: Array) -> Single:
        def backward(dy: Array) -> Sequence[Array]:
            table = np.zeros_like(weight)
            self.scatter(table, items.ravel(), rows(dy))
            return [table]

        return weight[items], backward

    def forward(self, items: Tensor) -> Tensor:
        return run(self.kernel, torch.float16, self.weight, items)


class RacyEmbedding(FusedEmbedding):
    def scatter(self, table: Array, items: Array, dy: Array) -> None:
        table[items] += dy


ENTRIES = (
    planted(
        "empty-bag-reads-one",
        "Pooling always reads at least one item, so a bag of length 0 gives its first padding "
        "item instead of zero.",
        partial(ranker, torch.bfloat16),
        "towers.1.pool",
        DoWhilePool,
        FusedPool,
    ),
    planted(
        "ring-never-cleared",
        "Pooling accumulates into a ring of 48 workspaces that are zeroed only when allocated, so "
        "from the 49th call on it adds an earlier call's sums.",
        partial(ranker, torch.bfloat16),
        "towers.0.pool",
        UnclearedRingPool,
        RingPool,
    ),
    planted(
        "scatter-without-atomics",
        "The embedding's backward pass keeps one contribution for each repeated index instead of "
        "their sum.",
        partial(ranker, torch.float16),
        "towers.1.embed",
        RacyEmbedding,
        FusedEmbedding,
    ),
    rewritten(
        "ring-cleared",
        "Pooling accumulates into a ring of workspaces and clears each before use.",
        partial(ranker, torch.bfloat16),
        MeanPool,
        RingPool,
    ),
)
