"""What the engines' cases share. A kernel's first parameter says whether its fault is planted."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..entries import Entry, Sides

Args = tuple[Any, ...]

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def pair(
    name: str,
    summary: str,
    fault: tuple[str, str],
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    inputs: Callable[..., Args],
    *,
    sizes: bool = False,
    **options: Any,
) -> list[Entry]:
    """The sound entry and the faulty one. With `sizes`, `inputs` itself is given as `args`."""

    def make(planted: bool) -> Sides:
        args = inputs if sizes else inputs()
        return Sides(reference, partial(kernel, planted), args, options=options)

    suffix, cause = fault
    return [
        Entry(name=f"engines/{name}", summary=summary, make=partial(make, False), fault=False),
        Entry(
            name=f"engines/{name}-{suffix}",
            summary=f"{summary} Fault: {cause}",
            make=partial(make, True),
            fault=True,
        ),
    ]


def fp16(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def bf16(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()


def lengths_up_to(batch: int, longest: int) -> Tensor:
    lengths = torch.randint(1, longest + 1, (batch,), dtype=torch.int32)
    lengths[0] = longest
    return lengths


def need_16_bits(*tensors: Tensor) -> None:
    if {t.dtype for t in tensors} not in ({torch.float16}, {torch.bfloat16}):
        raise TypeError("expected all float16 or all bfloat16")


def need_dense(dtype: torch.dtype, *tensors: Tensor) -> None:
    """What a kernel that computes its own addresses must ask for."""
    for tensor in tensors:
        if tensor.dtype != dtype:
            raise TypeError(f"expected {dtype}, got {tensor.dtype}")
        if not tensor.is_contiguous():
            raise ValueError("expected a contiguous tensor")


def within(values: Tensor, low: int, high: int) -> bool:
    """Whether every value is in [low, high)."""
    return bool(((values >= low) & (values < high)).all())


def next_power(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def cdiv(n: int, d: int) -> int:
    return -(-n // d)


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, softcap: float = 0.0
) -> Tensor:
    """Plain causal attention on (tokens, heads, width); the queries are the last tokens."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q * scale, k).float()
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = behind < 0
    if window > 0:
        hidden = hidden | (behind >= window)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype)
    return torch.einsum("hqk,khd->qhd", weights, v)
