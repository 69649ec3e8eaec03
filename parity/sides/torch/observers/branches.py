"""Which way a pass of the reference goes: through its Python code, and at each comparison, clamp
and kink."""

import math
import re
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity.sides.instructions import is_users
from parity.sides.request import Request
from parity.sides.result import Result
from parity.sides.runner import Runner
from parity.sides.torch.indices import check_arguments
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import in_backward
from parity.sides.torch.operators import Operation, run_intercepted

_ORDERS = ("gt", "ge", "lt", "le")
# By operator, the arguments that its first is compared with.
_COMPARED_WITH = {
    **dict.fromkeys((*_ORDERS, "maximum", "minimum", "fmax", "fmin"), ("other",)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
}
_KINKS = {
    **dict.fromkeys(("relu", "leaky_relu", "_prelu_kernel", "elu", "celu", "abs", "sign"), (0.0,)),
    # Libraries round a negative quotient, and sign a remainder, in different ways.
    **dict.fromkeys(("remainder", "fmod", "floor_divide", "floor", "ceil", "trunc"), (0.0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3.0, 3.0)),
}
# By operator, the argument that holds a threshold on either side of zero.
_SYMMETRIC = {
    "softshrink": "lambd",
    "hardshrink": "lambd",
    "smooth_l1_loss": "beta",
    "huber_loss": "delta",
}
_TESTED_FOR = {"isinf": -math.inf, "isneginf": -math.inf}
_SATURATING = {"sigmoid", "tanh", "silu", "gelu", "mish", "erf", "softplus", "log_sigmoid_forward"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm"}
# Those of norms in use, and the one that the probe of options gives them. A smaller one only
# guards a division by 0, which the probe of zeros tries.
_EPSILONS = (1e-8, 1e-2)
# Past this, each of those is within 1% of a straight line.
_SATURATED = 5.0
# A bound this large only keeps values within a dtype's range.
_RANGE_GUARD = 1e4
#: Within this share of a threshold, a value is just beside it.
BESIDE = 1 / 8
# These only pass a call on to its operator.
_PLUMBING = re.compile(r"parity\.sides\.torch\.|torch\._(ops|tensor|dynamo|compile)")


class Branch(NamedTuple):
    #: The operator, with the file and line that called it.
    place: str
    #: None if it is a tensor.
    threshold: float | None
    #: order: `<` and its like. kink: a clamp, a maximum or a ReLU. smooth: nothing is compared, and
    #: a function only becomes flat or straight. epsilon: the threshold is added, and matters only
    #: to values that are as small. equal: `==` with a number. integers: any comparison of
    #: integers with a number.
    kind: str


@dataclass
class Taken:
    #: Each branch with `below`, `above`, `just below`, `just above` or `at`, as they occurred.
    sides: set[tuple[Branch, str]] = field(default_factory=set)
    #: The places in its code that called an operator.
    calls: set[Hashable] = field(default_factory=set)
    #: Those places again, with the kind of each constant passed: a factor of 1 hides its own use.
    constants: set[Hashable] = field(default_factory=set)
    #: Whether its own Python code also ran in the backward pass.
    has_backward: bool = False
    #: In calls of an operator, with 4,096 elements counted as one more.
    cost: float = 0.0
    result: Result = field(default_factory=Result)

    @property
    def finite(self) -> bool:
        return all(torch.isfinite(t).all() for t in self.result.outputs.values())


def _callers() -> Iterator[FrameType]:
    """The side's frames, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Instance.run.__code__:
        if not _PLUMBING.match(str(frame.f_globals.get("__name__"))):
            yield frame
        frame = frame.f_back


def _place(operator: str) -> str:
    """The user's line; or torch's, where the reference is one of its own functions."""
    frames = list(_callers())
    frame = next(filter(is_users, frames), frames[0])
    return f"{operator} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _kind_of(value: Any) -> Hashable:
    if type(value) in (int, float):
        return value if value in (0, 1, -1) else "other"
    return value if isinstance(value, bool | str | None) else "tensor"


def _sides(operation: Operation, values: Tensor) -> Iterator[tuple[Branch, dict[str, Tensor]]]:
    """For each of its branches, where each side is taken."""
    name = operation.name.rstrip("_")
    if not values.is_floating_point():
        number = operation.args[-1]
        if name in (*_ORDERS, "eq", "ne") and values.itemsize >= 4 and type(number) is int:
            sides = {"below": values < number, "at": values == number, "above": values > number}
            yield (
                Branch(_place(name), number, "integers"),
                sides if name in _ORDERS else {"at": sides["at"], "above": ~sides["at"]},
            )
        return
    special = _TESTED_FOR.get(name, operation.args[-1] if name in ("eq", "ne") else None)
    if isinstance(special, int | float) and not math.isnan(special):
        yield (
            Branch(_place(name), float(special), "equal"),
            {"at": values == special, "above": values != special},
        )
    if name == "add" or name in _NORMS:
        epsilon = operation.args[1] if name == "add" else operation.named["eps"]
        if type(epsilon) is float and _EPSILONS[0] <= epsilon <= _EPSILONS[1] and values.ndim:
            sizes = values.abs() if name == "add" else values.float().square().mean(-1)
            sides = {"below": (sizes > 0) & (sizes < epsilon), "above": sizes > epsilon}
            yield Branch(_place("epsilon"), epsilon, "epsilon"), sides
    thresholds: list[Any] = [-_SATURATED, 0.0, _SATURATED] if name in _SATURATING else []
    kind = "smooth" if thresholds else "order" if name in _ORDERS else "kink"
    thresholds += [
        *_KINKS.get(name, ()),
        *(operation.named.get(key) for key in _COMPARED_WITH.get(name, ())),
    ]
    if name in _SYMMETRIC:
        named = operation.named
        thresholds += [-named[_SYMMETRIC[name]], named[_SYMMETRIC[name]]]
        values = values - named.get("target", 0)
    for threshold in (each for each in thresholds if each is not None):
        is_number = not isinstance(threshold, Tensor) or threshold.numel() == 1
        if is_number and not abs(float(threshold)) < _RANGE_GUARD:
            continue
        # A tensor of one element may change with the input, and is still one branch.
        known = None if isinstance(threshold, Tensor) else float(threshold)
        margin = values - threshold
        sides = {"below": margin < 0, "above": margin > 0}
        if known and kind != "smooth":
            beside = margin.abs() < BESIDE * abs(known)
            sides |= {f"just {side}": where & beside for side, where in sides.items()}
        elif known == 0 and kind == "order":
            sides["at"] = margin == 0
        yield Branch(_place(name), known, kind), sides


def branches_taken(runner: Runner, request: Request) -> Taken:
    """One pass of a new copy. Raises `SideError`."""
    taken = Taken()

    def see(operation: Operation) -> Any:
        check_arguments(operation)
        # The backward of torch's own clamp only repeats the comparison that its forward made.
        if in_backward() and not any(map(is_users, _callers())):
            return operation.run()
        taken.has_backward |= in_backward()
        caller, values = next(_callers()), next(iter(operation.args), None)
        taken.calls.add(call := (caller.f_code, caller.f_lasti))
        taken.constants.add((call, operation.name, *map(_kind_of, operation.values)))
        taken.cost += 1
        if isinstance(values, Tensor) and values.itemsize > 1 and not values.is_nested:
            taken.cost += values.numel() / 4096
            for branch, sides in _sides(operation, values):
                taken.sides.update((branch, side) for side, where in sides.items() if where.any())
        return operation.run()

    taken.result = run_intercepted(runner, request, see)
    return taken
