"""The operator that makes the first NaN or overflow, and the module that it runs in."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from parity.diagnosis.failure import Failure
from parity.sides import tree
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.internals import DispatchMode, in_backward
from parity.sides.torch.pairing import paired_modules


class _Finder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self.nan: str | None = None
        self.overflow: str | None = None

    def around(self, invocation: Invocation) -> Any:
        self.places.append(invocation.call.name)
        try:
            return invocation.run()
        finally:
            self.places.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if self.nan or func.is_view or "empty" in name:
            return func(*args, **(kwargs or {}))
        before = _special([args, kwargs])
        result = func(*args, **(kwargs or {}))
        after = _special(result)
        if "nan" in after - before:
            self.nan = self._where(name)
        elif "inf" in after - before or (after and not before):  # A mask brings -inf along.
            self.overflow = self.overflow or self._where(name)
        return result

    def _where(self, name: str) -> str:
        if in_backward():
            return f"{name} during backward"
        return f"{name} in {self.places[-1]}" if self.places and self.places[-1] else name


def _special(value: object) -> set[str]:
    """Which of nan, inf and -inf are in it."""
    found = set()
    for _, leaf in tree.leaves(value):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            found.add(str(leaf))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all():
            tests = {"nan": leaf.isnan, "inf": leaf.isposinf, "-inf": leaf.isneginf}
            found |= {name for name, test in tests.items() if test().any()}
    return found


def first_nan(failure: Failure) -> str | None:
    """Of the candidate in the job's dtype, where its results are not finite."""
    rows = [row for row in failure.failed_rows if row.question == "finite" and row.worst]
    if not rows or rows[0].worst is None or math.isfinite(rows[0].worst.candidate):
        return None
    instance = failure.pair.candidate.instance(None, failure.trial.weights)
    modules: Mapping[str, nn.Module] = paired_modules(failure.pair.reference.instance(), instance)[
        1
    ]
    finder = _Finder()
    with intercepted(modules, finder.around), finder.active():
        failure.run(instance)
    value = "NaN" if math.isnan(rows[0].worst.candidate) else "infinity"
    text = f"the first {value} is at {rows[0].name}{rows[0].worst.index}"
    if finder.nan:
        after = f", after an overflow at {finder.overflow}" if finder.overflow else ""
        return f"{text} and comes from {finder.nan}{after}"
    return f"{text} and comes from an overflow at {finder.overflow}" if finder.overflow else text
