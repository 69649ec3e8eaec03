"""What the cases share. A kernel's first parameter says whether it has the fault."""

from functools import partial

import torch
from torch import Tensor

from ..recent import build

functions = build.functions
report = partial(build.report, group="latest")


def wide(x: Tensor) -> Tensor:
    """A kernel takes floating tensors, and computes in float32 at least."""
    assert x.is_floating_point()
    return x.to(torch.promote_types(x.dtype, torch.float32))


def one_dtype(*tensors: Tensor) -> torch.dtype:
    (dtype,) = {tensor.dtype for tensor in tensors}
    return dtype


def normal(count: int, *shape: int) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape) for _ in range(count))
