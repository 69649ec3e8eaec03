"""Passes a probe's tensor without a float64 run, if the two sides' own results are close enough.

In 32 bits, a fault that the oracle would show also moves the candidate away from the reference, by
several times their rounding. How large that rounding is, the original inputs have shown. In 16
bits the widened runs see far more, so they are spared only on a trial for gross faults.
"""

from torch import Tensor

from parity.comparison.runs import ReferenceRuns
from parity.judge.dtypes import rounding_unit
from parity.judge.outliers import without_outliers
from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit, Sample, against
from parity.judge.special import has_special_values
from parity.judge.statistics import Distance, Limit, Measured, identical, measure, ratio
from parity.judge.thresholds import (
    GROSS_TRIAL_ROUNDING,
    MOST_USUAL_SHARE,
    MOST_USUAL_UNITS,
    PLAINLY_WITHIN,
    SLOPE_UNITS,
)
from parity.report import wording
from parity.report.tensors import TensorRow
from parity.sides.example import real_part
from parity.sides.result import Key


def _measured(key: Key, reference: Tensor, other: Tensor, keep: Tensor | None) -> Measured:
    measured = measure(reference, other, keep=keep)
    if key.kind == "param_grad" or not (measured.size.finite and measured.between.finite):
        return measured
    return without_outliers(measured, reference, other, keep=keep)


class UsualRounding:
    """The precision limit of each tensor on the original inputs, as a share of its size."""

    def __init__(self, reference: ReferenceRuns) -> None:
        self._reference, self._limits = reference, dict[Key, Limit | None]()

    def limit(self, key: Key) -> Limit | None:
        if key not in self._limits:
            self._limits[key] = self._limit(key)
        return self._limits[key]

    def _limit(self, key: Key) -> Limit | None:
        runs = self._reference
        own, exact = (r.tensors.get(key) for r in (runs.result(runs.grad), runs.oracle(runs.grad)))
        if own is None or exact is None or own.shape != exact.shape or runs.oracle_refusal:
            return None
        real = real_part(runs.trial.example, key.name, own) if key.kind == "output" else None
        found = _measured(key, own.to(exact.device), exact, real)
        limit = Rule.precision_limit(found.size, found.between, runs.runner.dtype)
        rms, largest = limit.baseline.rms, limit.baseline.largest
        shares = Distance(ratio(rms, found.size.rms), ratio(largest, found.size.largest))
        return Limit(limit.multiples, shares) if shares.finite else None


class WithoutOracle:
    def __init__(self, reference: ReferenceRuns, usual: UsualRounding, *, gross: bool) -> None:
        self._reference, self._usual = reference, usual
        self._least = Distance(GROSS_TRIAL_ROUNDING, GROSS_TRIAL_ROUNDING) * gross
        self._unit = rounding_unit(reference.runner.dtype)

    def passing_row(self, sample: Sample) -> TensorRow | None:
        """None if only the oracle can tell."""
        key, reference, candidate = (
            Key(sample.kind, sample.name),
            sample.reference,
            sample.candidate,
        )
        if not reference.is_floating_point():
            equal = ErrorAndLimit("exact", 0, 0, wording.EXACT)
            return sample.row(equal) if identical(reference, candidate) else None
        plain = measure(reference, candidate, keep=sample.real)
        finite = sample.real is None or bool(candidate.isfinite().all())
        if has_special_values(sample, plain) or not finite:
            return None
        # The original inputs may have been badly conditioned, where these are not.
        size = max(
            plain.size.rms, self._reference.gradient_scales.nearby(*key) if key.is_gradient else 0
        )
        most = max(MOST_USUAL_SHARE, MOST_USUAL_UNITS * self._unit) * size
        if plain.between.rms > most or not (usual := self._usual.limit(key)):
            return None
        units = SLOPE_UNITS["gradient" if key.is_gradient else "output"]
        scaled = abs(plain.between.slope) * plain.size.rms > units * self._unit * size
        if scaled and self._reference.runner.dtype.itemsize <= 2:
            return None
        found = plain
        if key.kind != "param_grad":
            found = without_outliers(plain, reference, candidate, keep=sample.real)
        shares = usual.baseline | self._least
        baseline = Distance(shares.rms * found.size.rms, shares.largest * found.size.largest)
        limit = Limit(usual.multiples, baseline)
        asked = against("precision", found.between, limit, wording.Baseline.USUAL_ERROR)
        return sample.row(asked, plain) if asked.ratio <= PLAINLY_WITHIN else None
