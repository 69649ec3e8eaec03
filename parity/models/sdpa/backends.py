"""torch's attention back ends, each forced to use its kernel with no fallback."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.core.errors import Refusal
from parity.sides.torch.context import Context


class Attention(nn.Module):
    """A kernel behind the signature of `F.scaled_dot_product_attention`."""

    def __init__(self, kernel: Callable[..., Tensor]) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        return self.kernel(
            query,
            key,
            value,
            attn_mask,
            dropout_p=dropout_p if self.training else 0.0,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
        )


def math_attention(*args: Any, **kwargs: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def _fused_attention(
    backend: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> Tensor:
    """The fused kernels take exactly four axes, with the last one dense."""
    batch = query.shape[:-3]

    def folded(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * max(0, 3 - tensor.dim())]
        last = tensor.shape[-3:]
        tensor = tensor.expand(*batch, *last).reshape(math.prod(batch), *last)
        return tensor if tensor.stride(-1) == 1 else tensor.new_empty(tensor.shape).copy_(tensor)

    args = [None if tensor is None else folded(tensor) for tensor in (query, key, value, mask)]
    # torch says why it turned a kernel down only in warnings.
    with warnings.catch_warnings(record=True) as caught, sdpa_kernel(getattr(SDPBackend, backend)):
        warnings.simplefilter("always")
        try:
            output = F.scaled_dot_product_attention(*args, **kwargs)  # type: ignore[arg-type]
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            reasons = " ".join(str(each.message).partition(" (Triggered")[0] for each in caught)
            raise Refusal(f"torch's {backend} does not take these inputs. {reasons}") from error
    return output.reshape(*query.shape[:-1], value.shape[-1])


_HALF_ONLY = ("FLASH_ATTENTION", "CUDNN_ATTENTION")


def _build(
    backend: str, devices: tuple[str, ...], module: nn.Module, context: Context
) -> nn.Module:
    if context.device.type not in devices:
        raise Refusal(
            f"torch has no {backend} back end on {context.device.type}. "
            f"Set device to {' or '.join(devices)}, or use chunked."
        )
    if context.device.type == "cuda" and backend in _HALF_ONLY and context.dtype.itemsize > 2:
        raise Refusal(
            f"On CUDA, torch's {backend} takes only float16 and bfloat16. Set dtype to one of "
            "those, or use efficient."
        )
    return Attention(partial(_fused_attention, backend)).train(module.training)


flash = partial(_build, "FLASH_ATTENTION", ("cpu", "cuda"))
efficient = partial(_build, "EFFICIENT_ATTENTION", ("cuda",))
cudnn = partial(_build, "CUDNN_ATTENTION", ("cuda",))
