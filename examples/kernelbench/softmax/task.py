"""A task in KernelBench's format: a projection and a softmax over many classes."""

import torch
from torch import nn

batch_size = 32
in_features = 64
classes = 2048


class Model(nn.Module):
    def __init__(self, in_features, classes):
        super().__init__()
        self.linear = nn.Linear(in_features, classes)

    def forward(self, x):
        return torch.softmax(self.linear(x), dim=1)


def get_inputs():
    return [torch.rand(batch_size, in_features)]


def get_init_inputs():
    return [in_features, classes]
