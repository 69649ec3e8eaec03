"""Loss kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array
from .launching import Single, call, refuse_second_derivative, run
from .models import VOCABULARY, Decoder, wide
from .planting import Hosted, function, planted, rewritten

IGNORED = -100
TEMPERATURE = 2.0
Z_LOSS = 0.01


class Loss(nn.Module):
    """Cross-entropy plus a penalty on the log partition, averaged over the labels that count."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, keep = wide(logits), labels != IGNORED
        each = F.cross_entropy(logits, labels, reduction="none")
        each = each + Z_LOSS * logits.logsumexp(-1).square() * keep
        return each.sum() / keep.sum().clamp_min(1)


class Trainee(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decoder = Decoder()
        self.loss = Loss()

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.decoder(tokens, torch.arange(tokens.shape[1], device=tokens.device)[None])
        loss: Tensor = self.loss(logits.flatten(0, 1), labels.flatten())
        return loss


def trainee() -> Hosted:
    tokens, labels = torch.randint(VOCABULARY, (2, 16)), torch.randint(VOCABULARY, (2, 16))
    return Trainee().bfloat16(), (tokens, labels)


class FusedLoss(Loss):
    def kernel(self, logits: Array, labels: Array) -> Single:
        keep = (labels != IGNORED)[:, None]
        share = keep.astype(np.float32) / max(int(keep.sum()), 1)
        target = labels[:, None] == np.arange(logits.shape[1])
        peak = logits.max(-1, keepdims=True)
        shifted = logits - peak
        log_sum = np.log(np.exp(shifted).sum(-1, keepdims=True))
        log_p, partition = shifted - log_sum, peak + log_sum
        each = Z_LOSS * partition**2 - np.where(target, log_p, 0).sum(-1, keepdims=True)

        def backward(dy: Array) -> Sequence[Array]:
            return [(np.exp(log_p) * (1 + 2 * Z_LOSS * partition) - target) * share * dy]

        return np.asarray((each * share).sum()), backward

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return run(self.kernel, torch.bfloat16, logits, labels, out_dtype=torch.float32)


class UnpenalisedLoss(FusedLoss):
    def kernel(self, logits: Array, labels: Array) -> Single:
        loss, backward = super().kernel(logits, labels)
        keep = labels != IGNORED
        partition = np.logaddexp.reduce(logits[keep], axis=-1)
        return loss - Z_LOSS * np.square(partition).sum() / max(int(keep.sum()), 1), backward


def distil(student: Tensor, teacher: Tensor) -> Tensor:
    log_p = (teacher.detach() / TEMPERATURE).log_softmax(-1)
    log_q = (student / TEMPERATURE).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1) * TEMPERATURE**2


class _Distil(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor) -> Tensor:
        ctx.save_for_backward(student, teacher)
        return distil(student, teacher)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        q, p = ((logits / TEMPERATURE).softmax(-1) for logits in ctx.saved_tensors)
        return (q - p) * TEMPERATURE**2 * dy[..., None], None


def fused_distil(student: Tensor, teacher: Tensor) -> Tensor:
    return call(_Distil, student, teacher.detach())


ENTRIES = (
    planted(
        "z-loss-not-reported",
        "The fused loss leaves the z-loss penalty out of the value it returns, though its "
        "gradient includes it.",
        trainee,
        "loss",
        UnpenalisedLoss,
    ),
    function(
        "temperature-missing-from-gradient",
        "The distillation loss's backward pass omits the chain rule's 1 / temperature, so the "
        "student's gradient is twice too large.",
        distil,
        fused_distil,
        lambda: (torch.randn(16, 64), torch.randn(16, 64)),
        fault=True,
    ),
    rewritten(
        "loss-fused",
        "Cross-entropy and its z-loss run as one kernel that weights each row before summing.",
        trainee,
        Loss,
        FusedLoss,
    ),
)
