"""One tensor from each side, and how a judgement of it becomes a row of the report."""

import math
from dataclasses import dataclass

import numpy
from torch import Tensor

from parity.judge.statistics import Measured, measure, ratio
from parity.report.base import Verdict
from parity.report.tensors import Element, TensorRow
from parity.runners.devices import dtype_name


@dataclass(frozen=True)
class Answer:
    """What one question measured, against its limit."""

    question: str
    error: float
    limit: float
    origin: str
    #: What to say of the tensor if this fails, in the place of the ratio.
    failure: str | None = None

    @property
    def ratio(self) -> float:
        return ratio(self.error, self.limit)


@dataclass(frozen=True, kw_only=True)
class Sample:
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
        return self.kind not in ("output", "decode_output", "loss", "buffer", "input")

    def row(
        self,
        answer: Answer,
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
            verdict=verdict or (Verdict.PASS if answer.ratio <= 1 else Verdict.FAIL),
            shape=list(self.reference.shape),
            axes=list(axes) if axes else None,
            dtype=dtype_name(self.candidate.dtype),
            max_abs=measured.between.largest,
            relative=ratio(measured.between.rms, measured.size.rms),
            worst=self.element(measured.where) if measured.count else None,
            question=answer.question,
            error=answer.error,
            limit=answer.limit,
            limit_origin=answer.origin,
            ratio=answer.ratio,
            left_out=self.reference.numel() - measured.count,
            message=message or (answer.failure if answer.ratio > 1 else None),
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
        limit_origin="both sides must give this tensor, in one shape",
        ratio=math.inf,
        message=message,
    )


def shape_mismatch(reference: Tensor, candidate: Tensor) -> str:
    ours, theirs = list(reference.shape), list(candidate.shape)
    text = f"has shape {theirs} in the candidate and {ours} in the reference"
    if len(ours) == len(theirs):
        axes = [axis for axis, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b]
        if len(axes) == 1:
            return f"{text}; only axis {axes[0]} differs"
    return text
