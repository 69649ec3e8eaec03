"""Triton kernels for the norm, the activation and the rotary embedding."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .build import Args, cdiv, fp16, need_dense, next_power, pair, within


@triton.jit
def _add_norm(x, residual, weight, width, eps, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    d = tl.arange(0, BLOCK)
    at, live = tl.program_id(0) * width + d, d < width
    total = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    total += tl.load(residual + at, mask=live, other=0.0).to(tl.float32)
    tl.store(residual + at, total.to(tl.float16), mask=live)
    squares = total * total
    if FAULT:
        squares = squares.to(tl.float16).to(tl.float32)
    normed = total / tl.sqrt(tl.sum(squares, 0) / width + eps)
    gain = tl.load(weight + d, mask=live, other=0.0).to(tl.float32)
    tl.store(x + at, (normed * gain).to(tl.float16), mask=live)


def add_norm(fault: bool, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    need_dense(torch.float16, x, residual, weight)
    rows, width = x.shape
    assert residual.shape == x.shape and weight.shape == (width,)
    _add_norm[(rows,)](x, residual, weight, width, eps, next_power(width), fault)


def plain_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    return normed.to(x.dtype) * weight, total.to(x.dtype)


@triton.jit
def _silu_mul(out, x, width, BLOCK: tl.constexpr):
    row, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * width + d, mask=d < width, other=0.0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + d, mask=d < width, other=0.0).to(tl.float32)
    result = gate / (1 + tl.exp(-gate)) * up
    tl.store(out + row * width + d, result.to(tl.float16), mask=d < width)


def silu_mul(fault: bool, out: Tensor, x: Tensor) -> None:
    need_dense(torch.float16, out, x)
    rows, width = out.shape
    assert x.shape == (rows, 2 * width)
    _silu_mul[rows, max(width // 64, 1) if fault else cdiv(width, 64)](out, x, width, 64)


def plain_silu_mul(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    return F.silu(x[..., :width]) * x[..., width:]


@triton.jit
def _rotate(
    x, positions, cache, heads, width, half, H: tl.constexpr, R: tl.constexpr, NEOX: tl.constexpr
):
    token, h, r = tl.program_id(0), tl.arange(0, H)[:, None], tl.arange(0, R)[None, :]
    angles = cache + tl.load(positions + token) * 2 * half + r
    cos = tl.load(angles, mask=r < half, other=0.0).to(tl.float32)
    sin = tl.load(angles + half, mask=r < half, other=0.0).to(tl.float32)
    first = x + (token * heads + h) * width + (r if NEOX else 2 * r)
    second = first + (half if NEOX else 1)
    live = (h < heads) & (r < half)
    a = tl.load(first, mask=live, other=0.0).to(tl.float32)
    b = tl.load(second, mask=live, other=0.0).to(tl.float32)
    tl.store(first, (a * cos - b * sin).to(tl.float16), mask=live)
    tl.store(second, (b * cos + a * sin).to(tl.float16), mask=live)


def rotary(
    fault: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    need_dense(torch.float16, query, key, cos_sin_cache)
    need_dense(torch.int64, positions)
    half, odd = divmod(cos_sin_cache.shape[1], 2)
    assert not odd and 2 * half <= head_size and within(positions, 0, len(cos_sin_cache))
    for x, neox in (query, is_neox), (key, is_neox or fault):
        heads = x.shape[1] // head_size
        assert x.shape == (len(positions), heads * head_size)
        _rotate[(len(x),)](
            x, positions, cos_sin_cache, heads, head_size, half,
            next_power(heads), next_power(half), neox,
        )  # fmt: skip


def plain_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
    turned = cos_sin_cache.shape[1]

    def rotate(flat: Tensor) -> Tensor:
        x = flat.unflatten(1, (-1, head_size))
        part, rest = x[..., :turned], x[..., turned:]
        a, b = part.chunk(2, -1) if is_neox else (part[..., ::2], part[..., 1::2])
        both = torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if is_neox else -1)
        return torch.cat([both.flatten(-2), rest], -1).flatten(1)

    return rotate(query), rotate(key)


def rotary_inputs(tokens: int = 5, heads: int = 3, pairs: int = 6, rest: int = 4) -> Args:
    angles = torch.arange(128.0)[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
    cache, width = torch.cat([angles.cos(), angles.sin()], -1).half(), 2 * pairs + rest
    return (
        torch.randint(128, (tokens,)),
        fp16(tokens, heads * width),
        fp16(tokens, width),
        width,
        cache,
    )


ENTRIES = [
    *pair(
        "add-rms-norm",
        "Triton residual sum and RMS norm, both in place, after vLLM's test_rms_norm.",
        ("half-squares", "the squares are rounded to float16, which overflows from 256 up."),
        plain_add_norm,
        add_norm,
        lambda: (fp16(5, 48), fp16(5, 48), 1 + 0.1 * fp16(48)),
        contract={"outputs": ["x", "residual"]},
    ),
    *pair(
        "silu-and-mul",
        "Triton gated activation, after vLLM's test_act_and_mul.",
        ("short-grid", "the grid is rounded down, so a partial last block of 64 is never written."),
        plain_silu_mul,
        silu_mul,
        lambda: (fp16(3, 256),),
        contract={"outputs": ["out"]},
    ),
    *pair(
        "rotary",
        "Triton partial rotary embedding in place, after vLLM's test_rotary_embedding.",
        ("key-style", "with is_neox off, the keys are still paired by halves, not as neighbours."),
        plain_rotary,
        rotary,
        rotary_inputs,
        sizes=True,
        contract={"outputs": ["query", "key"]},
        vary={"is_neox": [True, False]},
    ),
]
