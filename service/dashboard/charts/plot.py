"""What the plots share.

An x is a percentage of the width and a y is in pixels, so that a plot fits any screen while its
text and marks keep their size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..wording import TIMES, severity

Item = TypeVar("Item")
#: More marks than this would overlap on a laptop's screen.
MAX_MARKS = 240
# The axis's range, in powers of ten. Below _FLOOR there is only rounding. The top is at least
# _LEAST_TOP, so that a healthy run is not magnified until it looks alarming.
_FLOOR, _LEAST_TOP, _MOST_TOP = -3, 2, 12


@dataclass(frozen=True)
class Tick:
    at: float
    text: str


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    #: A verdict, or the name of a series.
    kind: str
    title: str
    href: str | None = None


@dataclass(frozen=True, kw_only=True)
class Plot:
    #: Says in words what the picture shows.
    label: str
    height: int
    y_ticks: list[Tick]
    x_ticks: list[Tick] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    #: The marks of each line, by its series.
    lines: dict[str, list[Mark]] = field(default_factory=dict)
    #: Labelled vertical rules.
    flags: list[Tick] = field(default_factory=list)
    limit: float | None = None


class RatioAxis:
    """Error divided by limit, in powers of ten. NaN and infinity have a row of their own."""

    def __init__(self, ratios: Iterable[float | None], height: int) -> None:
        values = [severity(ratio) for ratio in ratios]
        largest = max([1.0, *(value for value in values if value < math.inf)])
        self._top = min(max(math.ceil(math.log10(largest)), _LEAST_TOP), _MOST_TOP)
        self._unbounded = math.inf in values
        self._start = 22 if self._unbounded else 0
        self._height = height

    def y(self, ratio: float | None) -> float:
        if (value := severity(ratio)) == math.inf:
            return 0.0
        power = min(math.log10(max(value, 10.0**_FLOOR)), self._top)
        share = (self._top - power) / (self._top - _FLOOR)
        return round(self._start + share * (self._height - self._start), 1)

    @property
    def ticks(self) -> list[Tick]:
        step = math.ceil((self._top - _FLOOR) * 22 / self._height)
        powers = [p for p in range(_FLOOR + step, self._top + 1) if p % step == 0]
        ticks = [Tick(self.y(10.0**power), _power(power)) for power in powers]
        ticks.append(Tick(self._height, f"≤{_power(_FLOOR)}"))
        return [*ticks, Tick(0, "NaN, ∞")] if self._unbounded else ticks


def _power(power: int) -> str:
    return (f"{10.0**power:g}" if power <= 3 else f"1e{power}") + TIMES


def spread(position: float, count: int) -> float:
    """The x of one of `count` evenly spaced places."""
    return round(100 * (position + 0.5) / count, 2)


def worst_of_bins(
    items: Sequence[Item], ratio: Callable[[Item], float | None], most: int = MAX_MARKS
) -> list[int]:
    """The positions to draw: all, or each bin's worst, so that a lone spike survives."""
    width = max(1, math.ceil(len(items) / most))
    bins = (range(at, min(at + width, len(items))) for at in range(0, len(items), width))
    return [max(each, key=lambda at: severity(ratio(items[at]))) for each in bins]


def few_ticks(labels: Sequence[str], most: int = 6) -> list[Tick]:
    step = max(1, math.ceil(len(labels) / most))
    return [Tick(spread(at, len(labels)), labels[at]) for at in range(0, len(labels), step)]


def verdict_of(ratio: float | None) -> str:
    return "fail" if severity(ratio) > 1 else "pass"
