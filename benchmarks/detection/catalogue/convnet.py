"""A small residual network and its ports, which parity sees as unknown modules."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint

from benchmarks.detection.catalogue.pieces import read_as_dense, wide
from benchmarks.detection.entries import Cause, Family, Kind, Patch


class Unit(nn.Module):
    def __init__(self, inward, outward, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inward, outward, 3, stride, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outward)

    def forward(self, x):
        return self.bn(self.conv(x))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.act, self.second = Unit(width, width), nn.ReLU(), Unit(width, width)

    def forward(self, x):
        return F.relu(x + self.second(self.act(self.first(x))))


def example(config, inputs):
    layers = OrderedDict(
        stem=Unit(3, 8),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        block=Residual(8),
        down=Unit(8, 16, stride=2),
        smooth=nn.AvgPool2d(3, 1, padding=1, count_include_pad=False),
        gather=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(16, 10),
    )
    model, shape = nn.Sequential(layers), (inputs["batch"], 3, inputs["size"], inputs["size"])
    with torch.no_grad():  # Running statistics as training would leave them.
        for _ in range(20):
            model(torch.randn(shape))
    return model, (torch.randn(shape),)


FAMILY = Family(name="convnet", unknown=example, inputs={"batch": 4, "size": 16}, held_out=True)
fault, sound = FAMILY.fault, FAMILY.sound


@sound()
def norms_folded(model):
    """Each batch norm is folded into the convolution before it."""
    for unit in [module for module in model.modules() if isinstance(module, Unit)]:
        unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()


@sound()
def channels_last(model):
    """The weights, and so the activations, are stored channels last."""
    return model.to(memory_format=torch.channels_last)


@sound("block.*.conv")
class UnfoldedProduct(Patch):
    """The convolution as a matrix product over patches."""

    def forward(self, x):
        return (self.weight.flatten(1) @ F.unfold(x, 3, padding=1)).unflatten(-1, x.shape[2:])


@sound("block.*.bn")
class ScaleAndShift(Patch):
    """The norm as one multiplication and one addition, in float32."""

    def forward(self, x):
        scale = wide(self.weight) * (wide(self.running_var) + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return (x * scale[:, None, None] + shift[:, None, None]).to(x.dtype)


@sound("block")
class Recomputed(Patch, Residual):
    """The block runs again in the backward pass."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@fault(Kind.FORMULA, "block.first.bn", cause=Cause.EPSILON)
def keras_epsilon(norm):
    """1e-3 for 1e-5."""
    norm.eps = 1e-3


@fault(Kind.WEIGHTS, "down")
def folded_without_the_mean(unit):
    """The folded convolution's bias leaves the running mean out."""
    unit.bn.running_mean.zero_()
    unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()


@fault(Kind.POSITIONS, "down.conv")
class PaddedAsTensorflow(Patch):
    """`same` padding at stride 2 puts the one row and column after the image."""

    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, stride=2)


@fault(Kind.WEIGHTS, "block.second.conv", cause=Cause.TRANSPOSED_WEIGHTS)
class KernelAxesSwapped(Patch):
    """Height and width change places in the weight."""

    def forward(self, x):
        return F.conv2d(x, self.weight.mT, padding=1)


@fault(Kind.RANGE, "block.act")
def capped_relu(plain):
    """The mobile kernel's ReLU stops at 6."""
    return nn.ReLU6()


@fault(Kind.OPTION, "smooth")
def padding_counted_in_the_average(pool):
    """count_include_pad is left at its default."""
    pool.count_include_pad = True


@fault(Kind.RANDOMNESS, "stem.bn")
class BatchStatisticsInEvalMode(Patch):
    """The running statistics are never used."""

    def forward(self, x):
        return F.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)


@fault(Kind.STATE, "block.first.bn", mode="train")
def keras_momentum(norm):
    """Running statistics move by 0.01 of the way, not 0.1."""
    norm.momentum = 0.01


@fault(Kind.LAYOUT, "stem.conv")
class ImageStridesIgnored(Patch):
    """Reads the image as if it were contiguous, which a channels-last one is not."""

    def forward(self, x):
        return F.conv2d(read_as_dense(x), self.weight, padding=1)


@fault(Kind.BACKWARD, "pool")
class PoolGradientSpread(Patch):
    """The maximum's backward pass is the average's."""

    def forward(self, x):
        mean = F.avg_pool2d(x, 2)
        return F.max_pool2d(x, 2).detach() + (mean - mean.detach())
