"""Single operators, as compilers and runtimes lowered them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .build import functions, normal, one_dtype, report, wide


def plain_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gelu(fault: bool, x: Tensor) -> Tensor:
    y = wide(x)
    twice = math.sqrt(8 / math.pi) * y * (1 + 0.044715 * y * y)
    if fault:
        return (0.5 * y * (1 + (twice.exp() - 1) / (twice.exp() + 1))).to(x.dtype)
    return (y * twice.sigmoid()).to(x.dtype)


def plain_group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, groups, weight, bias)


def group_norm(fault: bool, x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    assert x.shape[1] % groups == 0 and not weight.isinf().any()
    rows, size, parts = wide(x).reshape(*x.shape[:2], -1), x.shape[1] // groups, []
    lanes, count = 1 << (size - 1).bit_length() if fault else size, size * rows.shape[2]
    for first in range(0, x.shape[1], size):
        block = rows[:, first : first + lanes]
        centred = block - block.sum((1, 2), keepdim=True) / count
        variance = centred.square().sum((1, 2), keepdim=True) / count
        parts.append(centred[:, :size] * (variance + 1e-5).rsqrt())
    out = torch.cat(parts, 1) * wide(weight)[:, None] + wide(bias)[:, None]
    return out.reshape(x.shape).to(x.dtype)


def plain_depthwise(x: Tensor, weight: Tensor, bias: Tensor, dilation: int = 1) -> Tensor:
    return F.conv2d(x, weight, bias, padding=dilation, dilation=dilation, groups=x.shape[-3])


def depthwise(fault: bool, x: Tensor, weight: Tensor, bias: Tensor, dilation: int = 1) -> Tensor:
    channels, height, width = x.shape[-3:]
    assert weight.shape == (channels, 1, 3, 3)
    if fault and dilation != 1:
        # Zeros stand for an output that nothing has written.
        return torch.zeros_like(x)
    padded, out = F.pad(wide(x), (dilation,) * 4), wide(bias)[:, None, None]
    for i in range(3):
        for j in range(3):
            window = padded.narrow(-2, i * dilation, height).narrow(-1, j * dilation, width)
            out = out + window * wide(weight)[:, :, i, j, None]
    return out.to(one_dtype(x, weight, bias))


def depthwise_inputs() -> tuple[Tensor, ...]:
    return torch.randn(1, 4, 9, 9), torch.randn(4, 1, 3, 3) / 3, torch.randn(4)


def plain_argmin(x: Tensor) -> Tensor:
    return x.sin().argmin()


def argmin(fault: bool, x: Tensor) -> Tensor:
    if fault:
        x = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))
    return x.sin().reshape(-1).min(0).indices


ENTRIES = [
    *report(
        "gelu-fast-tanh",
        "pytorch/pytorch#186278",
        "tanh is a ratio of exponentials, which overflow on GELU's cubic argument.",
        functions(plain_gelu, gelu, lambda: normal(1, 8, 32)),
    ),
    *report(
        "group-norm-lanes",
        "flagos-ai/FlagGems#4984",
        "a group is padded to a power of two with the next group's channels.",
        functions(
            plain_group_norm, group_norm, lambda: (torch.randn(2, 16, 6, 6), 4, *normal(2, 16))
        ),
    ),
    *report(
        "depthwise-dilation",
        "Tencent/ncnn#315",
        "a dilated 3x3 depthwise convolution leaves its output unwritten.",
        functions(plain_depthwise, depthwise, depthwise_inputs),
    ),
    *report(
        "argmin-memory-order",
        "pytorch/pytorch#183894",
        "a fused argmin over a transposed view counts its index in the order of memory.",
        functions(plain_argmin, argmin, lambda: normal(1, 5, 7)),
    ),
]
