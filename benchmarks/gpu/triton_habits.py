"""Triton kernels with the habits that `habits.py` tries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 32


@triton.jit
def _product_kernel(a_ptr, b_ptr, out_ptr, height, width, depth, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), dtype=tl.float32)
    for start in range(0, depth, TILE):
        across, down = start + tl.arange(0, TILE)[None, :], start + tl.arange(0, TILE)[:, None]
        a = tl.load(a_ptr + rows * depth + across, (rows < height) & (across < depth), 0.0)
        b = tl.load(b_ptr + down * width + columns, (down < depth) & (columns < width), 0.0)
        total += tl.dot(a, b)
    tl.store(out_ptr + rows * width + columns, total, (rows < height) & (columns < width))


def product(a: Tensor, b: Tensor) -> Tensor:
    """Of float32 matrices, which `tl.dot` rounds to TF32 on a GPU."""
    if a.dtype != torch.float32:
        raise TypeError("This kernel takes only float32.")
    (height, depth), width = a.shape, b.shape[1]
    out = a.new_empty(height, width)
    grid = triton.cdiv(height, _TILE), triton.cdiv(width, _TILE)
    _product_kernel[grid](a.contiguous(), b.contiguous(), out, height, width, depth, TILE=_TILE)
    return out


@triton.jit
def _silu_kernel(x_ptr, out_ptr, size, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr.to(tl.pointer_type(DTYPE)) + places, places < size).to(tl.float32)
    tl.store(out_ptr.to(tl.pointer_type(DTYPE)) + places, x * tl.sigmoid(x), places < size)


def _bench_on_the_interpreter(call, quantiles):
    call()
    return [1.0] * len(quantiles)


_tuned_silu_kernel = triton.autotune(
    [triton.Config({"BLOCK": 2**n}, num_warps=warps) for n in range(7, 11) for warps in (1, 4)],
    key=["size"],
    do_bench=None if isinstance(tl.sum, triton.JITFunction) else _bench_on_the_interpreter,
)(_silu_kernel)


def _silu(kernel, x: Tensor, **constants) -> Tensor:
    out = torch.zeros_like(x := x.contiguous())
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), **constants)
    return out


def silu_of_halves(x: Tensor) -> Tensor:
    """It reads any tensor as float16, as an extension does that casts `data_ptr()`."""
    return _silu(_silu_kernel, x, DTYPE=tl.float16, BLOCK=1024)


def tuned_silu(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        raise TypeError("This kernel takes only float32.")
    return _silu(_tuned_silu_kernel, x, DTYPE=tl.float32)


def sizes_tuned() -> int:
    return len(_tuned_silu_kernel.cache)
