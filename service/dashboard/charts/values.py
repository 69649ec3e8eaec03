"""Both sides' values and their difference, around a tensor's worst element."""

import math
from collections.abc import Sequence

from parity.report.tensors import Window

from ..wording import figure
from .difference import Cell, Picture
from .plot import Tick, spread

_CELL_HEIGHT, _STEPS = 11, 4
Table = Sequence[Sequence[float | None]]


def _largest(*tables: Table) -> float:
    values = (abs(v) for table in tables for line in table for v in line if v is not None)
    return max(filter(math.isfinite, values), default=0.0)


def _kind(value: float | None, largest: float) -> str:
    if value is None or not math.isfinite(value):
        return "masked" if value is None else "nan"
    step = round(_STEPS * (abs(value) / largest)) if largest else 0
    return f"{'plus' if value > 0 else 'minus'}{step}" if step else "equal"


def _picture(window: Window, table: Table, largest: float) -> Picture:
    rows, columns = len(table), len(table[0])
    return Picture(
        cells=[
            Cell(
                round(100 * column / columns, 3),
                row * _CELL_HEIGHT,
                _kind(value, largest),
                False,
                figure(value, 5),
            )
            for row, line in enumerate(table)
            for column, value in enumerate(line)
        ],
        cell_width=round(100 / columns, 3),
        cell_height=_CELL_HEIGHT,
        height=rows * _CELL_HEIGHT,
        x_ticks=[
            Tick(spread(at, columns), str(window.first_column + at)) for at in range(0, columns, 8)
        ],
        y_ticks=[
            Tick((at + 0.5) * _CELL_HEIGHT, str(window.first_row + at)) for at in range(0, rows, 4)
        ],
    )


def three_pictures(window: Window) -> list[tuple[str, float, Picture]]:
    """Each with its title and the end of its scale. The two sides share one."""
    difference = [
        [
            None if a is None or b is None else 0.0 if a == b else b - a
            for a, b in zip(*lines, strict=True)
        ]
        for lines in zip(window.reference, window.candidate, strict=True)
    ]
    shared = _largest(window.reference, window.candidate)
    return [
        (title, largest, _picture(window, table, largest))
        for title, table, largest in (
            ("Reference", window.reference, shared),
            ("Candidate", window.candidate, shared),
            ("Candidate less reference", difference, _largest(difference)),
        )
    ]
