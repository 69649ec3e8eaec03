"""Judges a tensor that depends on how exact ties are broken.

Sound implementations may keep either of two equal values, so such a tensor's elements cannot be
compared. But what is the same for every way of breaking the ties must hold for the candidate too.
"""

from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.runs import ReferenceRuns
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.sample import ErrorAndLimit, Sample
from parity.judge.special import judge_finite
from parity.judge.statistics import identical, measure
from parity.judge.thresholds import (
    SAME_TIES_SHARE,
    SAME_TIES_UNITS,
    TIE_JUMP,
    TIE_NUDGE_UNITS,
    TIED_SUM_UNITS,
)
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.sides.devices import generator
from parity.sides.result import Key, Result
from parity.sides.torch.observers.rankings import rankings

# Each draw is also made with the other sign, so that every tie of two values goes both ways.
_DRAWS = 2


class Ties:
    def __init__(self, reference: ReferenceRuns) -> None:
        self._reference = reference
        self._broken: dict[bool, list[Result]] = {}

    def judge(self, sample: Sample, grad: bool) -> TensorRow | None:
        """None if the tensor does not depend on ties, and so is judged as any other."""
        key = Key(sample.kind, sample.name)
        if not sample.reference.numel() or self._agree(sample):
            return None
        oracle = self._reference.oracle(grad).tensors.get(key)
        if oracle is None or self._reference.oracle_dtype != torch.float64:
            return None
        results = (each.tensors.get(key) for each in self._with_ties_broken(grad))
        others = [t for t in results if t is not None and t.shape == oracle.shape]
        if not any(_jumps(oracle, other) for other in others):
            return None
        if (finite := judge_finite(sample)).verdict == Verdict.FAIL:
            return finite
        if not sample.reference.is_floating_point():
            row = _judge_indices(sample, others, self._reference.trial.first_of_ties)
            return row if row.ratio > 1 else self._judge_scores(sample) or row
        exact = [oracle, *others]
        return _judge_values(sample, exact) or _judge_sum(sample, exact) or finite

    def _judge_scores(self, sample: Sample) -> TensorRow | None:
        """Each index must point at the score that the reference's does. None if the output is not
        the indices of one of the reference's choices, or the first few of them."""
        runs = self._reference
        if not runs.runner.abilities.modules:
            return None
        for scores, axis, indices in rankings(runs.runner, runs.request(False)):
            count = sample.reference.numel() * indices.shape[axis] // max(indices.numel(), 1)
            expected = indices.narrow(axis, 0, min(count, indices.shape[axis]))
            if not torch.equal(expected.flatten(), sample.reference.flatten().to(indices)):
                continue
            found = sample.candidate.reshape(expected.shape).to(indices)
            inside = found.clamp(0, scores.shape[axis] - 1)
            wanted, chosen = (scores.gather(axis, each).double() for each in (expected, inside))
            near = (
                SAME_TIES_UNITS
                * rounding_unit(runs.runner.dtype)
                * wanted.abs().nan_to_num(0, 0, 0).max()
            )
            wrong = int((((wanted - chosen).abs() > near) | (inside != found)).sum())
            return sample.row(
                ErrorAndLimit("ties", wrong, 0, wording.TIED_INDICES, wording.UNTIED_INDEX)
            )
        return None

    def _agree(self, sample: Sample) -> bool:
        """Whether the two sides plainly broke any ties alike, which spares the runs below."""
        if not sample.reference.is_floating_point():
            return identical(sample.reference, sample.candidate)
        measured = measure(sample.reference, sample.candidate, keep=sample.real, locate=False)
        size = measured.size.largest
        if sample.is_gradient:  # One that is zero in exact arithmetic is all rounding.
            scales = self._reference.gradient_scales
            size = max(size, scales.nearby(sample.kind, sample.name))
        share = max(SAME_TIES_UNITS * rounding_unit(self._reference.runner.dtype), SAME_TIES_SHARE)
        return measured.between.largest <= share * size

    def _with_ties_broken(self, grad: bool) -> list[Result]:
        if grad not in self._broken:
            draws = ((draw, sign) for draw in range(_DRAWS) for sign in (1, -1))
            runs = (self._nudged(grad, draw, sign) for draw, sign in draws)
            self._broken[grad] = [run for run in runs if run]
        return self._broken[grad]

    def _nudged(self, grad: bool, draw: int, sign: int) -> Result | None:
        runner, request = self._reference.runner, self._reference.request(grad, torch.float64)
        nudged = {}
        for name, tensor in request.example.tensors().items():
            if name in request.example.data and tensor.is_floating_point():
                values = tensor.detach().cpu().double()
                source = generator(runner.seed, "ties", name, draw)
                noise = torch.randn(
                    values.shape, generator=source, dtype=values.dtype, device="cpu"
                )
                size = float(values.abs().max()) or 1.0
                step = sign * TIE_NUDGE_UNITS * rounding_unit(torch.float64) * size
                nudged[name] = values + step * noise
        try:
            return runner.run(replace(request, example=request.example.with_values(nudged)))
        except SideError:
            return None


def _jumps(oracle: Tensor, other: Tensor) -> bool:
    measured = measure(oracle, other, keep=oracle.isfinite() & other.isfinite(), locate=False)
    return measured.between.largest > TIE_JUMP * measured.size.largest


def _judge_values(sample: Sample, exact: list[Tensor]) -> TensorRow | None:
    """An output such as a router's gates holds the same values wherever the ties put them."""
    if sample.is_gradient or sample.real is not None:
        return None
    first, *others = (t.flatten().sort().values for t in exact)
    if any(_jumps(first, t) for t in others):
        return None
    error, own = (
        float((t.flatten().sort().values.to(first) - first).abs().max())
        for t in (sample.candidate, sample.reference)
    )
    limit = 2 * own + TIED_SUM_UNITS * rounding_unit(sample.reference.dtype) * float(
        first.abs().max()
    )
    return sample.row(
        ErrorAndLimit("ties", error, limit, wording.TIED_VALUES, wording.OTHER_VALUES)
    )


def _judge_sum(sample: Sample, exact: list[Tensor]) -> TensorRow | None:
    """A gradient that goes to one of the tied values, or is split among them, has the same sum."""
    totals, size = [float(t.sum()) for t in exact], float(exact[0].norm())
    if sample.real is not None or not max(totals) - min(totals) <= TIE_JUMP * size:
        return None
    error, own = (
        abs(float(t.cpu().double().sum()) - totals[0]) for t in (sample.candidate, sample.reference)
    )
    # The last term is for roundings that all go one way, as those of equal values do.
    unit, whole = rounding_unit(sample.reference.dtype), float(exact[0].abs().sum())
    limit = 2 * own + unit * (TIED_SUM_UNITS * size + whole)
    return sample.row(ErrorAndLimit("ties", error, limit, wording.TIED_SUM, wording.OTHER_SUM))


def _judge_indices(sample: Sample, others: list[Tensor], first_of_ties: bool) -> TensorRow:
    def repeats(indices: Tensor) -> int:
        return int(torch.atleast_1d(indices).sort().values.diff().eq(0).sum())

    if first_of_ties:
        count, failure = int((sample.candidate != sample.reference).sum()), wording.OTHER_TIE
    else:
        distinct = sample.reference.ndim > 1 and not any(map(repeats, (sample.reference, *others)))
        count, failure = repeats(sample.candidate) if distinct else 0, wording.REPEATS_INDEX
    return sample.row(ErrorAndLimit("ties", count, 0, wording.TIED_INDICES, failure))
