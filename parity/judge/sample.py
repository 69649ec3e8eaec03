"""One tensor from each side, and the row of the report that describes the two."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy
from torch import Tensor

from parity.judge.dtypes import dtype_name
from parity.judge.statistics import Distance, Limit, Measured, measure, ratio
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import Element, TensorRow, is_gradient


@dataclass(frozen=True)
class ErrorAndLimit:
    """What one question measured, and the limit that it is held to."""

    question: str
    error: float
    limit: float
    origin: str
    #: What to say of the tensor if this fails, in the place of the ratio.
    failure: str | None = None

    @property
    def ratio(self) -> float:
        return ratio(self.error, self.limit)


def closest(found: Iterable[ErrorAndLimit]) -> ErrorAndLimit:
    """The one nearest its limit, or furthest over it."""
    return max(found, key=lambda each: each.ratio)


def against(
    question: str, error: Distance, limit: Limit, baseline: wording.Baseline
) -> ErrorAndLimit:
    """The worse of RMS and largest error: RMS alone would dilute a fault in one row."""
    rms = wording.rms_limit(limit.multiples.rms, baseline)
    largest = wording.largest_limit(limit.multiples.largest, baseline)
    return closest(
        [
            ErrorAndLimit(question, error.rms, limit.rms, rms),
            ErrorAndLimit(question, error.largest, limit.largest, largest),
        ]
    )


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The same output or gradient, from the two sides."""

    name: str
    kind: str
    reference: Tensor
    #: Of the reference's shape, on its device.
    candidate: Tensor
    #: False at padding; None if there is none.
    real: Tensor | None = None
    axes: tuple[str, ...] | None = None

    @property
    def is_gradient(self) -> bool:
        return is_gradient(self.kind)

    def row(
        self,
        found: ErrorAndLimit,
        measured: Measured | None = None,
        *,
        message: str | None = None,
        verdict: Verdict | None = None,
    ) -> TensorRow:
        """`measured` has the candidate against the reference as its `between`."""
        measured = measured or measure(self.reference, self.candidate, keep=self.real)
        axes = self.axes if self.axes and len(self.axes) == self.reference.ndim else None
        return TensorRow(
            name=self.name,
            kind=self.kind,
            verdict=verdict or (Verdict.PASS if found.ratio <= 1 else Verdict.FAIL),
            shape=list(self.reference.shape),
            axes=list(axes) if axes else None,
            dtype=dtype_name(self.candidate.dtype),
            max_abs=measured.between.largest,
            relative=ratio(measured.between.rms, measured.size.rms),
            size=measured.size.rms,
            slope=measured.between.slope,
            worst=self.element(measured.where) if measured.count else None,
            question=found.question,
            error=found.error,
            limit=found.limit,
            limit_origin=found.origin,
            ratio=found.ratio,
            left_out=self.reference.numel() - measured.count,
            message=message or (found.failure if found.ratio > 1 else None),
        )

    def element(self, flat: int) -> Element:
        index = tuple(int(i) for i in numpy.unravel_index(flat, self.reference.shape))
        return Element(
            index=list(index),
            reference=float(self.reference[index]),
            candidate=float(self.candidate[index]),
        )


def structural_row(name: str, kind: str, shape: list[int], message: str) -> TensorRow:
    """The failure of a tensor that cannot be compared at all."""
    return TensorRow(
        name=name,
        kind=kind,
        verdict=Verdict.FAIL,
        shape=shape,
        max_abs=math.nan,
        relative=math.nan,
        question="structure",
        error=math.inf,
        limit=0,
        limit_origin=wording.SAME_SHAPE,
        ratio=math.inf,
        message=message,
    )
