"""Kernels in Triton, ours and Liger's. None runs in bfloat16, which the interpreter lacks."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.field.entries import Sides
from benchmarks.field.libraries.building import (
    FLOAT16,
    FLOAT32,
    FORWARD_ONLY,
    entries,
    overwrites,
    prepared,
    randn,
    with_weights_of,
)


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ value


class TritonLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        from benchmarks.field.triton_kernels import LayerNormFunction

        function: Any = LayerNormFunction
        output: Tensor = function.apply(input, self.weight, self.bias, self.eps)
        return output


def _triton_softmax(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import softmax

    return Sides(_softmax, softmax, (3 * randn(16, 781, dtype=dtype),), options=FORWARD_ONLY)


def _triton_layer_norm(dtype: torch.dtype) -> Sides:
    reference = prepared(nn.LayerNorm(200), dtype)
    candidate = with_weights_of(reference, TritonLayerNorm(200))
    return Sides(reference, candidate, (randn(16, 200, dtype=dtype),))


def _triton_matmul(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import matmul

    args = (randn(48, 200, dtype=dtype), randn(200, 72, dtype=dtype))
    return Sides(_matmul, matmul, args, options=FORWARD_ONLY)


def _triton_attention(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import causal_attention

    args = tuple(randn(1, 2, 72, 32, dtype=dtype) for _ in range(3))
    return Sides(_causal_attention, causal_attention, args, options=FORWARD_ONLY)


def _targets(count: int, num_classes: int) -> Tensor:
    targets = torch.randint(num_classes, (count,))
    targets[::5] = -100
    return targets


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets)


def _fused_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.ops import LigerCrossEntropyFunction

    loss: Tensor = LigerCrossEntropyFunction.apply(logits, targets, None)[0]
    return loss


def _on_dense_logits(logits: Tensor, targets: Tensor) -> Tensor:
    return _fused_cross_entropy(logits.contiguous(), targets)


def _liger_cross_entropy(dtype: torch.dtype, *, any_layout: bool = False) -> Sides:
    args = (2 * randn(16, 500, dtype=dtype), _targets(16, 500))
    candidate = _fused_cross_entropy if any_layout else _on_dense_logits
    return Sides(_cross_entropy, candidate, args, options=overwrites("logits"))


class HeadWithLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(64, 500, bias=False)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden), targets)


class LigerHeadWithLoss(HeadWithLoss):
    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss: Tensor = LigerFusedLinearCrossEntropyLoss()(self.head.weight, hidden, targets)
        return loss


def _liger_linear_cross_entropy(dtype: torch.dtype) -> Sides:
    reference = prepared(HeadWithLoss(), dtype)
    candidate = with_weights_of(reference, LigerHeadWithLoss())
    return Sides(reference, candidate, (randn(16, 64, dtype=dtype), _targets(16, 500)))


def _liger_rms_norm(dtype: torch.dtype) -> Sides:
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import LigerRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    from benchmarks.field.triton_kernels import rsqrt

    rms_norm.rsqrt = rsqrt
    reference = prepared(LlamaRMSNorm(96), dtype)
    candidate = with_weights_of(reference, LigerRMSNorm(96))
    args = (randn(2, 8, 96, dtype=dtype),)
    return Sides(reference, candidate, args, options=overwrites("upstream"))


def _liger_softmax(dtype: torch.dtype) -> Sides:
    from liger_kernel.transformers import LigerSoftmax

    return Sides(nn.Softmax(-1).eval(), LigerSoftmax().eval(), (3 * randn(16, 200, dtype=dtype),))


ENTRIES = (
    *entries("triton-softmax", "A fused softmax.", _triton_softmax, FLOAT32, FLOAT16),
    *entries("triton-layer-norm", "With its own backward.", _triton_layer_norm, FLOAT32, FLOAT16),
    *entries("triton-matmul", "Tiled, and always rounded to float16.", _triton_matmul, FLOAT16),
    *entries("triton-attention", "Causal flash attention.", _triton_attention, FLOAT32, FLOAT16),
    *entries(
        "liger-cross-entropy", "Stores its gradient in the logits.", _liger_cross_entropy, FLOAT32
    ),
    *entries(
        "liger-cross-entropy-any-layout",
        "In Liger 0.8.7, the gradient is not computed if the logits' last axis is strided.",
        partial(_liger_cross_entropy, any_layout=True),
        FLOAT32,
        fault=True,
    ),
    *entries(
        "liger-linear-cross-entropy",
        "The head and the loss, in chunks.",
        _liger_linear_cross_entropy,
        FLOAT32,
    ),
    *entries(
        "liger-rms-norm",
        "Reuses the upstream gradient's memory.",
        _liger_rms_norm,
        FLOAT32,
        FLOAT16,
    ),
    *entries("liger-softmax", "With its own backward.", _liger_softmax, FLOAT32, FLOAT16),
)
