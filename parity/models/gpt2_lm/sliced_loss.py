"""The next-token loss, a slice of tokens at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.models.attention import wide
from parity.models.tokens import IGNORED_LABEL


class SlicedCrossEntropy(torch.autograd.Function):
    """Summed cross-entropy of (N, V) logits. The plain loss keeps a float32 log-softmax of them
    all, and its backward pass makes two more such matrices. This holds one slice at a time."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.tokens = tokens
        sums = [
            F.cross_entropy(rows.to(wide(rows.dtype)), wanted, reduction="sum")
            for rows, wanted in zip(logits.split(tokens), labels.split(tokens), strict=True)
        ]
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.tokens):
            part = slice(start, start + ctx.tokens)
            wanted = labels[part, None]
            rows = logits[part].softmax(-1, dtype=wide(logits.dtype))
            rows.scatter_add_(1, wanted.clamp(min=0), rows.new_full(wanted.shape, -1))
            gradient[part] = rows.mul_(upstream).masked_fill_(wanted == IGNORED_LABEL, 0)
        return gradient, None, None


def sliced_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    tokens: int,
    num_items_in_batch: Tensor | int | None = None,
    **unused: Any,
) -> Tensor:
    """A `loss_function` for transformers: the mean over all labels that are not ignored."""
    following = F.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL).flatten()
    total: Tensor = SlicedCrossEntropy.apply(logits.flatten(0, -2), following, tokens)  # type: ignore[no-untyped-call]
    if num_items_in_batch is None:
        return total / (following != IGNORED_LABEL).sum()
    return total / num_items_in_batch
