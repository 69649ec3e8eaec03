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
from parity.judge.rule import SHARP_SLACK, SHARP_SPREAD, Limit, Rule, is_zero_gradient, typical_size
from parity.judge.sample import ErrorAndLimit, Sample, closest
from parity.judge.special import examine, has_special_values
from parity.judge.statistics import Gap, Measured, gap, measure
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.report.wording import Baseline

# In a float16 job, the share of the reference's error that casts to bfloat16 may cause by
# themselves. One is only 8 times a float16 rounding, so it can hide under the precision limit.
_BFLOAT16_SHARE = {
    # They may not cost more than all of the reference's own rounding. A small adapter costs less.
    "values": 1.0,
    # Positions and angles grow with the length, so what hides on a short input ruins a long one.
    # This is midway between one float16 rounding and the 1/64 of one that is left when a value
    # is soundly split into two bfloat16s.
    "tables": 0.125,
}
# A constant rounded to the job's dtype scales an output by at most one rounding unit, and a
# gradient, which passes it on the way in and on the way back, by a few.
_SLOPE_UNITS = {"output": 1.0, "gradient": 3.0}
# Standard errors that a fitted slope may stray by chance: once in two million tensors.
_SLOPE_SIGMAS = 5.0
# Past this many times the limit, a failure in 16 bits needs no reruns of the reference. In float32
# one ReLU that rounds across zero can be a million times the usual error, so it always gets them.
_GROSS = 64.0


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
    logic = _logic(evidence, measured.size, reference_error, keep)
    logic_failure = None
    if logic is not None and logic.ratio > 1:
        assert evidence.candidate64 is not None
        wide = replace(sample, reference=oracle, candidate=evidence.candidate64, real=keep)
        logic_failure = wide.row(logic)
    elif row := _logic_in_float32(sample, evidence):
        logic = ErrorAndLimit("logic", row.error, row.limit, row.limit_origin)
        logic_failure = row if logic.ratio > 1 else None
    found = [logic] if logic else []
    # At extreme values, float32 outputs still mean something where nothing more exact can be had.
    ask_precision = evidence.precision or (
        evidence.candidate64 is None and evidence.dtype.itemsize > 2 and not sample.is_gradient
    )
    if ask_precision and reference_error is not None:
        rerun = logic_failure is None
        found.append(_precision(sample, evidence, measured, reference_error, keep, rerun=rerun))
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


def judge_widened_runs(sample: Sample, evidence: Evidence) -> TensorRow | None:
    """As `judge`, for a trial on which the runs in the job's dtype may soundly overflow."""
    if evidence.candidate64 is not None:
        wide = replace(sample, reference=evidence.oracle, candidate=evidence.candidate64)
        return judge(wide, replace(evidence, precision=False))
    if evidence.in_float32(sample):
        return _logic_in_float32(sample, evidence)
    return judge(sample, evidence)


def _logic_in_float32(sample: Sample, evidence: Evidence) -> TensorRow | None:
    """Float32 has 8000 times less rounding than float16, so a gap that stays there is a difference
    in the mathematics."""
    if (widened := evidence.in_float32(sample)) is None:
        return None
    row = judge(*widened)
    fails = row.ratio > 1 and sample.is_gradient
    if fails and evidence.require("stored_rounding").stored_rounding.largest:
        return None  # Skip this gradient's logic check: rounded weights can flip a ReLU.
    changes = {"question": "logic", "limit_origin": wording.in_float32(row.limit_origin)}
    return row.model_copy(update=changes) if row.question == "precision" else None


def _scaled_from_float32(evidence: Evidence, keep: Tensor | None) -> Gap | None:
    """What the reference's error would be in the job's dtype, had it not overflowed."""
    reference32 = evidence.require("reference32").reference32
    if reference32 is None or not (error := gap(reference32, evidence.oracle, keep)).finite:
        return None
    return error * (rounding_unit(evidence.dtype) / rounding_unit(torch.float32))


def _is_zero(size: Gap, evidence: Evidence) -> bool:
    return is_zero_gradient(size.rms, evidence.largest_gradient, evidence.oracle.dtype)


def _against(question: str, error: Gap, limit: Limit, baseline: Baseline) -> ErrorAndLimit:
    """The worse of RMS and largest error: RMS alone would dilute a fault in one row."""
    rms = wording.rms_limit(limit.multiples.rms, baseline)
    largest = wording.largest_limit(limit.multiples.largest, baseline)
    return closest(
        [
            ErrorAndLimit(question, error.rms, limit.rms, rms),
            ErrorAndLimit(question, error.largest, limit.largest, largest),
        ]
    )


def _precision(
    sample: Sample,
    evidence: Evidence,
    measured: Measured,
    reference_error: Gap,
    keep: Tensor | None,
    *,
    rerun: bool,
) -> ErrorAndLimit:
    # A float32 loss of a bfloat16 model is only as exact as bfloat16.
    dtype = max(evidence.dtype, sample.reference.dtype, key=rounding_unit)
    size, largest, zero = (
        measured.size,
        evidence.largest_gradient,
        _is_zero(measured.size, evidence),
    )
    # Where a gradient is what is left of large terms that cancel, its noise has their size.
    cancels = zero or size.rms <= reference_error.rms or evidence.score_spread >= SHARP_SPREAD
    if sample.is_gradient and cancels:
        size |= typical_size(evidence.nearby_gradient)
    if sample.is_gradient and zero:
        # Nothing shows how large those terms were. In trained models a few features hold most of
        # them, so all of the noise may lie in one element.
        size |= Gap(largest, largest * math.sqrt(measured.count))
    if sample.is_gradient and dtype.itemsize > 2:
        # Fused attention's backward rebuilds probabilities from a float32 log-sum-exp, whose
        # rounding grows with the scores.
        size *= max(1.0, evidence.score_size / SHARP_SLACK)
    casts = evidence.bfloat16_casts if dtype == torch.float16 else None

    def against(noise: Gap, baseline: Baseline) -> ErrorAndLimit:
        limit = Rule.precision_limit(
            size,
            noise,
            dtype,
            sample.candidate.device,
            gradient=sample.is_gradient,
            score_spread=evidence.score_spread,
        )
        found = [_against("precision", measured.gaps[0], limit, baseline)]
        if casts and (error := gap(casts.rounded, casts.unrounded, keep)).finite:
            share, failure = (
                _BFLOAT16_SHARE[casts.what],
                wording.CAST_TO_BFLOAT16.format(casts.what),
            )
            allowed, origin = share * limit.baseline.rms, wording.bfloat16_limit(share, baseline)
            found.append(ErrorAndLimit("precision", error.rms, allowed, origin, failure))
        if dtype.itemsize <= 2 and not cancels:
            found.append(_slope(sample, measured, noise, dtype))
        return closest(found)

    first = against(reference_error, Baseline.ERROR)
    if rerun and first.ratio > 1 and (dtype.itemsize > 2 or first.ratio < _GROSS):
        # One draw of the reference's error can be small by luck.
        return against(reference_error | evidence.rerun_error, Baseline.WORST_ERROR)
    return first


def _slope(sample: Sample, measured: Measured, noise: Gap, dtype: torch.dtype) -> ErrorAndLimit:
    """Rounding errors average out over a tensor; a wrong factor of 1.01 does not."""
    error, size, unit = measured.gaps[0], measured.size, rounding_unit(dtype)
    if not size.rms or size.rms * unit < smallest_step(dtype):
        return ErrorAndLimit("slope", 0, 0, wording.SLOPE)
    # Errors along the last axis go together, and a few large elements carry the whole fit.
    rows = measured.count / (sample.reference.shape[-1] if sample.reference.ndim else 1)
    independent = max(1.0, min(rows, measured.count * (size.rms / size.largest) ** 2))
    scatter = math.sqrt(max((error.rms / size.rms) ** 2 - error.slope**2, 0))
    chance = max(scatter, noise.rms / size.rms, unit / 2) / math.sqrt(independent)
    units = _SLOPE_UNITS["gradient" if sample.is_gradient else "output"]
    limit = units * unit + 2 * abs(noise.slope) + _SLOPE_SIGMAS * chance
    return ErrorAndLimit("slope", abs(error.slope), limit, wording.SLOPE)


def _logic(
    evidence: Evidence, size: Gap, reference_error: Gap | None, keep: Tensor | None
) -> ErrorAndLimit | None:
    if evidence.candidate64 is None:
        return None
    error, allowance = gap(evidence.candidate64, evidence.oracle, keep), Gap()
    scale = size | typical_size(evidence.nearby_gradient) if _is_zero(size, evidence) else size

    def against(baseline: Baseline) -> ErrorAndLimit:
        limit = Rule.logic_limit(
            scale, evidence.largest_gradient, allowance, partly_float32=evidence.partly_float32
        )
        return _against("logic", error, limit, baseline)

    # Each allowance costs runs, so it is worked out only if the margin would be close without it.
    if (found := against(Baseline.FLOAT32_UNIT)).ratio <= 0.5:
        return found
    reference32 = evidence.require("reference32").reference32
    if reference32 is not None and (error32 := gap(reference32, evidence.oracle, keep)).finite:
        allowance += error32
    if (found := against(Baseline.FLOAT32_ERROR)).ratio <= 0.5:
        return found
    stored = evidence.require("stored_rounding").stored_rounding
    if stored.finite and stored.largest and reference_error is not None:
        # Cap this allowance at the reference's own error.
        cap = (reference_error | evidence.rerun_error) + size * rounding_unit(evidence.dtype)
        allowance += Gap(min(stored.rms, cap.rms), min(stored.largest, cap.largest))
        found = against(Baseline.DERIVED_WEIGHTS)
        if found.ratio > 1 and evidence.largest_gradient:
            return None  # Skip this gradient's float64 check: rounded weights can flip a ReLU.
    if found.ratio > 1 and reference32 is not None:
        # A real difference in the mathematics shows in float32 too. One that does not is made by
        # float64 itself: a mask of -1e9, for example, no longer absorbs the scores.
        candidate32 = evidence.require("candidate32").candidate32
        seen = error if candidate32 is None else gap(candidate32, reference32, keep)
        if seen.finite and not (error.rms <= 4 * seen.rms or error.largest <= 4 * seen.largest):
            return None
    # Inputs rounded to 16 bits often tie, and two sound sorts may break a tie differently.
    gross = found.ratio > _GROSS and evidence.dtype.itemsize <= 2
    if gross and (untied := evidence.require("untied").untied):
        error = gap(untied[1], untied[0], keep)
        return min(found, against(Baseline.FLOAT32_ERROR), key=lambda each: each.ratio)
    return found


def _judge_integers(sample: Sample, evidence: Evidence) -> TensorRow:
    """Integers must be equal, except where rounding decides them, as in an argmax near a tie."""

    def count(mask: Tensor) -> int:
        return int((mask if sample.real is None else mask & sample.real).count_nonzero())

    oracle = evidence.oracle.to(sample.reference.device)
    wrong = (sample.candidate != sample.reference) & (sample.candidate != oracle)
    wrong_in_float64 = torch.zeros_like(wrong)
    if evidence.candidate64 is not None:
        wrong_in_float64 = evidence.candidate64.to(wrong.device) != oracle
    unstable = sample.reference != oracle
    if count(wrong | wrong_in_float64):
        in_reruns = evidence.require("noise").unstable
        unstable |= False if in_reruns is None else in_reruns.to(wrong.device)
    wrong = wrong | wrong_in_float64 if evidence.precision else wrong_in_float64
    differing = count(wrong & ~unstable)
    failure = wording.ELEMENTS_DIFFER.format(differing, wrong.numel())
    return sample.row(ErrorAndLimit("exact", differing, 0, wording.EXACT, failure))
