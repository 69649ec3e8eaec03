"""Small models for the candidates' tests, as a spec's `python` model takes them."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x, *, scale=1.0):
        return x + scale * self.down(self.dropout(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, scale=0.5)
        return {"hidden": x, "pooled": x.mean(1)}


def stack(config, inputs):
    return Stack(), (torch.randn(3, 5, 16),)


class Rectified(nn.Linear):
    def forward(self, x):
        return torch.relu(super().forward(x))


def relu_layer(config, inputs):
    return Rectified(8, 8), (torch.randn(3, 8),)


class Exportable(nn.Linear):
    """With a path of its own for exporters, and a fault in it."""

    def forward(self, x):
        return super().forward(x) * (2 if torch.compiler.is_exporting() else 1)


def differs_when_exported(config, inputs):
    return Exportable(8, 8), (torch.randn(3, 8),)


class PermutedKeys(nn.Module):
    """Attention on (batch, position, head, feature), with as many heads as positions."""

    def forward(self, query, key, value):
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1)
        return (scores * 8**-0.5).softmax(-1) @ value.permute(0, 2, 1, 3)


def permuted_keys(config, inputs):
    return PermutedKeys(), tuple(torch.randn(2, 4, 4, 8) for _ in range(3))
