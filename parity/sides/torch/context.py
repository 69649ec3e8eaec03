"""What an implementation's `build` function is told."""

from dataclasses import dataclass
from typing import Any

import torch

from parity.sides.example import Example


@dataclass(frozen=True, kw_only=True)
class Context:
    """What an implementation is built for."""

    #: An instance of the implementation's `options` settings.
    options: Any
    #: The case's inputs as given, on `device` and in `dtype`, for tracing and export.
    example: Example
    dtype: torch.dtype
    device: torch.device
