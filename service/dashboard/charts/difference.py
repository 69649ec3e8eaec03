"""The two pictures of one tensor's difference: where it lies, and how it is distributed."""

import math
from dataclasses import dataclass

from parity.report.diagnosis import Diagnosis
from parity.report.tensors import HeatMap, Histogram

from ..wording import figure, times
from .plot import Tick, spread, worst_of_bins

#: The upper end of each colour, as a multiple of the limit. The same for every tensor.
LEVELS = (0.01, 0.1, 1.0, 10.0, 100.0, math.inf)
SHADES = ("faint", "unscaled", "strong")
_MAP_HEIGHT, _TALLEST_ROW, _BARS_HEIGHT = 288, 28, 130
_STRIPS = 32
# Percent. Without it, rounding to pixels leaves hairlines between cells.
_OVERLAP = 0.05


@dataclass(frozen=True)
class Cell:
    x: float
    y: int
    #: `masked`, `nan`, `equal`, one of `SHADES`, or `level` and an index into `LEVELS`.
    kind: str
    over: bool
    title: str


@dataclass(frozen=True)
class Picture:
    cells: list[Cell]
    cell_width: float
    cell_height: int
    height: int
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def heat_map(source: HeatMap, limit: float | None = None) -> Picture:
    """`limit` replaces the map's own, which in older reports is not its row's."""
    limit = source.limit if limit is None else limit
    largest = max((v for line in source.cells for v in line if v and v < math.inf), default=0.0)
    rows, columns = len(source.cells), len(source.cells[0])
    height = min(_MAP_HEIGHT // rows, _TALLEST_ROW)
    row_names = [_covered(at, rows, source.row_count) for at in range(rows)]
    column_names = [_covered(at, columns, source.column_count) for at in range(columns)]
    cells = []
    for row, line in enumerate(source.cells):
        for column, value in enumerate(line):
            kind = level(value, limit, largest)
            over = kind.startswith("level") and int(kind[-1]) > LEVELS.index(1.0)
            shown = "left out" if value is None else figure(value, 2)
            title = f"row {row_names[row]}, column {column_names[column]}: {shown}"
            cells.append(Cell(round(100 * column / columns, 3), row * height, kind, over, title))
    return Picture(
        cells=cells,
        cell_width=round(100 / columns + _OVERLAP, 3),
        cell_height=height,
        height=rows * height,
        x_ticks=[
            Tick(spread(at, columns), str(at * source.column_count // columns))
            for at in range(0, columns, math.ceil(columns / 8))
        ],
        y_ticks=[
            Tick((at + 0.5) * height, str(at * source.row_count // rows))
            for at in range(0, rows, math.ceil(rows / 8))
        ],
    )


@dataclass(frozen=True)
class Strip:
    name: str
    is_culprit: bool
    cells: list[Cell]


def by_position(diagnosis: Diagnosis) -> list[Strip]:
    """A row of cells for each module call, or in a deep model for the worst of each few."""
    calls = [call for call in diagnosis.modules if call.by_position]
    stages = {call.stage for call in calls}
    stage = diagnosis.stage if diagnosis.stage in stages else min(stages, default=None)
    calls = [call for call in calls if call.stage == stage]
    blamed = [at for at, call in enumerate(calls) if call.name == diagnosis.module][:1]
    strips = []
    for at in sorted({*worst_of_bins(calls, lambda call: call.ratio, _STRIPS), *blamed}):
        ratios = calls[at].by_position
        cells = [
            Cell(
                round(100 * place / len(ratios), 3),
                0,
                level(ratio, 1.0),
                1 < ratio < math.inf,
                f"place {place} of {len(ratios)}: {times(ratio)}",
            )
            for place, ratio in enumerate(ratios)
        ]
        strips.append(Strip(calls[at].name or "the whole model", at in blamed, cells))
    return strips


def level(value: float | None, limit: float | None, largest: float = 0.0) -> str:
    """With no `limit`, a shade of one colour, beside the `largest` value."""
    if value is None:
        return "masked"
    if not math.isfinite(value):
        return "nan"
    if value == 0:
        return "equal"
    if limit is None or not math.isfinite(limit):
        return (
            SHADES[sum(value > largest * share for share in (0.1, 0.5))] if largest else SHADES[1]
        )
    ratio = value / limit if limit > 0 else math.inf
    return f"level{next(n for n, end in enumerate(LEVELS) if ratio <= end)}"


def _covered(at: int, bins: int, count: int) -> str:
    first, last = at * count // bins, (at + 1) * count // bins - 1
    return str(first) if first == last else f"{first} to {last}"


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    height: float
    kind: str
    count: int
    title: str


@dataclass(frozen=True)
class Bars:
    bars: list[Bar]
    height: int
    ticks: list[Tick]
    limit: float | None


def histogram(source: Histogram, limit: float) -> Bars:
    """Equal elements first, non-finite ones last. Log heights keep a count of 1 visible."""
    counts = {source.lowest_exponent + at: count for at, count in enumerate(source.counts) if count}
    line = math.log10(limit) if 0 < limit < math.inf else None
    ends = [*counts, *([] if line is None else [math.floor(line)])] or [0]
    powers = range(min(ends), max(ends) + 1)
    # Half a place is left free on each side of the powers of ten.
    width = 100 / (len(powers) + 3)
    entries = [(0.0, 1.0, source.equal, "equal", "are equal")]
    for at, power in enumerate(powers):
        count, low, high = counts.get(power, 0), f"1e{power}", f"1e{power + 1}"
        if line is not None and power <= line < power + 1 and source.over is not None:
            # The limit lies in this bin, which is drawn as its two parts.
            over = source.over - sum(n for each, n in counts.items() if each > power)
            share, middle = min(max(line - power, 0.1), 0.9), figure(limit, 2)
            entries.append((at + 1.5, share, count - over, "under", f"differ by {low} to {middle}"))
            entries.append(
                (at + 1.5 + share, 1 - share, over, "over", f"differ by {middle} to {high}")
            )
        else:
            kind = "over" if 10.0**power >= limit else "under"
            entries.append((at + 1.5, 1.0, count, kind, f"differ by {low} to {high}"))
    entries.append((len(powers) + 2, 1.0, source.non_finite, "nan", "differ by NaN or infinity"))
    tallest = math.log1p(max(1, *(count for _, _, count, _, _ in entries)))
    edges = range(0, len(powers) + 1, math.ceil((len(powers) + 1) / 5))
    return Bars(
        bars=[
            Bar(
                round(place * width, 2),
                round(share * width, 2),
                round(_BARS_HEIGHT * math.log1p(count) / tallest, 1),
                kind,
                count,
                f"{count:,} {text}",
            )
            for place, share, count, kind, text in entries
            if count
        ],
        height=_BARS_HEIGHT,
        ticks=[
            Tick(round(width / 2, 2), "0"),
            *(Tick(round((at + 1.5) * width, 2), f"1e{powers[0] + at}") for at in edges),
            Tick(round(100 - width / 2, 2), "NaN"),
        ],
        limit=None if line is None else round((line - powers[0] + 1.5) * width, 2),
    )
