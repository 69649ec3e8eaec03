"""Single operators, as compilers and runtimes lowered them. None has a backward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .build import functions, report


def plain_max(x: Tensor) -> Tensor:
    return x.amax(0)


@torch.no_grad()
def tree_max(fault: bool, x: Tensor) -> Tensor:
    larger = torch.fmax if fault else torch.maximum
    while len(x) > 1:
        half = (len(x) + 1) // 2
        x = larger(x[:half], x[-half:])
    return x[0].clone()


def plain_addmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    return torch.addmm(x, a, b, beta=beta, alpha=alpha)


@torch.no_grad()
def split_addmm(
    fault: bool, x: Tensor, a: Tensor, b: Tensor, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    product = (a[:, :, None] * b).sum(1)
    if fault:
        return x + product
    return alpha * product + beta * x if beta else alpha * product


def plain_ceil_pool(x: Tensor, size: int, ceil_mode: bool = False) -> Tensor:
    return F.avg_pool2d(x, size, ceil_mode=ceil_mode)


@torch.no_grad()
def ceil_pool(fault: bool, x: Tensor, size: int, ceil_mode: bool = False) -> Tensor:
    def sums(t: Tensor) -> Tensor:
        if ceil_mode:
            t = F.pad(t, (0, -t.shape[-1] % size, 0, -t.shape[-2] % size))
        return t.unfold(-2, size, size).unfold(-2, size, size).sum((-2, -1))

    return sums(x) / (size * size if fault else sums(torch.ones_like(x)))


def plain_padded_pool(
    x: Tensor, count_include_pad: bool = True, divisor_override: int | None = None
) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, False, count_include_pad, divisor_override)


@torch.no_grad()
def padded_pool(
    fault: bool, x: Tensor, count_include_pad: bool = True, divisor_override: int | None = None
) -> Tensor:
    def sums(t: Tensor) -> Tensor:
        return F.pad(t, (1, 1, 1, 1)).unfold(-2, 3, 1).unfold(-2, 3, 1).sum((-2, -1))

    if count_include_pad or (divisor_override is not None and not fault):
        return sums(x) / (divisor_override or 9)
    return sums(x) / sums(torch.ones_like(x))


def plain_sum(x: Tensor) -> Tensor:
    return x.sum()


@torch.no_grad()
def row_sum(fault: bool, x: Tensor) -> Tensor:
    steps = (*x.stride()[:-1], 1 if fault else x.stride(-1))
    return x.as_strided(x.shape, steps).double().sum(-1).sum().to(x.dtype)


def plain_softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@torch.no_grad()
def softplus(fault: bool, x: Tensor) -> Tensor:
    smooth = x.exp().log1p()
    return smooth if fault else torch.where(x > 20, x, smooth)


def plain_remainder(x: Tensor, y: Tensor) -> Tensor:
    return x % y


@torch.no_grad()
def remainder(fault: bool, x: Tensor, y: Tensor) -> Tensor:
    rest = torch.fmod(x, y)
    return rest if fault else torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def plain_asin(x: Tensor) -> Tensor:
    return x.asin()


@torch.no_grad()
def asin(fault: bool, x: Tensor) -> Tensor:
    angle = torch.atan2(x, ((1 - x) * (1 + x)).abs().sqrt())
    return angle if fault else angle.masked_fill(x.abs() > 1, torch.nan)


def plain_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@torch.no_grad()
def online_softmax(fault: bool, x: Tensor) -> Tensor:
    """Each of 32 lanes keeps its own maximum and sum, and the lanes are joined at the end."""
    tiles = F.pad(x, (0, -x.shape[-1] % 32), value=-torch.inf).split(min(32, x.shape[-1]), -1)
    top, total = torch.full_like(tiles[0], -torch.inf), torch.zeros_like(tiles[0])
    for tile in tiles[: -(-x.shape[-1] // 32)]:
        new_top = torch.maximum(top, tile)
        grown = total * (top - new_top).exp() + (tile - new_top).exp()
        total, top = grown if fault else torch.where(new_top == -torch.inf, total, grown), new_top
    peak = top.amax(-1, keepdim=True)
    return (x - peak).exp() / (total * (top - peak).exp()).sum(-1, keepdim=True)


ENTRIES = [
    *report(
        "max-drops-nan",
        "ml-explore/mlx#577",
        "the reduction's maximum prefers a number to a NaN.",
        functions(plain_max, tree_max, lambda: (torch.randn(6, 10),)),
    ),
    *report(
        "addmm-coefficients",
        "pytorch/pytorch#196577",
        "a decomposition of addmm drops alpha and beta.",
        functions(
            plain_addmm,
            split_addmm,
            lambda: (torch.randn(4), torch.randn(24, 6), torch.randn(6, 4)),
        ),
    ),
    *report(
        "pool-overhang",
        "apple/coremltools#2772",
        "a window that ceil_mode lets overhang the input is divided by its full size.",
        functions(plain_ceil_pool, ceil_pool, lambda: (torch.randn(1, 3, 8, 8), 2), ceil_mode=True),
    ),
    *report(
        "pool-divisor",
        "pytorch/executorch#18616",
        "divisor_override is ignored when count_include_pad is off.",
        functions(
            plain_padded_pool, padded_pool, lambda: (torch.randn(1, 2, 6, 6),), divisor_override=4
        ),
    ),
    *report(
        "sum-strides",
        "ggml-org/llama.cpp#25568",
        "a sum follows the strides of every axis but the last, which it takes to be dense.",
        functions(plain_sum, row_sum, lambda: (torch.randn(3, 5, 10),)),
    ),
    *report(
        "softplus-overflow",
        "apache/tvm#12632",
        "softplus has no linear branch, so its exponential overflows.",
        functions(plain_softplus, softplus, lambda: (torch.rand(1, 3, 10, 10),)),
    ),
    *report(
        "remainder-sign",
        "apache/tvm#17881",
        "the remainder takes the dividend's sign instead of the divisor's.",
        functions(
            plain_remainder, remainder, lambda: (10 * torch.rand(10, 10), 1 + torch.rand(10, 10))
        ),
    ),
    *report(
        "asin-domain",
        "apache/tvm#17985",
        "asin does not check its domain, and returns numbers instead of NaN outside it.",
        functions(plain_asin, asin, lambda: (2 * torch.rand(4, 32) - 1,)),
    ),
    *report(
        "softmax-masked-lane",
        "flagos-ai/FlagGems#330",
        "an online softmax gives NaN when the first value that a lane sees is -inf.",
        functions(plain_softmax, online_softmax, lambda: (torch.randn(4, 96),)),
    ),
]
