"""A solution, which works in place on the projection's result."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, in_features, classes):
        super().__init__()
        self.projection = nn.Linear(in_features, classes)

    @torch.no_grad()
    def forward(self, x):
        scores = self.projection(x)
        scores.sub_(scores.amax(1, keepdim=True)).exp_()
        return scores.div_(scores.sum(1, keepdim=True))
