"""BERT's self-attention with one matmul for queries, keys and values, as in Graphcore's port."""

from typing import Any

import torch
from torch import Tensor, nn

from parity.models.attention import attend, split_heads
from parity.sides.torch.context import Context
from parity.sides.torch.weights.links import joined

_PARTS = ("query", "key", "value")


class PackedProjection(nn.Module):
    """Linear layers side by side, stored (in, out): the transpose of `nn.Linear`."""

    def __init__(self, parts: list[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat([part.weight.detach().mT for part in parts], dim=1))
        self.bias = nn.Parameter(torch.cat([part.bias.detach() for part in parts]))

    def forward(self, hidden: Tensor) -> Tensor:
        rows = torch.addmm(self.bias, hidden.flatten(0, -2), self.weight)
        return rows.view(*hidden.shape[:-1], -1)


class FusedSelfAttention(nn.Module):
    """Takes the place of `BertSelfAttention`."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.heads: int = plain.num_attention_heads
        self.dropout: float = plain.dropout.p
        self.qkv = PackedProjection([getattr(plain, part) for part in _PARTS])
        width = plain.all_head_size
        self.weight_links = [
            *joined("qkv.weight", {f"{p}.weight": width for p in _PARTS}, dim=1, transposed=True),
            *joined("qkv.bias", {f"{p}.bias": width for p in _PARTS}),
        ]

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> tuple[Tensor, None]:
        query, key, value = split_heads(self.qkv(hidden_states), 3, self.heads)
        scale, dropout = query.shape[-1] ** -0.5, self.dropout if self.training else 0.0
        return attend(query, key, value, attention_mask, scale=scale, dropout=dropout), None


def build(module: nn.Module, context: Context) -> nn.Module:
    module.self = FusedSelfAttention(module.self).train(module.training)
    return module
