"""A model of your own, and two optimised versions of it."""

import torch
from torch import nn
from torch.nn import functional


class GatedMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(functional.silu(self.gate(hidden)) * self.up(hidden))


class FusedMLP(nn.Module):
    """One product for the gate and the up projection."""

    def __init__(self, mlp):
        super().__init__()
        self.norm, self.down = mlp.norm, mlp.down
        self.weight = nn.Parameter(torch.cat([mlp.gate.weight, mlp.up.weight]))
        self.bias = nn.Parameter(torch.cat([mlp.gate.bias, mlp.up.bias]))

    def forward(self, x):
        gate, up = functional.linear(self.norm(x), self.weight, self.bias).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def model(config, inputs):
    width = config["width"]
    return GatedMLP(width), (torch.randn(inputs["batch"], inputs["seq_len"], width),)


def fused(reference):
    return FusedMLP(reference)


def fused_with_a_slip(reference):
    reference.norm.eps = 1e-5
    return FusedMLP(reference)
