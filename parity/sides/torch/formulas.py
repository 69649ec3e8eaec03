"""torch's fused functions written out in steps, so that each step can be altered.

Each returns None for arguments that it does not cover, and the fused function is then used.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.sides.torch.internals import SAFE_SOFTMAX


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = query.dtype
    if dtype.itemsize < 4:
        query, key, value = query.float(), key.float(), value.float()
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return (SAFE_SOFTMAX(scores, -1) @ value).to(dtype)


def _multi_head_attention() -> Callable[..., Any]:
    """torch's own function, without the check that hands the call to an active function mode."""
    whole = F.multi_head_attention_forward
    scope = {**whole.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(whole.__code__, scope, whole.__name__, whole.__defaults__)


def _silu(input: Tensor, inplace: bool = False) -> Tensor | None:
    return None if inplace else input * input.sigmoid()


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return input * ((input * math.sqrt(0.5)).erf() + 1) * 0.5
    inner: Tensor = (input + input.pow(3) * 0.044715) * math.sqrt(2 / math.pi)
    return input * (inner.tanh() + 1) * 0.5


def _softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    # Not -inf for a row that is all masked, whose weights must stay finite.
    peak = input.detach().amax(dim, keepdim=True).nan_to_num(neginf=0)
    weights = (input.to(dtype or input.dtype) - peak).exp()
    return weights / weights.sum(dim, keepdim=True).clamp(min=1e-30)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine(input * (squares + (eps or 1e-30)).rsqrt(), weight, None)


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = input - input.mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return _affine(_rms_norm(centred, normalized_shape, None, eps), weight, bias)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if training:
        return None
    unit = (input.movedim(1, -1) - running_mean) * (running_var + eps).rsqrt()
    return _affine(unit, weight, bias).movedim(-1, 1)


#: These always run in steps: most faults in attention are about its softmax.
ATTENTION: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head_attention(),
}
#: These run in steps only on request.
FORMULAS: dict[str, Callable[..., Any]] = {
    "silu": _silu,
    "gelu": _gelu,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
}
