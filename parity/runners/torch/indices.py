"""Keeps an index that is out of range from an accelerator, where it ends all further work."""

import re
from dataclasses import replace

import torch

from parity.core.errors import SideError
from parity.runners.example import Example
from parity.runners.request import Request
from parity.runners.runner import Runner

_OUT_OF_RANGE = re.compile(r"out of (range|bounds)|index|class values", re.IGNORECASE)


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
