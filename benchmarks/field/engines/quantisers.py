"""Dynamic quantisers, and layers that quantise their own weights, against the plain layer."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .build import FP8, FP8_MAX, Args, bf16, fp16, need_16_bits, need_dense, next_power, pair


@triton.jit
def _int8_rows(out, x, scales, width, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, d = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + d, mask=d < width, other=0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values), 0), 1e-10)
    steps = values * (127 / largest)
    if not FAULT:
        # Adding 1.5 * 2^23 leaves no fraction, and rounds to even.
        steps = (steps + 12582912.0) - 12582912.0
    tl.store(out + row * width + d, steps.to(tl.int8), mask=d < width)
    tl.store(scales + row, largest / 127)


def int8_rows(fault: bool, out: Tensor, x: Tensor, scales: Tensor) -> None:
    need_dense(torch.float16, x)
    need_dense(torch.int8, out)
    need_dense(torch.float32, scales)
    rows, width = x.shape
    assert out.shape == x.shape and scales.shape == (rows, 1)
    _int8_rows[(rows,)](out, x, scales, width, next_power(width), fault)


def plain_int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return (x.float() / scales).round().clamp(-128, 127).to(torch.int8), scales


@torch.no_grad()
def fp8_groups(
    fault: bool, x: Tensor, group_size: int, eps: float = 1e-10
) -> tuple[Tensor, Tensor]:
    need_16_bits(x)
    assert x.is_contiguous() and x.shape[-1] % group_size == 0
    groups = x.view(-1, group_size).float()
    low, high = torch.aminmax(groups, dim=1, keepdim=True)
    scales = (high.abs() if fault else torch.maximum(high, -low)).clamp(min=eps) / FP8_MAX
    codes = (groups * scales.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return codes.view(x.shape), scales.view(*x.shape[:-1], -1)


def plain_fp8_groups(x: Tensor, group_size: int, eps: float = 1e-10) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(-1).clamp(min=eps) / FP8_MAX
    return (groups / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(-2).to(FP8), scales


def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def _row_scales(x: Tensor, top: float) -> Tensor:
    largest = x.float().abs().amax(-1, keepdim=True)
    return torch.where(largest > 0, largest / top, 1.0)


@torch.no_grad()
def w8a16(fault: bool, x: Tensor, weight: Tensor) -> Tensor:
    need_16_bits(x, weight)
    scales = _row_scales(weight, 127)
    steps = weight.float() / scales
    codes = (steps + 0.5 if fault else steps.round()).to(torch.int8)
    return (x.float() @ codes.float().T * scales.T).to(x.dtype)


@torch.no_grad()
def w4a16(fault: bool, x: Tensor, weight: Tensor) -> Tensor:
    need_16_bits(x, weight)
    assert weight.shape[1] % 32 == 0
    groups = weight.float().unflatten(1, (-1, 32))
    low, high = (
        groups.amin(-1, keepdim=True).clamp(max=0),
        groups.amax(-1, keepdim=True).clamp(min=0),
    )
    scales = torch.where(high > low, (high - low) / 15, 1.0)
    zeros = (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15).to(torch.uint8)
    packed = codes[..., ::2] | (codes[..., 1::2] << 4)
    unpacked = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    restored: Tensor = (unpacked - (zeros + 1 if fault else zeros)) * scales
    return (x.float() @ restored.flatten(1).to(x.dtype).float().T).to(x.dtype)


def w4a16_inputs(tokens: int = 6, groups: int = 4, outputs: int = 40) -> Args:
    return fp16(tokens, 32 * groups), fp16(outputs, 32 * groups) * 0.05


@torch.no_grad()
def w8a8(fault: bool, x: Tensor, weight: Tensor) -> Tensor:
    need_16_bits(x, weight)
    x_scales, w_scales = _row_scales(x, FP8_MAX), _row_scales(weight, FP8_MAX)
    a, b = x.float() / x_scales, weight.float() / w_scales
    if fault:
        a = (a.view(torch.int32) & -(1 << 20)).view(torch.float32)
    a, b = (t.clamp(-FP8_MAX, FP8_MAX).to(FP8).float() for t in (a, b))
    return (a @ b.T * x_scales * w_scales.T).to(x.dtype)


ENTRIES = [
    *pair(
        "int8-per-token",
        "Triton int8 quantiser by token, after vLLM's test_dynamic_scaled_int8_quant.",
        ("truncates", "the cast to int8 truncates towards zero instead of rounding."),
        plain_int8_rows,
        int8_rows,
        lambda: (fp16(7, 67) * 30,),
        contract={"outputs": ["out", "scales"]},
    ),
    *pair(
        "fp8-per-group",
        "A float8 quantiser with a scale per group, after SGLang's test_per_token_group_quant_fp8.",
        ("signed-max", "the scale comes from the largest value, not the largest magnitude."),
        plain_fp8_groups,
        fp8_groups,
        lambda: (torch.rand(7, 128).bfloat16(), 32),
    ),
    *pair(
        "int8-weights",
        "Int8 weights against the plain layer, after vLLM's test_gptq_allspark_gemm_ampere.",
        (
            "add-half",
            "weights are rounded by adding 0.5 and truncating: negative ones rise a step.",
        ),
        plain_linear,
        w8a16,
        lambda: (fp16(6, 96), fp16(40, 96) * 0.05),
        contract={"quantizes": {"weight": {"format": "int8"}}},
    ),
    *pair(
        "int4-weights",
        "Packed int4 weights against the plain layer, after vLLM's test_awq_marlin_gemm.",
        ("zero-point", "the zero point is one too large when the weights are restored."),
        plain_linear,
        w4a16,
        w4a16_inputs,
        sizes=True,
        contract={"quantizes": {"weight": {"format": "int4", "group": 32, "zero_point": True}}},
    ),
    *pair(
        "fp8-linear",
        "Float8 inputs and weights against the plain layer, after FlashInfer's test_bmm_fp8.",
        ("cut-mantissa", "the input's mantissa is cut to three bits instead of rounded."),
        plain_linear,
        w8a8,
        lambda: (bf16(12, 96), bf16(40, 96) * 0.05),
        contract={"quantizes": {name: {"format": "float8_e4m3fn"} for name in ("x", "weight")}},
    ),
]
