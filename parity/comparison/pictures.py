"""Chooses the tensors of a comparison that are worth a picture, and which runs to draw."""

from dataclasses import replace

from parity.comparison.rows import Comparison, severity
from parity.judge.detail import detail
from parity.judge.dtypes import dtype_name
from parity.judge.sample import Sample
from parity.report.tensors import TensorRow
from parity.sides.result import Key

#: Tensors that get a heat map, in a failing case and in a passing one. Each is about 10 kB.
DETAILS = {True: 6, False: 2}


def shown_sample(comparison: Comparison, row: TensorRow) -> Sample:
    """The two tensors that a row of `comparison` describes."""
    grad = comparison.candidate.grad and not row.no_grad
    sample = comparison.sample(Key(row.kind, row.name), grad)
    if row.question == "logic" and row.dtype != dtype_name(sample.candidate.dtype):
        evidence = comparison.evidence.evidence(sample, grad)
        if evidence.wide is not None:
            return replace(sample, reference=evidence.oracle, candidate=evidence.wide)
    return sample


def with_details(comparison: Comparison, count: int) -> list[TensorRow]:
    """The rows, with pictures of the difference for the first output and the worst others."""
    drawable = [row for row in comparison.rows if row.worst is not None]
    ranked = sorted(drawable[1:], key=severity, reverse=True)
    chosen = {id(row) for row in (*drawable[:1], *ranked[: count - 1])}
    return [
        row.model_copy(update={"detail": detail(shown_sample(comparison, row), row)})
        if id(row) in chosen
        else row
        for row in comparison.rows
    ]
