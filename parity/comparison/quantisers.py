"""Textbook quantisers: the largest value of each group sets its scale, and the rest are rounded."""

import torch
from torch import Tensor
from torch.nn import functional

from parity.sides.narrow_floats import FLOAT4_VALUES
from parity.spec.contract import Quantisation

_BITS = {"int8": 8, "int4": 4}
# From the OCP's Microscaling specification, and NVIDIA's description of NVFP4.
_GROUPS = {"mxfp4": 32, "nvfp4": 16}


def _groups(matrices: Tensor, rows: int, columns: int) -> Tensor:
    """As (..., block, row, block, column). A last block that is short repeats its edge."""
    padding = (0, -matrices.shape[-1] % columns, 0, -matrices.shape[-2] % rows)
    padded = functional.pad(matrices, padding, mode="replicate")
    return torch.unflatten(torch.unflatten(padded, -1, (-1, columns)), -3, (-1, rows))


def _nonzero(scale: Tensor) -> Tensor:
    return scale.where(scale > 0, 1)


def _to_float8(values: Tensor, name: str) -> Tensor:
    most = torch.finfo(dtype := getattr(torch, name)).max
    return values.clamp(-most, most).to(dtype).to(values.dtype)


def _to_float4(values: Tensor) -> Tensor:
    grid = values.new_tensor(FLOAT4_VALUES)
    return (
        grid[torch.bucketize(values.abs().contiguous(), (grid[1:] + grid[:-1]) / 2)] * values.sign()
    )


def _round_trip(groups: Tensor, how: Quantisation, half_step: bool) -> Tensor:
    largest = groups.abs().amax((-3, -1), keepdim=True)
    if how.format in _BITS and how.zero_point:
        low = groups.amin((-3, -1), keepdim=True).clamp(max=0)
        high, steps = groups.amax((-3, -1), keepdim=True).clamp(min=0), 2 ** _BITS[how.format] - 1
        zero = (-low / (scale := _nonzero((high - low) / steps))).round()
        return (((groups / scale).round() + zero).clamp(0, steps) - zero) * scale
    if how.format in _BITS:
        most = 2 ** (_BITS[how.format] - 1) - 1
        scale = _nonzero(largest / (most + half_step / 2))
        return (groups / scale).round().clamp(-most, most) * scale
    if how.format == "mxfp4":  # A power of two that puts the largest value between 4 and 8.
        scale = (_nonzero(largest).log2().floor() - 2).exp2()
        return _to_float4(groups / scale) * scale
    if how.format == "nvfp4":  # Each group's scale is in float8, under one for the whole tensor.
        whole = _nonzero(largest.max() / torch.finfo(torch.float8_e4m3fn).max)
        scale = _nonzero(_to_float8(largest / whole, "float8_e4m3fn") * whole / FLOAT4_VALUES[-1])
        return _to_float4(groups / scale) * scale
    scale = _nonzero(largest / torch.finfo(getattr(torch, how.format)).max)
    return _to_float8(groups / scale, how.format) * scale


def quantised(tensor: Tensor, how: Quantisation, *, half_step: bool = False) -> Tensor:
    """The values that come back from that format, in float32 or wider. A row is the last axis.

    With `half_step`, int8 has a scale of 127.5 steps, as in torchao: the largest value rounds too.
    """
    wide = torch.atleast_2d(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)))
    matrices = (
        wide.reshape(1, 1, -1) if how.group == "tensor" else wide.reshape(-1, *wide.shape[-2:])
    )
    height, width = matrices.shape[-2:]
    group = None if how.group == "tensor" else how.group or _GROUPS.get(how.format)
    rows, columns = group if isinstance(group, tuple) else (1, group or width)
    groups = _round_trip(_groups(matrices, min(rows, height), min(columns, width)), how, half_step)
    return groups.flatten(-2).flatten(-3, -2)[..., :height, :width].reshape(tensor.shape)
