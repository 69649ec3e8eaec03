"""A team's own kernel. Get its variance wrong, and the commit turns red at output.LayerNorm."""

import torch
from torch import nn


class FusedLayerNorm(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.weight, self.bias, self.eps = plain.weight, plain.bias, plain.eps

    def forward(self, x):
        variance, mean = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
        return torch.addcmul(self.bias, (x - mean) * torch.rsqrt(variance + self.eps), self.weight)


def optimize(attention):
    attention.output.LayerNorm = FusedLayerNorm(attention.output.LayerNorm)
    return attention
