"""Cross-entropy that never holds all of the logits."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch
from .recipes import BF16, FP32, Recipe, Variant, Workload, fault, sound
from .transformer import VOCAB, WIDTH, Decoder, linear

IGNORED = -100
VOCAB_BLOCK = 128


class HeadLoss(nn.Module):
    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.head, self.smoothing = linear(WIDTH, VOCAB), smoothing

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).float(), labels, label_smoothing=self.smoothing)


class TrainingStep(nn.Module):
    """Returns the loss of one micro-batch out of `accumulation`."""

    def __init__(self, smoothing: float, accumulation: int) -> None:
        super().__init__()
        self.body = Decoder(3)
        self.body.head = nn.Identity()
        self.loss, self.accumulation = HeadLoss(smoothing), accumulation

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self.loss(self.body(tokens).flatten(0, 1), labels.flatten())
        return loss / self.accumulation


def training_step(smoothing: float = 0.0, accumulation: int = 1) -> Workload:
    text = torch.randint(VOCAB, (2, 49))
    labels = text[:, 1:].clone()
    labels[0, :5] = labels[1, -9:] = IGNORED
    return Workload(TrainingStep(smoothing, accumulation), (text[:, :-1].clone(), labels))


class ChunkedLoss(nn.Module):
    def __init__(self, old: HeadLoss, variant: Variant) -> None:
        super().__init__()
        self.head, self.smoothing, self.variant = old.head, old.smoothing, variant

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        sums, counts = [], []
        for part, wanted in zip(x.chunk(4), labels.chunk(4), strict=True):
            logits = self.head(part).float()
            sums.append(
                F.cross_entropy(logits, wanted, reduction="sum", label_smoothing=self.smoothing)
            )
            counts.append((wanted != IGNORED).sum())
        if self.variant.flaw == "chunked-loss-averages-chunk-means":
            return (torch.stack(sums) / torch.stack(counts)).mean()
        return torch.stack(sums).sum() / torch.stack(counts).sum()


class FusedLoss(nn.Module):
    """Projection and cross-entropy in one kernel, a block of the vocabulary at a time."""

    def __init__(self, old: HeadLoss, variant: Variant) -> None:
        super().__init__()
        self.head, self.smoothing, self.variant = old.head, old.smoothing, variant

    def kernel(self, x: Array, weight: Array, labels: Array) -> Result:
        flaw = self.variant.flaw
        kept = (labels != IGNORED).astype(np.float32)[:, None]
        share = kept / kept.sum()
        blocks = [slice(i, i + VOCAB_BLOCK) for i in range(0, VOCAB, VOCAB_BLOCK)]

        def target(block: slice, smoothing: float) -> Array:
            hit: Array = (labels[:, None] == np.arange(VOCAB)[block]).astype(np.float32)
            return (1 - smoothing) * hit + smoothing / VOCAB

        log_total, expected = np.full_like(share, -np.inf), np.zeros_like(share)
        for block in blocks:
            logits = x @ weight[block].T
            peak = logits.max(-1, keepdims=True)
            block_total = np.exp(logits - peak).sum(-1, keepdims=True)
            log_total = np.logaddexp(log_total, peak + np.log(block_total))
            expected += (target(block, self.smoothing) * logits).sum(-1, keepdims=True)

        def backward(grad: Array) -> tuple[Array, Array]:
            smoothing = 0.0 if flaw == "fused-loss-backward-forgets-smoothing" else self.smoothing
            scale = share if flaw == "fused-loss-ignores-upstream-gradient" else share * grad
            dx, dweight = np.zeros_like(x), np.zeros_like(weight)
            for block in blocks:
                p = np.exp(x @ weight[block].T - log_total)
                dlogits = (p - target(block, smoothing)) * scale
                dx += dlogits @ weight[block]
                dweight[block] = dlogits.T @ x
            return dx, dweight

        return (((log_total - expected) * share).sum(),), backward

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        dtype = self.variant.dtype
        return launch(self.kernel, dtype, x, self.head.weight, labels, out_dtype=FP32)[0]


ENTRIES = (
    fault(
        "chunked-loss-averages-chunk-means",
        "Chunks count equally though they hold different numbers of labelled tokens.",
        Recipe(training_step, HeadLoss, ChunkedLoss),
        FP32,
        "loss",
    ),
    fault(
        "fused-loss-backward-forgets-smoothing",
        "The loss has label smoothing of 0.05, and its gradient has none.",
        Recipe(partial(training_step, smoothing=0.05), HeadLoss, FusedLoss),
        BF16,
        "loss",
    ),
    fault(
        "fused-loss-ignores-upstream-gradient",
        "The kernel assumes an upstream gradient of one, but the step halves its loss.",
        Recipe(partial(training_step, accumulation=2), HeadLoss, FusedLoss),
        FP32,
        "loss",
    ),
    sound(
        "chunked-loss",
        "Cross-entropy summed over four chunks of tokens, some of them unlabelled.",
        Recipe(training_step, HeadLoss, ChunkedLoss),
        BF16,
    ),
    sound(
        "fused-projection-and-loss",
        "One kernel for the head and a smoothed cross-entropy, tiled over the vocabulary.",
        Recipe(partial(training_step, smoothing=0.05, accumulation=2), HeadLoss, FusedLoss),
        BF16,
    ),
)
