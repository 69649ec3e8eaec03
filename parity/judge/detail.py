"""Bounded pictures of a difference, so that a report never holds a whole tensor."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from parity.judge.sample import Sample
from parity.report.tensors import HeatMap, Histogram, TensorDetail, TensorRow

_ROWS, _COLUMNS, _WORST = 32, 64, 10
_LOWEST, _HIGHEST = -20, 6
_BLOCK = 2**20
_PADDING = -1.0


def _difference(reference: Tensor, candidate: Tensor, real: Tensor | None) -> Tensor:
    wide = torch.float64 if reference.dtype == torch.float64 else torch.float32
    gap = (candidate.to(wide) - reference.to(wide)).abs().masked_fill(candidate == reference, 0)
    return (gap if real is None else gap.masked_fill(~real, _PADDING)).float().cpu()


def _cell(value: float) -> float | None:
    return None if value == _PADDING else float(f"{value:.2g}")


def detail(sample: Sample, row: TensorRow) -> TensorDetail:
    shape = sample.reference.shape
    columns = shape[-1] if shape else 1
    tables = [
        None if t is None else t.reshape(-1, columns)
        for t in (sample.reference, sample.candidate, sample.real)
    ]
    rows = sample.reference.numel() // columns
    counts = torch.zeros(_HIGHEST - _LOWEST, dtype=torch.long)
    equal = non_finite = 0
    binned: list[Tensor] = []
    worst: list[tuple[float, int]] = []
    step = max(1, _BLOCK // columns)
    for start in range(0, rows, step):
        ours, theirs, real = (None if t is None else t[start : start + step] for t in tables)
        assert ours is not None and theirs is not None
        gap = _difference(ours, theirs, real)
        binned.append(functional.adaptive_max_pool1d(gap, min(columns, _COLUMNS)))
        flat = gap.flatten()
        top = flat.nan_to_num(math.inf, math.inf).topk(min(_WORST, len(flat)))
        worst += zip(top.values.tolist(), (top.indices + start * columns).tolist(), strict=True)
        equal += int((flat == 0).sum())
        non_finite += int((~flat.isfinite()).sum())
        exponents = flat[(flat > 0) & flat.isfinite()].log10().floor().clamp(_LOWEST, _HIGHEST - 1)
        counts += torch.bincount(exponents.long() - _LOWEST, minlength=len(counts))
    cells = functional.adaptive_max_pool1d(torch.cat(binned).T, min(rows, _ROWS)).T
    used = counts.nonzero().flatten().tolist() or [0]
    axes = row.axes or [f"axis {axis}" for axis in range(len(shape))]
    # The limits of a budget, a count and a slope are not differences.
    limit = row.limit if row.question in ("logic", "precision", "tolerance") else math.nan
    if row.question == "logic" and row.ratio <= 1:
        limit = math.nan  # It was a limit on the float64 runs, and these are the job's.
    return TensorDetail(
        heat_map=HeatMap(
            rows=" x ".join(axes[:-1]),
            columns=axes[-1] if axes else "",
            row_count=rows,
            column_count=columns,
            cells=[[_cell(value) for value in line] for line in cells.tolist()],
            limit=limit if limit > 0 else row.max_abs / row.ratio if row.ratio else 0.0,
        ),
        histogram=Histogram(
            lowest_exponent=_LOWEST + used[0],
            counts=counts[used[0] : used[-1] + 1].tolist(),
            equal=equal,
            non_finite=non_finite,
        ),
        worst_elements=[
            sample.element(flat)
            for value, flat in sorted(worst, reverse=True)[:_WORST]
            if value > 0
        ],
    )
