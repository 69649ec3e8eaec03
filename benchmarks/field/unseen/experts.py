"""Mixture-of-experts dispatch."""

import math
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .recipes import BF16, FP16, FP32, Recipe, Variant, Workload, fault, sound
from .transformer import WIDTH, GatedMLP, decoder, linear

EXPERTS, CHOICES = 6, 2


def route(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's weights and the experts that they belong to."""
    top, chosen = logits.topk(CHOICES, -1)
    return top.softmax(-1, dtype=torch.float32).to(logits.dtype), chosen


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(GatedMLP(96) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        weights, chosen = route(self.router(flat))
        out = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == index)
            out = out.index_add(0, tokens, expert(flat[tokens]) * weights[tokens, slots, None])
        return out.view_as(x)


def sparse_decoder(depth: int, *sparse: int) -> Workload:
    workload = decoder(depth)
    for index in sparse:
        workload.model.set_submodule(f"layers.{index}.mlp", Mixture())
    return workload


class SortedMixture(nn.Module):
    """Sorts the tokens by expert, so that each expert reads one contiguous range."""

    def __init__(self, old: Mixture, variant: Variant) -> None:
        super().__init__()
        self.router, self.experts, self.variant = old.router, old.experts, variant

    def forward(self, x: Tensor) -> Tensor:
        flaw = self.variant.flaw
        flat = x.flatten(0, 1)
        weights, chosen = route(self.router(flat))
        if flaw == "dispatch-detaches-routing-weights":
            weights = weights.detach()
        order = chosen.flatten().argsort(stable=True)
        tokens = order // CHOICES
        counts = chosen.flatten().bincount(minlength=EXPERTS).tolist()
        capacity = len(order)
        if flaw == "dispatch-drops-tokens-over-capacity":
            capacity = math.ceil(len(order) / EXPERTS)
        parts = []
        for expert, part in zip(self.experts, torch.split(flat[tokens], counts), strict=True):
            parts.append(F.pad(expert(part[:capacity]), (0, 0, 0, max(0, len(part) - capacity))))
        weighted = torch.cat(parts) * weights.flatten()[order, None]
        if flaw == "combine-loses-repeated-indices":
            # Of the two writes to each row, a scatter without atomics keeps the later.
            last = order.argsort().view(-1, CHOICES).amax(1)
            return weighted[last].view_as(x)
        return weighted[order.argsort()].view(-1, CHOICES, WIDTH).sum(1).view_as(x)


class BatchedMixture(nn.Module):
    """Runs every expert on every token, and weights before the down projection."""

    def __init__(self, old: Mixture, _variant: Variant) -> None:
        super().__init__()
        self.router, self.experts = old.router, old.experts

    def forward(self, x: Tensor) -> Tensor:
        experts = [cast("GatedMLP", expert) for expert in self.experts]
        logits = self.router(x)
        weights, chosen = route(logits)
        dense = torch.zeros_like(logits).scatter(-1, chosen, weights)
        gate = torch.einsum("btd,ehd->bteh", x, torch.stack([e.gate.weight for e in experts]))
        up = torch.einsum("btd,ehd->bteh", x, torch.stack([e.up.weight for e in experts]))
        hidden = F.silu(gate) * up * dense[..., None]
        return torch.einsum("bteh,edh->btd", hidden, torch.stack([e.down.weight for e in experts]))


ENTRIES = (
    fault(
        "dispatch-drops-tokens-over-capacity",
        "Each expert's buffer holds an even share of the tokens; the overflow is lost.",
        Recipe(partial(sparse_decoder, 4, 2), Mixture, SortedMixture),
        BF16,
        "layers.2.mlp",
    ),
    fault(
        "dispatch-detaches-routing-weights",
        "One of two sparse layers sends no gradient through its routing weights.",
        Recipe(partial(sparse_decoder, 5, 1, 3), Mixture, SortedMixture),
        BF16,
        "layers.3.mlp",
    ),
    fault(
        "combine-loses-repeated-indices",
        "One layer's scatter keeps one expert's result for each token instead of their sum.",
        Recipe(partial(sparse_decoder, 3, 0, 1, 2), Mixture, SortedMixture),
        FP16,
        "layers.1.mlp",
    ),
    sound(
        "sorted-expert-dispatch",
        "Tokens are sorted by expert, processed in ranges and put back in order.",
        Recipe(partial(sparse_decoder, 5, 1, 3), Mixture, SortedMixture),
        BF16,
    ),
    sound(
        "experts-as-one-batched-product",
        "All experts run in one product, with zero weight for those not chosen.",
        Recipe(partial(sparse_decoder, 3, 0, 1, 2), Mixture, BatchedMixture),
        FP32,
    ),
)
