"""TF32 on any device: float32 products whose operands keep 10 bits of their 23."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.sides.torch.internals import DispatchMode

#: It keeps as many bits.
LIKE_TF32 = torch.float16
_DROPPED = 2**13
# The positions of each product's two operands.
_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
}


def as_tf32(tensor: Tensor, *, nearest: bool = True) -> Tensor:
    """cuBLAS and cuDNN round to the nearest. Triton leaves it to the hardware, which truncates."""
    bits = tensor.float().view(torch.int32) + (_DROPPED // 2 if nearest else 0)
    return bits.bitwise_and(-_DROPPED).view(torch.float32).to(tensor.dtype)


class Tf32Products(DispatchMode):
    """It truncates, which errs more than rounding does. Attention is computed step by step."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with sdpa_kernel(SDPBackend.MATH), super().active():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _OPERANDS.get(func.overloadpacket.__name__, ())
        args = [
            as_tf32(value, nearest=False)
            if at in operands and value.dtype == torch.float32
            else value
            for at, value in enumerate(args)
        ]
        return func(*args, **(kwargs or {}))
