"""Floating-point formats of 8 bits and fewer, on which most of torch's operators raise.

An argument in one is held as its bytes, so that probes may shuffle and resize it and nothing casts
it. A result in one is compared as float32, which holds each of its values exactly.
"""

import torch
from torch import Tensor

#: The values of a 4-bit float (E2M1) without its sign, in the order of their codes.
FLOAT4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def is_narrow(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def decoded(tensor: Tensor) -> Tensor:
    """As float32, if it is narrow. A byte that packs two values gives both, the low one first."""
    if not is_narrow(tensor.dtype):
        return tensor
    if "float4" not in str(tensor.dtype):
        return tensor.float()
    packed = tensor.view(torch.uint8).long()
    values = torch.tensor(FLOAT4_VALUES, dtype=torch.float32, device=tensor.device)
    return torch.cat([values, -values])[torch.stack([packed % 16, packed // 16], -1).flatten(-2)]
