"""`tolerance: auto`, for one tensor. It asks two questions.

Logic: with rounding taken away, is the candidate the same function as the oracle?
Precision: in the job's dtype, is its error against the oracle about that of the reference?
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from parity.judge.dtypes import rounding_unit, smallest_step
from parity.judge.evidence import Evidence
from parity.judge.logic import ask_logic
from parity.judge.outliers import without_outliers
from parity.judge.rule import Rule, is_zero_gradient, typical_size
from parity.judge.sample import ErrorAndLimit, Sample, against, closest
from parity.judge.special import examine, has_special_values
from parity.judge.statistics import Distance, Measured, distance, measure
from parity.judge.thresholds import BFLOAT16_SHARE, MOST_INT8_STEPS, NEAR, SLOPE_SIGMAS, SLOPE_UNITS
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.report.wording import Baseline


def judge(sample: Sample, evidence: Evidence) -> TensorRow:
    """Raises `Unmeasured` if the verdict depends on evidence that is not there yet."""
    if not sample.reference.is_floating_point():
        return _judge_integers(sample, evidence)
    oracle, keep, special = evidence.oracle, sample.real, None
    measured = measure(oracle, sample.candidate, sample.reference, keep=keep)
    if has_special_values(sample, measured) or (
        keep is not None and not sample.candidate.isfinite().all()
    ):
        special = examine(sample, oracle)
        if special.failure:
            return special.failure
        keep = special.keep
        measured = measure(oracle, sample.candidate, sample.reference, keep=keep)
    overflow = special is not None and special.reference_overflows
    reference_error = _scaled_from_float32(evidence, keep) if overflow else measured.gaps[1]
    logic, logic_failure = ask_logic(evidence, measured.size, keep), None
    if logic is not None and logic.ratio > 1:
        assert evidence.wide is not None
        logic_failure = replace(sample, reference=oracle, candidate=evidence.wide, real=keep).row(
            logic
        )
    found = [logic] if logic else []
    # At extreme values, float32 outputs still mean something where nothing more exact can be had.
    ask_precision = evidence.precision or (
        (evidence.wide is None or evidence.wide_is_other_code)
        and evidence.dtype.itemsize > 2
        and not sample.is_gradient
    )
    if ask_precision and reference_error is not None:
        scaled = measured
        if sample.kind != "param_grad" and not overflow:
            scaled = without_outliers(
                measured, oracle, sample.candidate, sample.reference, keep=keep
            )
            reference_error = scaled.gaps[1]
        precision = _precision(
            sample, replace(evidence, noise=Distance()), scaled, reference_error, keep
        )
        if precision.ratio > NEAR:  # One draw of the reference's error can be small by luck.
            precision = _precision(sample, evidence, scaled, reference_error, keep)
        if precision.ratio > 1:
            evidence.require("quantisation")
        # A sound quantiser is near its limit by design.
        is_slow = evidence.slow_reruns or evidence.quantisation is not None
        if precision.ratio > (1 if is_slow else NEAR) and logic_failure is None:
            evidence.require("noise")
        found.append(precision)
    if logic_failure and not any(each.ratio > 1 for each in found if each is not logic):
        return logic_failure
    if not found:
        origin = wording.NOT_FINITE if evidence.precision else wording.ONLY_FINITE
        found = [ErrorAndLimit("finite", 0, 0, origin)]
    worst = closest(found)
    if special and special.doubt and worst.ratio <= 1:
        return special.doubt
    return sample.row(
        worst,
        measured,
        message=wording.REFERENCE_OVERFLOWS if overflow and worst.ratio <= 1 else None,
        verdict=Verdict.INCONCLUSIVE if reference_error is None and logic is None else None,
    )


def judge_widened_runs(sample: Sample, evidence: Evidence) -> TensorRow:
    """As `judge`, for a trial on which the runs in the job's dtype may soundly overflow."""
    if evidence.wide is None:
        return judge(sample, evidence)
    wide = replace(sample, reference=evidence.oracle, candidate=evidence.wide)
    return judge(wide, replace(evidence, precision=False))


def _scaled_from_float32(evidence: Evidence, keep: Tensor | None) -> Distance | None:
    """What the reference's error would be in the job's dtype, had it not overflowed."""
    reference32 = evidence.require("reference32").reference32
    if reference32 is None or not (error := distance(reference32, evidence.oracle, keep)).finite:
        return None
    return error * (rounding_unit(evidence.dtype) / rounding_unit(torch.float32))


def _precision(
    sample: Sample,
    evidence: Evidence,
    measured: Measured,
    reference_error: Distance,
    keep: Tensor | None,
) -> ErrorAndLimit:
    # A float32 loss of a bfloat16 model is only as exact as bfloat16.
    dtype = max(evidence.dtype, sample.reference.dtype, key=rounding_unit)
    noise = reference_error | evidence.noise
    baseline = Baseline.WORST_ERROR if evidence.noise.largest else Baseline.ERROR
    size, largest = measured.size, evidence.largest_gradient
    if sample.is_gradient and is_zero_gradient(size.rms, largest, evidence.oracle.dtype):
        # The reference may get exactly 0 where a sound kernel subtracts two rounded terms.
        size = typical_size(evidence.nearby_gradient)
    limit = Rule.precision_limit(size, noise, dtype)
    if lost := evidence.quantisation:
        gap = measured.gaps[0]
        rms, largest = math.hypot(limit.rms, lost.rms), math.hypot(limit.largest, lost.largest)
        return closest(
            [
                ErrorAndLimit("precision", gap.rms, rms, wording.QUANTISED_RMS),
                ErrorAndLimit("precision", gap.largest, largest, wording.QUANTISED_LARGEST),
                _slope(sample, measured, noise, dtype, lost),
            ]
        )
    found = [against("precision", measured.gaps[0], limit, baseline)]
    casts = evidence.bfloat16_casts if dtype == torch.float16 else None
    if casts and (error := distance(casts.rounded, casts.unrounded, keep)).finite:
        share, failure = BFLOAT16_SHARE[casts.what], wording.CAST_TO_BFLOAT16.format(casts.what)
        allowed, origin = share * limit.baseline.rms, wording.bfloat16_limit(share, baseline)
        found.append(ErrorAndLimit("precision", error.rms, allowed, origin, failure))
    if dtype.itemsize <= 2 and size is measured.size:
        found.append(_slope(sample, measured, noise, dtype, Distance()))
    return closest(found)


def _slope(
    sample: Sample, measured: Measured, noise: Distance, dtype: torch.dtype, lost: Distance
) -> ErrorAndLimit:
    """Rounding errors average out over a tensor; a wrong factor of 1.01 does not. `lost` is what
    quantisation explains."""
    error, size, unit = measured.gaps[0], measured.size, rounding_unit(dtype)
    if not size.rms or size.rms * unit < smallest_step(dtype):
        return ErrorAndLimit("slope", 0, 0, wording.SLOPE)
    # Errors along the last axis go together, and a few large elements carry the whole fit.
    rows = measured.count / (sample.reference.shape[-1] if sample.reference.ndim else 1)
    independent = max(1.0, min(rows, measured.count * (size.rms / size.largest) ** 2))
    scatter = math.sqrt(max((error.rms**2 - lost.rms**2) / size.rms**2 - error.slope**2, 0))
    chance = max(scatter, noise.rms / size.rms, unit / 2) / math.sqrt(independent)
    units = SLOPE_UNITS["gradient" if sample.is_gradient else "output"]
    limit = units * unit + 2 * abs(noise.slope) + SLOPE_SIGMAS * chance + lost.slope
    return ErrorAndLimit("slope", abs(error.slope), limit, wording.SLOPE)


def _judge_integers(sample: Sample, evidence: Evidence) -> TensorRow:
    """Integers must be equal, except where rounding decides them, as in an argmax near a tie."""

    def count(mask: Tensor) -> int:
        return int((mask if sample.real is None else mask & sample.real).count_nonzero())

    oracle = evidence.oracle.to(sample.reference.device)
    wrong = (sample.candidate != sample.reference) & (sample.candidate != oracle)
    wrong_when_wide = torch.zeros_like(wrong)
    if evidence.wide is not None:
        wrong_when_wide = evidence.wide.to(wrong.device) != oracle
    unstable = sample.reference != oracle
    if evidence.unstable is not None:
        unstable |= evidence.unstable.to(wrong.device)
    if sample.reference.dtype == torch.int8:  # Quantised values, which rounding moves by little.
        unstable &= (sample.candidate.int() - sample.reference.int()).abs() <= MOST_INT8_STEPS
    wrong = wrong | wrong_when_wide if evidence.precision else wrong_when_wide
    differing = count(wrong & ~unstable)
    if differing:
        evidence.require("noise")
    failure = wording.ELEMENTS_DIFFER.format(differing, wrong.numel())
    return sample.row(ErrorAndLimit("exact", differing, 0, wording.EXACT, failure))
