"""Real Triton and SDPA kernels, sound and with a fault each, on any device."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import parity

Judge = Callable[[str], parity.Report]


def compare(reference, candidate, shapes, dtype, device, **options) -> parity.Report:
    source = torch.Generator().manual_seed(0)
    args = tuple(torch.randn(shape, generator=source).to(device, dtype) for shape in shapes)
    # The interpreter takes a tenth of a second for each launch.
    effort = "quick" if device == "cpu" else "normal"
    return parity.compare(reference, candidate, args, effort=effort, diagnose=False, **options)


def _layer_norm(eps: float, device: str) -> parity.Report:
    from benchmarks.field.triton_kernels import LayerNormFunction

    class Fused(nn.LayerNorm):
        def forward(self, x: Tensor) -> Tensor:
            return LayerNormFunction.apply(x, self.weight, self.bias, eps)

    sides = (kind(96, device=device, dtype=torch.float16) for kind in (nn.LayerNorm, Fused))
    return compare(*sides, [(8, 96)], torch.float16, device)


def _matmul(terms: int | None, device: str) -> parity.Report:
    from benchmarks.field.triton_kernels import matmul

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return matmul(a[:, :terms], b[:terms])

    return compare(torch.mm, kernel, [(40, 70), (70, 24)], torch.float16, device, checks="forward")


def _plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


def _triton_attention(factor: float, device: str) -> parity.Report:
    from benchmarks.field.triton_kernels import causal_attention

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return causal_attention(query * factor, key, value)

    shapes = [(1, 2, 40, 32)] * 3
    return compare(_plain_attention, kernel, shapes, torch.float16, device, checks="forward")


def _sdpa(backend: SDPBackend, dtype: torch.dtype, factor: float, device: str) -> parity.Report:
    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            scale = factor * query.shape[-1] ** -0.5
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)

    return compare(_plain_attention, kernel, [(2, 4, 64, 64)] * 3, dtype, device)


def _convolution(approximate: str, device: str) -> parity.Report:
    """cuDNN uses TF32 here by default, and the matrix product does not."""

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return F.gelu(weight @ x / 8)

    def convolved(x: Tensor, weight: Tensor) -> Tensor:
        return F.gelu(F.conv1d(x, weight[..., None]) / 8, approximate=approximate)

    return compare(plain, convolved, [(8, 64, 256), (64, 64)], torch.float32, device)


def cases(device: str) -> Iterator[tuple[str, Judge, Judge]]:
    """Each kernel's name, with its sound and its faulty form."""
    yield "triton/layer-norm", partial(_layer_norm, 1e-5), partial(_layer_norm, 1e-3)
    yield "triton/matmul", partial(_matmul, None), partial(_matmul, 69)
    yield "triton/attention", partial(_triton_attention, 1), partial(_triton_attention, 1.02)
    yield "tf32/convolution", partial(_convolution, "none"), partial(_convolution, "tanh")
    backends = [SDPBackend.FLASH_ATTENTION]
    if device == "cuda":
        backends += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for backend in backends:
        for dtype in (torch.float16, torch.bfloat16):
            name = f"sdpa/{backend.name.lower()}/{str(dtype).removeprefix('torch.')}"
            yield name, partial(_sdpa, backend, dtype, 1), partial(_sdpa, backend, dtype, 1.03)
