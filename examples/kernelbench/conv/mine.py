"""A solution, which folds the scale into the norm's own."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, channels, scale):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3)
        self.norm = nn.BatchNorm2d(channels)
        self.scale = scale

    def forward(self, x):
        norm = self.norm
        weight, bias = norm.weight * self.scale, norm.bias * self.scale
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(self.conv(x), *statistics, weight, bias, self.training)
