"""Losses."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .build import BF16, FP16, fault, functions, load, sound, swapped
from .decoder import language_model

IGNORE, SMOOTHING = -100, 0.1


def _targets(logits, labels):
    """Which rows count, and a column of labels that is safe to gather with."""
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError("expected logits of shape (rows, classes) and one label per row")
    kept = labels[:, None] != IGNORE
    return kept, labels[:, None].long() * kept


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, count_ignored):
        (wide,) = load(logits)
        kept, index = _targets(logits, labels)
        ctx.count = len(labels) if count_ignored else int(kept.sum())
        ctx.save_for_backward(logits, kept, index)
        losses = -wide.log_softmax(-1).gather(1, index)
        return (losses.where(kept, 0) / ctx.count).sum().to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, kept, index = ctx.saved_tensors
        logits, grad = load(logits, grad)
        slope = logits.softmax(-1).scatter_add(1, index, -torch.ones(index.shape))
        return (slope * (grad / ctx.count)).where(kept, 0), None, None


class Kernel(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return CrossEntropy.apply(logits, labels, False)


class MeanOverAllRows(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return CrossEntropy.apply(logits, labels, True)


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def smoothed_by_gather(logits, labels):
    kept, index = _targets(logits, labels)
    logs = logits.log_softmax(-1)
    losses = (SMOOTHING - 1) * logs.gather(1, index) - SMOOTHING * logs.mean(-1, keepdim=True)
    return losses[kept].mean()


class SmoothedForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)
        return smoothed_by_gather(logits, labels)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, labels = ctx.saved_tensors
        kept, index = _targets(logits, labels)
        slope = logits.softmax(-1) - torch.zeros_like(logits).scatter(1, index, 1)
        return (slope * (grad / kept.sum())).where(kept, 0), None


def smoothed_kernel(logits, labels):
    return SmoothedForwardOnly.apply(logits, labels)


def classified():
    return 2 * torch.randn(12, 40), torch.randint(40, (12,))


def distil(student, teacher):
    targets = teacher.detach().log_softmax(-1)
    return functional.kl_div(
        student.log_softmax(-1), targets, reduction="batchmean", log_target=True
    )


class Distil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student, teacher):
        learnt, taught = load(student, teacher)
        ctx.save_for_backward((learnt.softmax(-1) - taught.softmax(-1)) / len(student))
        return distil(learnt, taught).to(student.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, _grad):
        return ctx.saved_tensors[0].clone(), None


def distil_kernel(student, teacher):
    return Distil.apply(student, teacher.detach())


def two_logits():
    return torch.randn(12, 40), 2 * torch.randn(12, 40)


ENTRIES = [
    fault(
        "cross-entropy-counts-ignored",
        "The mean divides by all rows, including those labelled -100.",
        swapped(language_model, "loss", MeanOverAllRows, BF16),
    ),
    fault(
        "label-smoothing-forward-only",
        "The backward pass uses one-hot targets although the forward pass smooths them.",
        functions(smoothed, smoothed_kernel, classified),
    ),
    fault(
        "distillation-ignores-upstream-gradient",
        "The gradient stored by the forward pass is not multiplied by the incoming gradient.",
        functions(distil, distil_kernel, two_logits, FP16),
    ),
    sound(
        "cross-entropy-kernel",
        "A fused cross entropy that leaves ignored rows out of the mean and the gradient.",
        swapped(language_model, "loss", Kernel, BF16),
    ),
    sound(
        "label-smoothing-by-gather",
        "The smoothed loss is a mix of the label's log-probability and the mean one.",
        functions(smoothed, smoothed_by_gather, classified),
    ),
]
