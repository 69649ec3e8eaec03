"""Which sides of its comparisons, clamps and kinks a pass of the reference takes."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity.sides.example import Example
from parity.sides.instructions import is_users
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import DispatchMode, arguments_with_defaults, in_backward

# By operator, the arguments that its first is compared with.
_COMPARED_WITH = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "maximum", "minimum", "fmax", "fmin"), ("other",)),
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
_SATURATING = {"sigmoid", "tanh", "silu", "gelu", "mish", "erf", "softplus", "log_sigmoid_forward"}
_NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm"}
# Those of norms in use. A smaller one only guards a division by 0, which the probe of zeros tries.
_EPSILONS = (1e-7, 1e-3)
# Past this, each of those is within 1% of a straight line.
_SATURATED = 5.0
# A bound this large only keeps values within a dtype's range.
_RANGE_GUARD = 1e4
#: Within this share of a threshold, a value is just beside it.
BESIDE = 1 / 8


class Branch(NamedTuple):
    #: The operator, with the file and line that called it.
    place: str
    #: None if it is a tensor.
    threshold: float | None
    #: Nothing is compared there: a smooth function only becomes flat, or straight.
    smooth: bool = False
    #: The threshold is added, and matters only to values that are as small.
    epsilon: bool = False


@dataclass
class Taken:
    #: By branch: `below`, `above`, `just below` and `just above`, as far as they occurred.
    sides: dict[Branch, set[str]] = field(default_factory=dict)
    finite: bool = True


def _place(operator: str) -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Instance.run.__code__:
        if is_users(frame):
            return f"{operator} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return operator


class _Watcher(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.taken = Taken()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), kwargs or {}
        values: Any = args[0] if args else None
        is_float = isinstance(values, Tensor) and values.is_floating_point() and values.itemsize > 1
        # The backward of torch's own clamp only repeats the comparison that its forward made.
        if is_float and not values.is_nested and not (in_backward() and _place("") == ""):
            thresholds: list[Any] = list(_KINKS.get(name, ()))
            if name in _COMPARED_WITH or name in _SYMMETRIC:
                named = arguments_with_defaults(func, args, kwargs)
                thresholds += [named.get(key) for key in _COMPARED_WITH.get(name, ())]
                if name in _SYMMETRIC:
                    thresholds += [-named[_SYMMETRIC[name]], named[_SYMMETRIC[name]]]
                    values = values - named.get("target", 0)
            for threshold in (each for each in thresholds if each is not None):
                self._see(name, values, threshold, smooth=False)
            for threshold in (-_SATURATED, 0.0, _SATURATED) if name in _SATURATING else ():
                self._see(name, values, threshold, smooth=True)
            if name == "add" or name in _NORMS:
                self._see_epsilon(name, values, arguments_with_defaults(func, args, kwargs))
        return func(*args, **kwargs)

    def _see_epsilon(self, operator: str, values: Tensor, named: dict[str, Any]) -> None:
        epsilon = named["other" if operator == "add" else "eps"]
        if type(epsilon) is float and _EPSILONS[0] <= epsilon <= _EPSILONS[1] and values.ndim:
            sizes = values.abs() if operator == "add" else values.float().square().mean(-1)
            found = {"below": (sizes > 0) & (sizes < epsilon), "above": sizes > epsilon}
            branch = Branch(_place("epsilon"), epsilon, epsilon=True)
            sides = self.taken.sides.setdefault(branch, set())
            sides.update(side for side, where in found.items() if where.any())

    def _see(self, operator: str, values: Tensor, threshold: Any, *, smooth: bool) -> None:
        is_number = not isinstance(threshold, Tensor) or threshold.numel() == 1
        number = float(threshold) if is_number else None
        if number is not None and not abs(number) < _RANGE_GUARD:
            return
        margin = values - threshold
        # A tensor of one element may change with the input, and is still one branch.
        known = None if isinstance(threshold, Tensor) else number
        found = {"below": margin < 0, "above": margin > 0}
        if known and not smooth:
            beside = margin.abs() < BESIDE * abs(known)
            found |= {f"just {side}": where & beside for side, where in found.items()}
        sides = self.taken.sides.setdefault(Branch(_place(operator), known, smooth), set())
        sides.update(side for side, where in found.items() if where.any())


def branches_taken(runner: Runner, example: Example, *, backward: bool) -> Taken:
    """One pass of a new copy. Raises `SideError`."""
    instance, watcher = runner.instance(fresh=True), _Watcher()
    with watcher.active():
        result = instance.run(Request(example=example, grad=backward, backward=backward))
    watcher.taken.finite = all(torch.isfinite(t).all() for t in result.outputs.values())
    return watcher.taken
