"""Facts about floating-point formats."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounding_unit(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


def smallest_step(dtype: torch.dtype) -> float:
    """The spacing of subnormals: rounding near zero is absolute, which matters in float16."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work for tensors on `device` is done. MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
