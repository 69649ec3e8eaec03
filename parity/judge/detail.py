"""Bounded pictures of a difference, so that a report never holds a whole tensor."""

import math

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from parity.judge.sample import Sample
from parity.report.base import Verdict
from parity.report.tensors import HeatMap, Histogram, TensorDetail, TensorRow, Window

_ROWS, _COLUMNS, _WORST = 32, 64, 10
_WINDOW = (16, 32)
_LOWEST, _HIGHEST = -20, 6
_BLOCK = 2**20
_PADDING = -1.0
Values = NDArray[numpy.float32]


def _difference(reference: Tensor, candidate: Tensor, real: Tensor | None) -> Values:
    wide = torch.float64 if reference.dtype == torch.float64 else torch.float32
    gap = (candidate.to(wide) - reference.to(wide)).abs_()
    if not gap.amax().isfinite():  # Equal infinities are no difference.
        gap.masked_fill_(candidate == reference, 0)
    return (gap if real is None else gap.where(real, _PADDING)).float().numpy(force=True)


def _binned(table: Values, count: int) -> Values:
    """The greatest of each of `count` runs of rows."""
    if (rows := len(table)) <= count:
        return table
    runs = (table[at * rows // count : (at + 1) * rows // count] for at in range(count))
    return numpy.stack([run.max(0) for run in runs])


def _cells(table: Values, limit: float) -> list[list[float | None]]:
    """To two digits, which keeps a report small, unless that would cross the limit."""
    values = table.astype(numpy.float64)
    ordinary = numpy.isfinite(values) & (values > 0)
    scale = 10.0 ** (1 - numpy.floor(numpy.log10(numpy.where(ordinary, values, 1))))
    rounded = numpy.where(ordinary, numpy.round(values * scale) / scale, values)
    rounded = numpy.where((rounded > limit) == (values > limit), rounded, values)
    return [[None if value == _PADDING else value for value in line] for line in rounded.tolist()]


def _worst(gap: Values) -> list[tuple[float, int]]:
    """The greatest differences and their flat indices. Only so many rows can hold them."""
    rows = numpy.argsort(gap.max(1))[-_WORST:]
    values = numpy.nan_to_num(gap[rows].ravel(), nan=math.inf, posinf=math.inf)
    top = numpy.argpartition(values, -min(_WORST, len(values)))[-_WORST:]
    flat = rows[top // gap.shape[1]] * gap.shape[1] + top % gap.shape[1]
    return list(zip(values[top].tolist(), flat.tolist(), strict=True))


def _decades(gap: Values) -> list[int]:
    """How many differences are finite and at least each power of ten, the first being above 0."""
    finite = numpy.count_nonzero(gap < math.inf)
    counts = [finite - numpy.count_nonzero(gap <= 0)]
    for exponent in range(_LOWEST + 1, _HIGHEST):
        below = numpy.count_nonzero(gap < 10.0**exponent) if counts[-1] else finite
        counts.append(finite - below)
    return [int(count) for count in counts]


def _window(sample: Sample, columns: int, worst: int) -> Window:
    shape = sample.reference.numel() // columns, columns
    top, left = (
        max(0, min(at - most // 2, size - most))
        for at, most, size in zip(divmod(worst, columns), _WINDOW, shape, strict=True)
    )

    def cut(tensor: Tensor) -> Tensor:
        return tensor.reshape(shape)[top : top + _WINDOW[0], left : left + _WINDOW[1]]

    everywhere = torch.ones_like(cut(sample.reference), dtype=torch.bool)
    real = (everywhere if sample.real is None else cut(sample.real)).tolist()

    def values(tensor: Tensor) -> list[list[float | None]]:
        return [
            [value if kept else None for value, kept in zip(*line, strict=True)]
            for line in zip(cut(tensor).tolist(), real, strict=True)
        ]

    reference, candidate = values(sample.reference), values(sample.candidate)
    return Window(first_row=top, first_column=left, reference=reference, candidate=candidate)


def detail(sample: Sample, row: TensorRow) -> TensorDetail:
    shape = sample.reference.shape
    columns = shape[-1] if shape else 1
    tables = [
        None if t is None else t.reshape(-1, columns)
        for t in (sample.reference, sample.candidate, sample.real)
    ]
    rows = sample.reference.numel() // columns
    at_least = numpy.zeros(_HIGHEST - _LOWEST, dtype=int)
    equal = non_finite = over = 0
    limit = row.picture_limit
    binned: list[Values] = []
    worst: list[tuple[float, int]] = []
    step = max(1, _BLOCK // columns)
    for start in range(0, rows, step):
        reference, candidate, real = (
            None if t is None else t[start : start + step] for t in tables
        )
        assert reference is not None and candidate is not None
        gap = _difference(reference, candidate, real)
        binned.append(_binned(gap.T, _COLUMNS).T)
        worst += [(value, flat + start * columns) for value, flat in _worst(gap)]
        equal += int(numpy.count_nonzero(gap == 0))
        non_finite += gap.size - int(numpy.count_nonzero(gap < math.inf))
        over += int(numpy.count_nonzero((gap > numpy.float64(limit)) & (gap < math.inf)))
        at_least += _decades(gap)
    largest = [flat for value, flat in sorted(worst, reverse=True) if value > 0]
    if row.question == "tolerance" and row.worst and shape and row.ratio:
        # The one furthest past its own limit need not differ most.
        largest.insert(0, int(numpy.ravel_multi_index(row.worst.index, tuple(shape))))
    counts = -numpy.diff(at_least, append=0)
    used = counts.nonzero()[0].tolist() or [0]
    axes = row.axes or [f"axis {axis}" for axis in range(len(shape))]
    return TensorDetail(
        heat_map=HeatMap(
            rows=" x ".join(axes[:-1]),
            columns=axes[-1] if axes else "",
            row_count=rows,
            column_count=columns,
            cells=_cells(_binned(numpy.concatenate(binned), _ROWS), limit),
            limit=limit,
        ),
        histogram=Histogram(
            lowest_exponent=_LOWEST + used[0],
            counts=counts[used[0] : used[-1] + 1].tolist(),
            equal=equal,
            non_finite=non_finite,
            over=None if math.isnan(limit) else over,
        ),
        window=_window(sample, columns, largest[0])
        if largest and row.verdict == Verdict.FAIL
        else None,
        worst_elements=[sample.element(flat) for flat in list(dict.fromkeys(largest))[:_WORST]],
    )
