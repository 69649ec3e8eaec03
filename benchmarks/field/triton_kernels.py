# mypy: disable-error-code="import-untyped, untyped-decorator, no-untyped-def"
"""Triton kernels in the manner of its tutorials, with the functions that launch them.

Without a GPU, `TRITON_INTERPRET=1` must be set before Triton is first imported.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

if isinstance(tl.sum, triton.JITFunction) and not torch.cuda.is_available():
    raise RuntimeError("Triton was imported without its interpreter. Set TRITON_INTERPRET=1 first.")

TILE = 32


@triton.jit
def _softmax_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    x = tl.load(x_ptr + offsets, mask=columns < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + offsets, weights / tl.sum(weights, axis=0), mask=columns < width)


def softmax(x: Tensor) -> Tensor:
    """Over the rows of a matrix of any dtype, computed in float32. It has no backward pass."""
    x = x.contiguous()
    out = torch.empty_like(x)
    num_rows, width = x.shape
    _softmax_kernel[(num_rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def _layer_norm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, mean_ptr, rstd_ptr, width, eps, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(x_ptr + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    bias = tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / width
    centred = tl.where(inside, x - mean, 0.0)
    rstd = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / width + eps)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)
    tl.store(out_ptr + row * width + columns, centred * rstd * weight + bias, mask=inside)


@triton.jit
def _layer_norm_backward_kernel(
    upstream_ptr,
    x_ptr,
    weight_ptr,
    mean_ptr,
    rstd_ptr,
    x_grad_ptr,
    weight_grad_ptr,
    bias_grad_ptr,
    width,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = row * width + columns
    upstream = tl.load(upstream_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + row)
    normed = tl.where(inside, (x - tl.load(mean_ptr + row)) * rstd, 0.0)
    scaled = upstream * weight
    projection = (tl.sum(scaled, axis=0) + normed * tl.sum(scaled * normed, axis=0)) / width
    tl.store(x_grad_ptr + offsets, (scaled - projection) * rstd, mask=inside)
    tl.atomic_add(weight_grad_ptr + columns, upstream * normed, mask=inside)
    tl.atomic_add(bias_grad_ptr + columns, upstream, mask=inside)


class LayerNormFunction(torch.autograd.Function):
    """Over the rows of a matrix of any dtype, computed in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        num_rows, width = x.shape
        out = torch.empty_like(x)
        mean = x.new_empty(num_rows, dtype=torch.float32)
        rstd = torch.empty_like(mean)
        _layer_norm_kernel[(num_rows,)](
            x, weight, bias, out, mean, rstd, width, eps, BLOCK=triton.next_power_of_2(width)
        )
        ctx.save_for_backward(x, weight, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, rstd = ctx.saved_tensors
        num_rows, width = x.shape
        x_grad = torch.empty_like(x)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = torch.zeros_like(weight_grad)
        tensors = (upstream.contiguous(), x, weight, mean, rstd, x_grad, weight_grad, bias_grad)
        _layer_norm_backward_kernel[(num_rows,)](
            *tensors, width, BLOCK=triton.next_power_of_2(width)
        )
        return x_grad, weight_grad.to(weight.dtype), bias_grad.to(weight.dtype), None


@triton.jit
def _matmul_kernel(a_ptr, b_ptr, out_ptr, height, width, depth, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), dtype=tl.float32)
    for start in range(0, depth, TILE):
        inner = start + tl.arange(0, TILE)
        in_a = (rows < height) & (inner[None, :] < depth)
        in_b = (inner[:, None] < depth) & (columns < width)
        a = tl.load(a_ptr + rows * depth + inner[None, :], mask=in_a, other=0.0)
        b = tl.load(b_ptr + inner[:, None] * width + columns, mask=in_b, other=0.0)
        total += tl.dot(a, b).to(tl.float32)
    inside = (rows < height) & (columns < width)
    tl.store(out_ptr + rows * width + columns, total.to(tl.float16), mask=inside)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns the dtype of `a`, but always rounded to float16. It has no backward pass."""
    (height, depth), width = a.shape, b.shape[1]
    out = a.new_empty(height, width)
    grid = (triton.cdiv(height, TILE), triton.cdiv(width, TILE))
    _matmul_kernel[grid](a.contiguous(), b.contiguous(), out, height, width, depth, TILE=TILE)
    return out


@triton.jit
def _attention_kernel(
    query_ptr, key_ptr, value_ptr, out_ptr, length, scale, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    features = tl.program_id(0) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    query = tl.load(query_ptr + rows * WIDTH + features, mask=rows < length, other=0.0)
    largest = tl.full((TILE,), -float("inf"), dtype=tl.float32)
    denominator = tl.zeros((TILE,), dtype=tl.float32)
    total = tl.zeros((TILE, WIDTH), dtype=tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        offsets = keys[:, None] * WIDTH + features
        key = tl.load(key_ptr + offsets, mask=keys[:, None] < length, other=0.0)
        value = tl.load(value_ptr + offsets, mask=keys[:, None] < length, other=0.0)
        scores = tl.dot(query, tl.trans(key)).to(tl.float32) * scale
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        denominator = denominator * decay + tl.sum(weights, axis=1)
        total = total * decay[:, None] + tl.dot(weights.to(value.dtype), value).to(tl.float32)
        largest = new_largest
    tl.store(out_ptr + rows * WIDTH + features, total / denominator[:, None], mask=rows < length)


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Flash attention on [batch, head, position, feature]. It has no backward pass."""
    if not query.shape == key.shape == value.shape:
        raise ValueError("queries, keys and values must have one shape")
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    batch, num_heads, length, width = query.shape
    out = torch.empty_like(query)
    grid = (batch * num_heads, triton.cdiv(length, TILE))
    _attention_kernel[grid](query, key, value, out, length, width**-0.5, WIDTH=width, TILE=TILE)
    return out


@triton.jit
def rsqrt(x):
    """For kernels that call libdevice's, which the interpreter lacks."""
    return tl.rsqrt(x)
