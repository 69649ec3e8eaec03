"""Finds the operator that makes the first NaN or overflow, and the module that it runs in."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from parity.sides import tree
from parity.sides.torch.internals import in_backward
from parity.sides.torch.observers.module_log import call_stack
from parity.sides.torch.operators import Operation, intercepting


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
    found: dict[str, str] = {}

    def around(operation: Operation) -> Any:
        if "nan" in found or operation.func.is_view or "empty" in operation.name:
            return operation.run()
        before = _not_finite(operation.values)
        after = _not_finite(result := operation.run())
        module = f" in {calls[-1].name}" if calls and calls[-1].name else ""
        where = operation.name.strip("_") + (" during backward" if in_backward() else module)
        if "nan" in after - before:
            found["nan"] = where
        elif "inf" in after - before or (after and not before):  # A mask's -inf is no overflow.
            found.setdefault("overflow", where)
        return result

    with call_stack(modules) as calls, intercepting(around):
        yield found
