"""Facts about floating-point formats."""

from functools import cache

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounding_unit(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


def smallest_step(dtype: torch.dtype) -> float:
    """The spacing of subnormals: rounding near zero is absolute, which matters in float16."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


@cache
def has_float64(device: torch.device) -> bool:
    """Some accelerators refuse it, and some compute in float32 under its name."""
    if device.type in ("cpu", "meta", "cuda"):
        return True
    try:
        one = torch.ones(2, dtype=torch.float64, device=device)
        return bool(((one + 2**-40) - one).cpu().eq(2**-40).all())
    except (RuntimeError, TypeError):
        return False


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work for tensors on `device` is done."""
    return device if has_float64(device) else torch.device("cpu")
