"""Keeps an index that is out of range from an accelerator, where it ends all further work."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SideError
from parity.sides.devices import accelerator_in_use
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.operators import Operation, intercepting

_OUT_OF_RANGE = re.compile(r"out of (range|bounds)|index|class values", re.IGNORECASE)
# They have an axis, then an index.
_ALONG_AXIS = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|fill|reduce)")
_COUNT_FROM_THE_END = ("index", "index_put", "index_fill")


def _checked_indices(name: str, args: Any) -> list[tuple[Tensor, int, int | None]]:
    """An operator's indices, each with its bound and any value that is skipped. Raises `IndexError`
    before the operator's own check can."""
    ignored = None
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        uses = [(args[1], len(args[0]))]
        ignored = args[2] if name == "embedding" and args[2:] and args[2] >= 0 else None
    elif _ALONG_AXIS.fullmatch(name) and args[0].ndim:
        uses = [(args[2], args[0].shape[args[1]])]
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        uses, ignored = [(args[1], args[0].shape[min(1, args[0].ndim - 1)])], args[4]
    elif name == "_ctc_loss":  # Its CPU kernel checks no target, and writes out of bounds.
        uses = [(args[1], args[0].shape[-1])]
    elif name in ("index", "index_put"):
        uses = list(zip(args[1], args[0].shape, strict=False))
    else:
        return []
    found = []
    for index, bound in uses:
        if index is None or index.dtype in (torch.bool, torch.uint8) or not index.numel():
            continue
        lowest = -bound if name in _COUNT_FROM_THE_END else 0
        outside = ((index >= bound) | (index < lowest)) & (index != ignored)
        if bool(outside.any()):
            raise IndexError(f"index {int(index[outside][0])} is out of range for size {bound}")
        found.append((index, bound, ignored))
    return found


def check_arguments(operation: Operation) -> list[tuple[Tensor, int, int | None]]:
    """As `_checked_indices`, and for the shapes that an operator's own kernel takes on trust."""
    args = operation.args
    if (
        "scaled_dot_product" in operation.name
        and "backward" not in operation.name
        and args[1].shape[-2] != args[2].shape[-2]
    ):
        raise ValueError("keys and values differ in length")
    return _checked_indices(operation.name.rstrip("_"), args)


def run_checked(operation: Operation) -> Any:
    check_arguments(operation)
    return operation.run()


def checking_indices() -> AbstractContextManager[None]:
    """For a pass whose integers are changed on the way, so that no copy can try them first."""
    return intercepting(run_checked) if accelerator_in_use() else nullcontext()


class IndexCheck:
    """Tries each call with other sizes or integers than the first on the CPU's copy of a side."""

    def __init__(self, side: Runner) -> None:
        self._on_host = replace(side, device=torch.device("cpu"))
        self._tried: set[int] = set()

    def check(self, example: Example) -> None:
        """Raises `SideError`. Any other error is left for the device, which the side may need."""
        tensors = example.tensors().values()
        integers = [t for t in tensors if t.dtype in (torch.int32, torch.int64) and not t.is_nested]
        sizes = [t.shape for t in tensors if not t.is_nested]
        key = hash(
            (
                *sizes,
                *example.integers().items(),
                *(t.numpy(force=True).tobytes() for t in integers),
            )
        )
        if self._tried and key not in self._tried:
            try:
                self._on_host.run(Request(example=example))
            except SideError as error:
                if isinstance(error.cause, IndexError) or _OUT_OF_RANGE.search(str(error)):
                    raise
        self._tried.add(key)
