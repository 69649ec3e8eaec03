"""What the optimised attention implementations share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.models.model import Context


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and statistics: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def attention_weights(
    query: Tensor, key: Tensor, bias: Tensor | None, *, scale: float, dropout: float
) -> Tensor:
    """dropout(softmax(scale * query @ key^T + bias)), from (..., T, D) and (..., S, D).

    The scale goes on the queries and the bias is added in place, so that the (T, S) matrix is
    allocated twice where the plain formula allocates it four times.
    """
    scores = (query * scale) @ key.mT
    if bias is not None:
        scores += bias
        if scores.dtype == torch.float16:
            # A score below -16 plus the mask's -65504 overflows, and a row of those gives NaN.
            scores.detach().clamp_(min=torch.finfo(torch.float16).min)
    weights = scores.softmax(-1)
    return F.dropout(weights, dropout) if dropout else weights


def transformers_sdpa(module: nn.Module, context: Context) -> nn.Module:
    """`module` with any transformers attention in it switched to torch's SDPA."""
    if hasattr(module, "set_attn_implementation"):
        module.set_attn_implementation("sdpa")  # type: ignore[operator]
    elif hasattr(config := getattr(module, "config", None), "_attn_implementation"):
        config._attn_implementation = "sdpa"  # type: ignore[union-attr]
    else:
        for child in module.children():
            transformers_sdpa(child, context)
    return module
