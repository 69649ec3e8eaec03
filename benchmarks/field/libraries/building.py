"""What the entries of every library are made with."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.field.entries import Entry, Sides

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16
FORWARD_ONLY = {"checks": ["forward"]}


def randn(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype)


def prepared(module: nn.Module, dtype: torch.dtype) -> Any:
    """Move the norms off their initial ones and zeros, which would hide a wrong fusion."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("bias", "running_mean")):
                tensor.normal_(std=0.1)
    return module.to(dtype).eval()


def with_weights_of(reference: nn.Module, candidate: nn.Module) -> nn.Module:
    candidate.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    return candidate.eval()


def overwrites(*names: str) -> dict[str, Any]:
    return {"contract": {"overwrites": list(names)}}


def entries(
    name: str,
    summary: str,
    make: Callable[[torch.dtype], Sides],
    *dtypes: torch.dtype,
    fault: bool = False,
    module: str = "",
) -> list[Entry]:
    return [
        Entry(
            name=f"libraries/{name}-{str(dtype).removeprefix('torch.')}",
            summary=summary,
            make=partial(make, dtype),
            fault=fault,
            module=module,
        )
        for dtype in dtypes
    ]
