"""Products of quantised arguments: int8, float8 blocks and packed four-bit values."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .build import FP8, Args, bf16, cdiv, fp16, need_16_bits, need_dense, pair


@triton.jit
def _scaled_mm(
    out,
    a,
    b,
    scale_a,
    scale_b,
    bias,
    m,
    n,
    k,
    b_row,
    b_col,
    TILE: tl.constexpr,
    FAULT: tl.constexpr,
):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros([TILE, TILE], tl.int32)
    begin = 0
    while begin < k:
        d = begin + tl.arange(0, TILE)
        left = tl.load(a + rows * k + d[None, :], mask=(rows < m) & (d[None, :] < k), other=0)
        right = tl.load(
            b + d[:, None] * b_row + cols * b_col, mask=(d[:, None] < k) & (cols < n), other=0
        )
        acc += tl.dot(left, right, out_dtype=tl.int32)
        begin += TILE
    per_row = tl.load(scale_a + (rows % TILE if FAULT else rows), mask=rows < m, other=0.0)
    result = acc.to(tl.float32) * per_row * tl.load(scale_b + cols, mask=cols < n, other=0.0)
    result += tl.load(bias + cols, mask=cols < n, other=0.0).to(tl.float32)
    tl.store(out + rows * n + cols, result.to(tl.float16), mask=(rows < m) & (cols < n))


def scaled_mm(
    fault: bool, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor
) -> Tensor:
    need_dense(torch.int8, a)
    need_dense(torch.float32, scale_a, scale_b)
    need_dense(torch.float16, bias)
    (m, k), n = a.shape, b.shape[1]
    assert b.dtype == torch.int8 and b.shape == (k, n) and k < 1 << 17
    assert scale_a.shape == (m, 1) and scale_b.shape == (n, 1) and bias.shape == (n,)
    out = torch.empty(m, n, dtype=torch.float16)
    _scaled_mm[cdiv(m, 32), cdiv(n, 32)](
        out, a, b, scale_a, scale_b, bias, m, n, k, *b.stride(), 32, fault
    )
    return out


def plain_scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor) -> Tensor:
    return (scale_a * (a.float() @ b.float()) * scale_b.T).to(bias.dtype) + bias


def scaled_inputs() -> Args:
    a, b = (torch.randint(-127, 128, (rows, 64), dtype=torch.int8) for rows in (9, 24))
    return a, b.T, 0.01 * torch.rand(9, 1), 0.01 * torch.rand(24, 1), fp16(24)


@torch.no_grad()
def block_mm(
    fault: bool,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    block: int,
    output_dtype: torch.dtype,
) -> Tensor:
    (m, k), n = a.shape, len(b)
    assert a.dtype == b.dtype == FP8 and b.shape[1] == k
    assert output_dtype in (torch.float16, torch.bfloat16)
    assert a_scales.shape == (m, cdiv(k, block))
    assert b_scales.shape == (cdiv(n, block), cdiv(k, block))
    stride = k // block if fault else cdiv(k, block)
    first = torch.arange(n) // block * stride
    acc = torch.zeros(m, n, dtype=torch.float32)
    for i in range(cdiv(k, block)):
        part = slice(i * block, (i + 1) * block)
        product = a[:, part].float() @ b[:, part].float().T
        acc += product * a_scales[:, i, None].float() * b_scales.flatten()[first + i].float()
    return acc.to(output_dtype)


def plain_block_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, block: int, output_dtype: torch.dtype
) -> Tensor:
    n, k = b.shape
    left = a.float() * a_scales.repeat_interleave(block, 1)[:, :k]
    right = b.float() * b_scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n, :k]
    return (left @ right.T).to(output_dtype)


def block_inputs(m: int = 5, n: int = 64, k: int = 96) -> Args:
    a, b = (((torch.rand(rows, k) * 2 - 1) * 448).to(FP8) for rows in (m, n))
    a_scales, b_scales = (0.01 * torch.rand(rows, cdiv(k, 32)) for rows in (m, cdiv(n, 32)))
    return a, b, a_scales, b_scales, 32, torch.bfloat16


@triton.jit
def _awq(out, x, qweight, scales, qzeros, m, n, k, group, TILE: tl.constexpr, FAULT: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    shift = (cols % 8 // 2 + cols % 2 * 4) * 4
    acc = tl.zeros([TILE, TILE], tl.float32)
    begin = 0
    while begin < k:
        d = begin + tl.arange(0, TILE)
        left = tl.load(x + rows * k + d[None, :], mask=(rows < m) & (d[None, :] < k), other=0.0)
        live, g = (d[:, None] < k) & (cols < n), d[:, None] // group
        codes = tl.load(qweight + d[:, None] * (n // 8) + cols // 8, mask=live, other=0)
        zeros = tl.load(qzeros + g * (n // 8) + cols // 8, mask=live, other=0)
        steps = ((codes >> shift) & 15) - ((zeros >> (cols % 8 * 4 if FAULT else shift)) & 15)
        acc += tl.dot(
            left, steps.to(tl.float16) * tl.load(scales + g * n + cols, mask=live, other=0.0)
        )
        begin += TILE
    tl.store(out + rows * n + cols, acc.to(tl.float16), mask=(rows < m) & (cols < n))


def awq(fault: bool, x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    need_dense(torch.float16, x, scales)
    need_dense(torch.int32, qweight, qzeros)
    (m, k), (groups, n) = x.shape, scales.shape
    assert n % 8 == 0 and k % groups == 0
    assert qweight.shape == (k, n // 8) and qzeros.shape == (groups, n // 8)
    out = x.new_empty(m, n)
    _awq[cdiv(m, 32), cdiv(n, 32)](out, x, qweight, scales, qzeros, m, n, k, k // groups, 32, fault)
    return out


def plain_awq(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    def unpack(words: Tensor) -> Tensor:
        return torch.stack([(words >> 4 * i) & 15 for i in (0, 4, 1, 5, 2, 6, 3, 7)], -1).flatten(1)

    group = len(qweight) // len(scales)
    steps = unpack(qweight) - unpack(qzeros).repeat_interleave(group, 0)
    return x @ (steps * scales.repeat_interleave(group, 0))


def awq_inputs() -> Args:
    qweight, qzeros = (torch.randint(-(2**31), 2**31, (rows, 3)).int() for rows in (64, 2))
    return fp16(4, 64), qweight, (0.02 * torch.rand(2, 24)).half(), qzeros


@torch.no_grad()
def fp4_mm(
    fault: bool, x: Tensor, packed: Tensor, block_scales: Tensor, global_scale: Tensor
) -> Tensor:
    need_16_bits(x)
    assert packed.dtype == torch.uint8 and block_scales.dtype == FP8 and global_scale.numel() == 1
    assert x.shape[1] == 2 * packed.shape[1] == 16 * block_scales.shape[1]
    assert len(packed) == len(block_scales)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1).float()
    size = torch.exp2(exponent.float() - 1) * (1 + mantissa / 2)
    size = torch.where(exponent == 0, mantissa * (0.75 if fault else 0.5), size)
    values = torch.where(codes >= 8, -size, size).unflatten(1, (-1, 16))
    weight: Tensor = (values * block_scales.float()[..., None]).flatten(1)
    return (x.float() @ weight.T * global_scale.float()).to(x.dtype)


def plain_fp4_mm(x: Tensor, packed: Tensor, block_scales: Tensor, global_scale: Tensor) -> Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1).long()
    scales = block_scales.float().repeat_interleave(16, 1) * global_scale
    return x @ (torch.cat([sizes, -sizes])[codes] * scales).to(x.dtype).T


def fp4_inputs() -> Args:
    packed = torch.randint(256, (24, 32), dtype=torch.uint8)
    return bf16(5, 64), packed, (100 + 300 * torch.rand(24, 4)).to(FP8), torch.tensor(1e-4)


ENTRIES = [
    *pair(
        "int8-scaled-mm",
        "Triton int8 product with scales per token and channel, after vLLM's test_scaled_mm.",
        ("tile-scales", "every tile of 32 rows uses the first tile's scales."),
        plain_scaled_mm,
        scaled_mm,
        scaled_inputs,
    ),
    *pair(
        "fp8-block-mm",
        "A float8 product with a scale per block, after vLLM's test_w8a8_block_fp8_matmul.",
        ("scale-stride", "the row stride of the weight's scales leaves out a partial last block."),
        plain_block_mm,
        block_mm,
        block_inputs,
        sizes=True,
    ),
    *pair(
        "awq-gemm",
        "Triton product with packed int4 weights, after test_gemm in vLLM's test_awq_triton.",
        ("zeros-order", "the zero points are unpacked in plain order, not the interleaved one."),
        plain_awq,
        awq,
        awq_inputs,
    ),
    *pair(
        "nvfp4-gemm",
        "A product with packed float4 weights and float8 scales, after vLLM's test_nvfp4_gemm.",
        ("subnormal", "the subnormal code is decoded with a leading one, as 0.75 instead of 0.5."),
        plain_fp4_mm,
        fp4_mm,
        fp4_inputs,
    ),
]
