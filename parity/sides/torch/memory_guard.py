"""Shows what a kernel does to memory that is not its own, or that it never wrote.

Each input and each new uninitialised tensor lies inside a larger storage that is filled with NaN.
A read past its end, or of an element never written, then reaches the result as NaN, and a write
past its end is found in the margin afterwards.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from parity.judge.statistics import identical
from parity.sides.torch.internals import DispatchMode, without_modes

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# In elements. The first keeps the start of a tensor aligned as an allocator would.
_BEFORE, _LEAST_AFTER, _MOST_AFTER = 256, 1024, 2**18
# A kernel with no mask overruns by less than one block of rows, and few blocks are larger.
_BLOCK = 128
# Margins are kept until the pass ends, each with its whole tensor, so only this many are. Triton
# allocates 256 MB for each configuration that it times.
_MOST_KEPT, _MOST_KEPT_BYTES = 256, 2**27
#: In `zeroed`, every tensor that the side makes without filling it.
NEW_TENSORS = "new tensors"


def _extent(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _can_enclose(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    ordinary &= "float4" not in str(tensor.dtype)  # It cannot be filled.
    return ordinary and tensor.numel() > 0 and not tensor.is_meta and 0 not in tensor.stride()


class MemoryGuard(DispatchMode):
    """While it is active, it guards new tensors too."""

    def __init__(self, zeroed: Collection[str] = ()) -> None:
        """The tensors named in `zeroed` get zeros in the place of NaN."""
        super().__init__()
        self._zeroed, self._kept_bytes = zeroed, 0
        self._margins: list[tuple[str, Tensor, float]] = []

    def _like(self, name: str, tensor: Tensor, before: int, *, zeroed: bool) -> Tensor:
        # An integer that is read by mistake may be used as an index, so it is a harmless one.
        fill = 0 if zeroed else torch.nan if tensor.is_floating_point() else 1
        extent = _extent(tensor)
        after = min(_LEAST_AFTER + _BLOCK * max(tensor.stride()[-2:], default=0), _MOST_AFTER)
        whole = tensor.new_full((before + extent + after,), fill)
        if len(self._margins) < 2 * _MOST_KEPT and self._kept_bytes <= _MOST_KEPT_BYTES:
            self._margins += [(name, whole[:before], fill), (name, whole[-after:], fill)]
        # Not a view, since autograd restricts what may be done to one.
        inner = tensor.new_empty(0)
        return inner.set_(whole.untyped_storage(), before, tensor.shape, tensor.stride())

    def enclose(self, name: str, tensor: Tensor) -> Tensor:
        """A copy of `tensor` with margins. Gradients flow through it."""
        if not _can_enclose(tensor):
            return tensor
        with without_modes(), torch.enable_grad():
            enclosed = self._like(name, tensor.detach(), _BEFORE, zeroed=name in self._zeroed)
            return enclosed.copy_(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _UNINITIALISED and _can_enclose(result):
            self._kept_bytes += result.nbytes
            name = f"a new tensor of shape {list(result.shape)}"
            # No margin before it: autograd relies on a new tensor starting its storage.
            return self._like(name, result, 0, zeroed=NEW_TENSORS in self._zeroed)
        return result

    def overrun(self) -> list[str]:
        """The tensors whose margins were written to."""
        written = (
            name
            for name, margin, fill in self._margins
            if not identical(margin, torch.full_like(margin, fill))
        )
        return list(dict.fromkeys(written))
