"""Notices a candidate that replaces a clock or a comparison.

In its own process that gains it nothing, but it is how generated kernels cheat other harnesses, so
it is reported.
"""

import sys
import time
import timeit
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy
import torch

_WATCHED: dict[Any, tuple[str, ...]] = {
    time: ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time"),
    timeit: ("default_timer", "timeit"),
    torch: ("allclose", "isclose", "equal"),
    torch.Tensor: ("allclose", "isclose", "equal"),
    torch.testing: ("assert_close",),
    torch.cuda: ("Event", "synchronize"),
    torch.cuda.Event: ("elapsed_time", "record", "synchronize"),
    torch.accelerator: ("synchronize",),
    numpy: ("allclose", "isclose"),
}


class Watch:
    """Made before any of the candidate's code has run."""

    def __init__(self) -> None:
        ours = {
            module: [name for name, value in vars(module).items() if type(value) is FunctionType]
            for package, module in list(sys.modules.items())
            if package.startswith("parity.")
        }
        self._before = {
            (owner, name): vars(owner).get(name)
            for owner, names in (_WATCHED | ours).items()
            for name in names
        }

    def replaced(self, patches: Mapping[tuple[Any, str], Any]) -> list[str]:
        """`patches` are those that hold only while the candidate runs."""
        return [
            f"{owner.__name__}.{name}"
            for (owner, name), value in self._before.items()
            if vars(owner).get(name) is not value or (owner, name) in patches
        ]
