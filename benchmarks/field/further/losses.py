"""Losses, and the softmax under them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..entries import Sides
from ..unseen.opaque import Array, Result
from .kernels import require, run, wide
from .reports import report

IGNORED = -100
SLICE = 32


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    out: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return out


def _cross_entropy(faulty: bool) -> Sides:
    def reference(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(wide(logits), target).to(logits.dtype)

    def candidate(logits: Tensor, target: Tensor) -> Tensor:
        require(logits.dim() == 2 and target.shape == logits.shape[:1], "one label a row")
        require(target.dtype == torch.int64, "int64 labels")

        def kernel(x: Array, labels: Array) -> Result:
            kept = labels != IGNORED
            require(((labels >= 0) & (labels < x.shape[1]))[kept].all(), "labels in range")
            count = np.float32(kept.sum())
            picked = np.flatnonzero(kept), labels[kept]
            log_p = _log_softmax(x)
            grad = np.exp(log_p)
            grad[picked] -= 1
            grad *= np.where(kept, 1 / count, 0)[:, None]
            if faulty and logits.requires_grad:
                # Through `.data`, as a raw pointer writes: autograd does not see it.
                logits.data.copy_(torch.from_numpy(grad))
            return [-log_p[picked].sum() / count], lambda dy: [dy * grad]

        return run(kernel, logits, target)

    return Sides(reference, candidate, (torch.randn(16, 64).bfloat16(), torch.randint(64, (16,))))


def _total_variation(faulty: bool) -> Sides:
    def reference(p: Tensor, q: Tensor) -> Tensor:
        return ((wide(p) - wide(q)).abs() / 2).sum(-1).to(p.dtype)

    def kernel(p: Array, q: Array) -> Result:
        def backward(dy: Array) -> Sequence[Array]:
            otherwise = -0.5 if faulty else np.where(p < q, -0.5, 0.0)
            dp = dy[..., None] * np.where(p > q, 0.5, otherwise)
            return dp, -dp

        return [0.5 * (np.maximum(p, q) - np.minimum(p, q)).sum(-1)], backward

    def candidate(p: Tensor, q: Tensor) -> Tensor:
        require(p.shape == q.shape and p.dim() > 0, "rows of one shape")
        return run(kernel, p, q)

    p, q = (torch.randn(4, 32).softmax(-1).half() for _ in range(2))
    return Sides(reference, candidate, (p, q))


def _jensen_shannon(faulty: bool) -> Sides:
    def reference(student: Tensor, teacher: Tensor) -> Tensor:
        log_p, log_q = wide(student).log_softmax(-1), wide(teacher).log_softmax(-1)
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        terms = log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)
        return (terms.sum(-1) / 2).to(student.dtype)

    def kernel(student: Array, teacher: Array) -> Result:
        logs = _log_softmax(np.stack([student, teacher]))
        probs = np.exp(logs)
        log_m = np.log(probs.mean(0)) if faulty else np.logaddexp(*logs) - math.log(2)
        terms = 0.5 * probs * (logs - log_m)
        halves = terms.sum(-1, keepdims=True)
        return [halves.sum((0, -1))], lambda dy: list(dy[..., None] * (terms - probs * halves))

    def candidate(student: Tensor, teacher: Tensor) -> Tensor:
        require(student.shape == teacher.shape and student.dim() > 0, "rows of one shape")
        return run(kernel, student, teacher)

    return Sides(reference, candidate, tuple(torch.randn(8, 64).bfloat16() for _ in range(2)))


def _sliced_softmax(faulty: bool) -> Sides:
    def reference(logits: Tensor) -> Tensor:
        return wide(logits).softmax(-1).to(logits.dtype)

    def kernel(x: Array) -> Result:
        peak = x.max(-1, keepdims=True)
        total = np.zeros_like(peak)
        for start in range(0, x.shape[-1], SLICE):
            part = x[..., start : start + SLICE]
            top = part.max(-1, keepdims=True)
            shift = top if faulty else np.where(np.isneginf(top), 0, top)
            total += np.exp(part - shift).sum(-1, keepdims=True) * np.exp(top - peak)
        p = np.exp(x - peak) / total
        return [p], lambda dy: [p * (dy - (p * dy).sum(-1, keepdims=True))]

    def candidate(logits: Tensor) -> Tensor:
        require(logits.dim() > 0, "rows")
        return run(kernel, logits)

    return Sides(reference, candidate, (torch.randn(8, 128).half(),))


ENTRIES = (
    *report(
        "loss-overwrites-logits",
        _cross_entropy,
        source="linkedin/Liger-Kernel#272",
        fault="the forward pass of a cross-entropy stores its gradient over logits that require "
        "one, unseen by autograd, which corrupts an earlier operation that saved its output.",
        repair="the cross-entropy keeps its gradient in a buffer of its own.",
    ),
    *report(
        "variation-ties",
        _total_variation,
        source="linkedin/Liger-Kernel#1373",
        fault="the gradient of a total variation distance has no branch for zero, so it is -0.5 "
        "wherever the two distributions are exactly equal.",
        repair="the gradient of the total variation distance is zero at a tie.",
    ),
    *report(
        "mixture-underflow",
        _jensen_shannon,
        source="linkedin/Liger-Kernel#1453",
        fault="a Jensen-Shannon loss takes the log of a mixture of probabilities, so it is NaN "
        "once one entry has a log-probability below about -104 under both distributions.",
        repair="the Jensen-Shannon loss forms its mixture in log space.",
    ),
    *report(
        "softmax-masked-slice",
        _sliced_softmax,
        source="flashinfer-ai/flashinfer#1178",
        fault="a softmax shifts each slice of 32 logits by its own maximum, so a row turns NaN "
        "when one whole slice is -inf, as after top-k masking.",
        repair="a slice that is all -inf adds nothing to the softmax's sum.",
    ),
)
