"""Finds the operator that makes the first NaN or overflow, and the module that it runs in."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from parity.sides import tree
from parity.sides.request import ModuleCall
from parity.sides.torch.internals import DispatchMode, in_backward
from parity.sides.torch.module_log import call_stack


class _Finder(DispatchMode):
    def __init__(self, calls: list[ModuleCall]) -> None:
        super().__init__()
        self.calls, self.found = calls, dict[str, str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if "nan" in self.found or func.is_view or "empty" in name:
            return func(*args, **(kwargs or {}))
        before = _not_finite([args, kwargs])
        after = _not_finite(result := func(*args, **(kwargs or {})))
        module = f" in {self.calls[-1].name}" if self.calls and self.calls[-1].name else ""
        where = name + (" during backward" if in_backward() else module)
        if "nan" in after - before:
            self.found["nan"] = where
        elif "inf" in after - before or (after and not before):  # A mask's -inf is no overflow.
            self.found.setdefault("overflow", where)
        return result


def _not_finite(value: object) -> set[str]:
    """Which of nan, inf and -inf are in it."""
    found = set()
    for _, leaf in tree.leaves(value):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            found.add(str(leaf))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all():
            tests = {"nan": leaf.isnan, "inf": leaf.isposinf, "-inf": leaf.isneginf}
            found |= {name for name, test in tests.items() if test().any()}
    return found


@contextmanager
def finding_nan(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, str]]:
    """Yields a dict that afterwards says where the first `nan` and `overflow` came from, if any."""
    with call_stack(modules) as calls, (finder := _Finder(calls)).active():
        yield finder.found
