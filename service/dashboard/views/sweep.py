"""Lays a sweep's cases out as grids, with its last axes across and the others down."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TypeVar

from parity.report.base import Verdict

from ...store.records import CaseRow
from ..wording import setting

Place = tuple[str, ...]
Item = TypeVar("Item")
# Drawing takes about 0.05 ms a cell. The table of cases has the rest, a page at a time.
_GRIDS, _ROWS, _CELLS = 8, 100, 1200
# Columns that fit a laptop's screen: with a figure in each cell, and with a symbol alone.
_COLUMNS, _DENSE_COLUMNS, _DENSE_FROM = 12, 40, 150


@dataclass(frozen=True)
class Grid:
    down: list[str]
    across: list[str]
    #: For each axis across, its values with the number of columns that each spans.
    headers: list[list[tuple[str, int]]]
    #: Each row's values, and the cases in each of its cells.
    rows: list[tuple[Place, list[list[CaseRow]]]]
    dense: bool

    @property
    def cases(self) -> int:
        return sum(len(cell) for _, cells in self.rows for cell in cells)


def grids(rows: Sequence[CaseRow]) -> list[Grid]:
    """One for each set of axes: the specs of a job need not sweep the same things. Where there are
    too many to take in, those with a case that does not pass are kept."""
    by_axes: dict[Place, list[CaseRow]] = defaultdict(list)
    for row in rows:
        by_axes[tuple(row.parameters)].append(row)
    kept = _troubled(list(by_axes.items()), lambda item: item[1], _GRIDS)
    return [_grid(list(axes), members, len(by_axes) > 1) for axes, members in kept]


def _troubled(
    items: list[Item], cases: Callable[[Item], Iterable[CaseRow]], most: int
) -> list[Item]:
    """Up to `most`, in their order."""
    passing = [all(case.verdict == Verdict.PASS for case in cases(item)) for item in items]
    return [items[at] for at in sorted(sorted(range(len(items)), key=passing.__getitem__)[:most])]


def _grid(axes: list[str], cases: Sequence[CaseRow], titled: bool) -> Grid:
    places = [tuple(map(setting, case.parameters.values())) for case in cases]
    titles = [_title(case) for case in cases]
    if titled or not axes or (len(set(titles)) > 1 and "model" not in axes):
        axes = ["name", *axes]
        places = [(title, *place) for title, place in zip(titles, places, strict=True)]
    values = [list(dict.fromkeys(place[axis] for place in places)) for axis in range(len(axes))]
    dense = len(cases) >= _DENSE_FROM
    across = _across([len(each) for each in values], _DENSE_COLUMNS if dense else _COLUMNS)
    down = [axis for axis in range(len(axes)) if axis not in across]
    cells: dict[Place, dict[Place, list[CaseRow]]] = defaultdict(lambda: defaultdict(list))
    for place, case in zip(places, cases, strict=True):
        cells[tuple(place[a] for a in down)][tuple(place[a] for a in across)].append(case)
    columns = sorted(
        {column for line in cells.values() for column in line},
        key=lambda column: [values[a].index(v) for a, v in zip(across, column, strict=True)],
    )
    most = min(_ROWS, _CELLS // len(columns))
    lines = _troubled(list(cells.items()), lambda item: chain(*item[1].values()), most)
    return Grid(
        down=[axes[axis] for axis in down],
        across=[axes[axis] for axis in across],
        headers=[_spans(columns, depth) for depth in range(len(across))],
        rows=[(place, [line[column] for column in columns]) for place, line in lines],
        dense=dense,
    )


def _title(case: CaseRow) -> str:
    first = next(iter(case.parameters), None)
    return case.name if first is None else case.name.partition(f" [{first}=")[0]


def _across(lengths: Sequence[int], most: int) -> list[int]:
    """The first axis always runs down, where its labels have room."""
    chosen: list[int] = []
    columns = 1
    for axis in reversed(range(1, len(lengths))):
        if lengths[axis] > 1 and columns * lengths[axis] <= most:
            chosen.insert(0, axis)
            columns *= lengths[axis]
    return chosen


def _spans(columns: Sequence[Place], depth: int) -> list[tuple[str, int]]:
    runs = groupby(columns, key=lambda column: column[: depth + 1])
    return [(start[-1], len(list(members))) for start, members in runs]
