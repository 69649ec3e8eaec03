"""What one pass of the reference gives and does, as plain data that two processes can compare."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import FrameType
from typing import TypedDict

import torch
from torch import Tensor

from parity.comparison.pair import condensed_rows
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.report.progress import Progress
from parity.sides.example import Example
from parity.sides.instructions import is_users, profiled, without_collection
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.observers.call_log import operators_called


class Observation(TypedDict):
    #: For each output and gradient: its norm, and a sum in which each element has its own weight.
    values: dict[str, list[float]]
    #: The operators that ran, with their numbers, and the Python functions. These show a change
    #: that leaves the values as they were on this input, such as a clamp that it does not reach.
    steps: list[str]


def _summary(tensor: Tensor) -> list[float]:
    squares = weighted = 0.0
    for chunk in tensor.flatten().split(2**20):
        values = chunk.cpu().double().nan_to_num(1.0, 2.0, 3.0)
        squares += float(values @ values)
        weighted += float(values @ torch.arange(len(values), dtype=torch.float64).cos())
    return [squares**0.5, weighted]


def observe(reference: Runner, example: Example, *, backward: bool) -> Observation:
    """On a new copy of the reference. Raises `SideError`."""
    operators, functions = set[str](), set[str]()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and is_users(frame):
            functions.add(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}")

    # Python has room for one profiler. If there is one already, it is the user's.
    noting_functions = nullcontext() if sys.getprofile() else profiled(note)
    backward = backward and reference.abilities.gradients
    request = Request(
        example=example, grad=backward, backward=backward, condense=condensed_rows(reference)
    )
    try:
        if reference.abilities.modules:
            # No progress listener: its functions would be recorded as the reference's.
            instance = replace(reference.instance(fresh=True), progress=Progress())
            with operators_called() as operators, without_collection(), noting_functions:
                result = instance.run(request)
        else:
            result = reference.run(Request(example=example, fresh=True))
    except SideError:
        if not backward:
            raise
        return observe(reference, example, backward=False)
    values = {" ".join(key): _summary(t) for key, t in result.tensors.items() if t is not None}
    return Observation(values=values, steps=sorted(operators | functions))


def is_unchanged(
    first: Observation, second: Observation, now: Observation, dtype: torch.dtype
) -> bool:
    """`first` and `second` show how the reference varies by itself: a cache is filled in the first
    call, and a GPU may add in another order each time. A wrong False only costs a rerun."""
    before = set(first["steps"]), set(second["steps"])
    if not before[0] & before[1] <= set(now["steps"]) <= before[0] | before[1]:
        return False
    if not first["values"].keys() == second["values"].keys() == now["values"].keys():
        return False
    unit = 0.0 if first["values"] == second["values"] else rounding_unit(dtype)
    return all(
        found == one or abs(found - one) <= 4 * (abs(other - one) + unit * values[0])
        for name, values in first["values"].items()
        for one, other, found in zip(
            values, second["values"][name], now["values"][name], strict=True
        )
    )
