"""A task in KernelBench's format: a convolution, a batch norm and a scale."""

import torch
from torch import nn

batch_size = 8
channels = 8
size = 16


class Model(nn.Module):
    def __init__(self, channels, scale):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3)
        self.norm = nn.BatchNorm2d(channels)
        self.scale = scale

    def forward(self, x):
        return self.norm(self.conv(x)) * self.scale


def get_inputs():
    return [torch.rand(batch_size, 3, size, size)]


def get_init_inputs():
    return [channels, 0.5]
