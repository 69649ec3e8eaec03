"""What the optimised attention implementations share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.sides.torch.context import Context

# 2 MiB in float32: about a CPU's second-level cache.
SCORES_AT_ONCE = 2**19


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and statistics: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def split_heads(packed: Tensor, parts: int, heads: int) -> list[Tensor]:
    """Split (B, T, parts * H * D) into `parts` tensors of (B, H, T, D), such as Q, K and V."""
    return [part.transpose(1, 2) for part in packed.unflatten(-1, (parts, heads, -1)).unbind(2)]


def output_only(returned: Any) -> dict[str, Any]:
    """Compare the output and not the attention weights, which fused kernels do not return."""
    return {"output": returned[0] if isinstance(returned, tuple | list) else returned}


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, scale: float, dropout: float
) -> Tensor:
    """dropout(softmax(scale * query @ key^T + bias)) @ value, with the heads merged.

    From (B, H, T, D) and (B, H, S, D) to (B, T, H * D). It computes a few heads at a time, so the
    only full (B, H, T, S) tensor kept is the softmax's result, which the backward pass needs.
    """
    batch, heads, queries, _ = query.shape
    # With dropout, take all heads at once, so that its random mask matches the reference's.
    count = heads if dropout else max(1, SCORES_AT_ONCE // (batch * queries * key.shape[2]))
    groups = [each.split(count, dim=1) for each in (query * scale, key, value)]
    biases = None if bias is None else bias.expand(batch, heads, queries, -1).split(count, dim=1)
    outputs = []
    for index, (scaled, keys, values) in enumerate(zip(*groups, strict=True)):
        scores = scaled @ keys.mT
        if biases is not None:
            scores += biases[index]
            if scores.dtype == torch.float16:
                # A score below -16 plus the mask's -65504 overflows, and a row of those gives NaN.
                scores.detach().clamp_(min=torch.finfo(torch.float16).min)
        weights = scores.softmax(-1).to(value.dtype)
        outputs.append(
            ((F.dropout(weights, dropout) if dropout else weights) @ values).transpose(1, 2)
        )
    return torch.cat(outputs, dim=2).flatten(2)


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
