"""What a trial would cost at another size, from how the cost grew between two that were run."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from parity.comparison.pair import Pair
from parity.core.errors import SideError
from parity.sides.example import Example
from parity.sides.instructions import profiled
from parity.sides.request import Request, call_once
from parity.sides.runner import Runner
from parity.sides.torch.observers.usage import Usage

# One operator costs Python about as much as this many elements cost it.
_OPERATOR_COST = 4096


class _Most(NamedTuple):
    """For one pass. Each may also be `multiple` times what it is on the original inputs."""

    #: Pointwise operations on one element, of which a core does about 2^28 a second in float64.
    work: float
    #: In any one tensor. A trial holds a few dozen such in float64: 1 GiB at 2^22.
    elements: float
    #: Of Python functions, by the candidate. An interpreted kernel makes a million a second.
    calls: float
    multiple: float


_MOST = {
    "quick": _Most(2**24, 2**22, 2**18, 3),
    "normal": _Most(2**24, 2**22, 2**19, 3),
    "thorough": _Most(2**28, 2**23, 2**22, 16),
}


def _python_calls(side: Runner, example: Example) -> int:
    count = 0

    def seen(frame: Any, event: str, argument: Any) -> None:
        nonlocal count
        count += event in ("call", "c_call")

    def call(module: Any, inputs: Example) -> Any:
        with profiled(seen):
            return call_once(module, inputs)

    side.run(Request(example=example, call=call, guarded=True))
    return count


def python_calls(pair: Pair, example: Example) -> int:
    """The candidate's loops, which the reference's cost says nothing of. Raises `SideError`."""
    side = pair.candidate
    if side.implementation.user_code and side.abilities.parts:
        return side.call(_python_calls, example)
    side.run(Request(example=example, guarded=side.implementation.user_code))
    return 0


def calls_as_given(pair: Pair) -> int:
    with suppress(SideError):
        return 0 if pair.costly else python_calls(pair, pair.example)
    return 0


@dataclass(frozen=True)
class Measured:
    size: int
    usage: Usage
    calls: int = 0


def is_affordable(
    given: Measured, tried: Measured, size: int, effort: str, saved: float = 1
) -> bool:
    """Each operator has its own power: the 4th, for attention over an image. `saved` is by how many
    times other axes are cut."""

    def grown(first: float, second: float) -> float:
        power = math.log(second / first, tried.size / given.size) if first and second else 0
        # Strides round sizes, so a power is rarely whole. Too high a cost is the safer error.
        return float(first * (size / given.size) ** max(0, math.ceil(power - 0.25))) / saved

    before, after = (each.usage.costs for each in (given, tried))
    totals = [sum(costs) + _OPERATOR_COST * len(costs) for costs in (before, after)]
    work = grown(*totals)  # A loop over the axis adds operators.
    if len(before) == len(after):
        work = _OPERATOR_COST * len(before) / saved + sum(map(grown, before, after))
    largest = [each.usage.largest for each in (given, tried)]
    # Most calls are made at any size, so only their growth is carried on.
    per_unit = max((tried.calls - given.calls) / (tried.size - given.size), 0) if tried.calls else 0
    calls = max(
        grown(given.calls, tried.calls), (given.calls + per_unit * (size - given.size)) / saved
    )
    most = _MOST[effort]
    return (
        work <= max(most.work, most.multiple * totals[0])
        and grown(*largest) <= max(most.elements, most.multiple * largest[0])
        and calls <= max(most.calls, most.multiple * given.calls)
    )
