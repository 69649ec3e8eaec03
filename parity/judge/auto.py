"""`tolerance: auto`, for one tensor.

Logic: with rounding taken away, is the candidate the same function as the oracle?
Precision: in the job's dtype, is its error against the oracle about that of the reference?
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parity.judge import limits
from parity.judge.limits import Multiples, rounding_unit, smallest_step
from parity.judge.sample import Answer, Sample
from parity.judge.special import examine, has_special_values
from parity.judge.statistics import Gap, Measured, gap, measure
from parity.report.base import Verdict
from parity.report.tensors import TensorRow


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known about a tensor besides the two sides' values. Each callable costs further
    runs of a model, and is called only when its answer could change the verdict."""

    oracle: Tensor
    #: The job's dtype.
    dtype: torch.dtype
    #: The candidate in true float64. Without it the logic question stays open.
    candidate64: Tensor | None = None
    #: Failing that, in a 16-bit job: the two sides in float32, to be judged as a float32 job is.
    in_float32: "Callable[[], tuple[Sample, Evidence] | None]" = lambda: None
    #: Each side in float32; None if it cannot run there.
    reference32: Callable[[], Tensor | None] = lambda: None
    candidate32: Callable[[], Tensor | None] = lambda: None
    #: How far this tensor moves when weights derived in 16 bits move by their rounding.
    stored_rounding: Callable[[], Gap] = Gap
    #: The gap between the two sides in float64 once exact ties among the inputs are broken.
    without_ties: Callable[[Tensor | None], Gap | None] = lambda keep: None
    #: In a float16 job, what the candidate casts to bfloat16, and the error of that with all else
    #: exact. None if it casts nothing, or the reference does too.
    stray_bfloat16: Callable[[Tensor | None], tuple[str, Gap] | None] = lambda keep: None
    #: The reference's worst error over reruns on nudged values.
    second_look: Callable[[], Gap] = Gap
    #: For an integer tensor, where those reruns disagree with the oracle.
    unstable: Callable[[], Tensor | None] = lambda: None
    #: For a gradient, the RMS of the largest gradient near it, and of the largest of all.
    neighbours: float = 0.0
    greatest: float = 0.0
    #: The largest standard deviation of attention scores that the oracle saw, and their size.
    spread: float = 0.0
    peak: float = 0.0
    #: False where the values are so extreme that only logic and finiteness mean anything.
    precision: bool = True
    #: The candidate's float64 run took float32 results from outside torch.
    leaky: bool = False


def judge(sample: Sample, evidence: Evidence) -> TensorRow:
    if not sample.reference.is_floating_point():
        return _judge_exact(sample, evidence)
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
    own_error = _scaled_from_float32(evidence, keep) if overflow else measured.gaps[1]
    logic = _logic(evidence, measured.size, own_error, keep)
    wrong = None
    if logic is not None and logic.ratio > 1:
        assert evidence.candidate64 is not None
        wrong = replace(sample, reference=oracle, candidate=evidence.candidate64, real=keep).row(
            logic
        )
    elif (wider := evidence.in_float32()) and (row := logic_in_float32(*wider)):
        logic = Answer("logic", row.error, row.limit, row.limit_origin)
        wrong = row if logic.ratio > 1 else None
    answers = [logic] if logic else []
    # At extreme values, float32 outputs still mean something where nothing more exact can be had.
    wanted = evidence.precision or (
        evidence.candidate64 is None and evidence.dtype.itemsize > 2 and not sample.is_gradient
    )
    if wanted and own_error is not None:
        settled = replace(evidence, second_look=Gap) if wrong else evidence
        answers.append(_precision(sample, settled, measured, own_error, keep))
    if wrong and not any(a.ratio > 1 for a in answers if a is not logic):
        return wrong
    if not answers:
        origin = "the reference is not finite" if evidence.precision else "only finiteness is asked"
        answers = [Answer("finite", 0, 0, origin)]
    answer = max(answers, key=lambda each: each.ratio)
    if special and special.doubt and answer.ratio <= 1:
        return special.doubt
    if not overflow:
        return sample.row(answer, measured)
    return sample.row(
        answer,
        measured,
        message="is NaN or infinite in the reference, which is the side at fault there"
        if answer.ratio <= 1
        else None,
        verdict=Verdict.INCONCLUSIVE if own_error is None and logic is None else None,
    )


def logic_in_float32(sample: Sample, evidence: Evidence) -> TensorRow | None:
    """Float32 has 8000 times less rounding than float16, so a gap that stays there is a difference
    in the mathematics."""
    row = judge(sample, evidence)
    if row.ratio > 1 and sample.is_gradient and evidence.stored_rounding().largest:
        return None  # As in float64, rounded derived weights leave a gradient to precision.
    origin = f"{row.limit_origin}, with both sides in float32"
    changes = {"question": "logic", "limit_origin": origin}
    return row.model_copy(update=changes) if row.question == "precision" else None


def _scaled_from_float32(evidence: Evidence, keep: Tensor | None) -> Gap | None:
    """What the reference's error would be in the job's dtype, had it not overflowed."""
    narrow = evidence.reference32()
    if narrow is None or not (error := gap(narrow, evidence.oracle, keep)).finite:
        return None
    return error * (rounding_unit(evidence.dtype) / rounding_unit(torch.float32))


def _is_zero(size: Gap, evidence: Evidence) -> bool:
    """Whether a gradient is zero in exact arithmetic, like that of an attention key bias."""
    return size.rms <= limits.oracle_noise(evidence.oracle.dtype) * evidence.greatest


def _neighbours(evidence: Evidence) -> Gap:
    # The largest of a few hundred normal values is about three times their RMS.
    return Gap(evidence.neighbours, 3 * evidence.neighbours)


def _against(question: str, error: Gap, allowed: Gap, multiples: Multiples, of: str) -> Answer:
    """The worse of RMS and largest error: RMS alone would dilute a fault in one row."""
    answers = (
        Answer(question, error.rms, multiples.rms * allowed.rms, f"RMS: {multiples.rms:g} x {of}"),
        Answer(
            question,
            error.largest,
            multiples.largest * allowed.largest,
            f"largest error: {multiples.largest:g} x {of}",
        ),
    )
    return max(answers, key=lambda answer: answer.ratio)


def _precision(
    sample: Sample, evidence: Evidence, measured: Measured, own_error: Gap, keep: Tensor | None
) -> Answer:
    # A float32 loss of a bfloat16 model is only as exact as bfloat16.
    dtype = min(evidence.dtype, sample.reference.dtype, key=lambda each: -rounding_unit(each))
    base = limits.precision(sample.candidate.device, dtype, gradient=sample.is_gradient)
    slack = limits.slack(evidence.spread)
    multiples = Multiples(base.rms * slack, base.largest * slack)
    scale = measured.size
    # Where a gradient is what is left of large terms that cancel, its noise has their size.
    cancels = _is_zero(scale, evidence) or scale.rms <= own_error.rms or slack > 1
    if sample.is_gradient and cancels:
        scale |= _neighbours(evidence)
    if sample.is_gradient and _is_zero(measured.size, evidence):
        # Nothing shows how large those terms were. In trained models a few features hold most of
        # them, so all of the noise may lie in one element.
        scale |= Gap(evidence.greatest, evidence.greatest * math.sqrt(measured.count))
    if sample.is_gradient and dtype.itemsize > 2:
        # Fused attention's backward rebuilds probabilities from a float32 log-sum-exp, whose
        # rounding grows with the scores.
        scale *= max(1.0, evidence.peak / limits.SHARP_SLACK)
    unit = scale * rounding_unit(dtype) + Gap(smallest_step(dtype), smallest_step(dtype))

    stray = evidence.stray_bfloat16(keep) if dtype == torch.float16 else None

    def ask(own: Gap, whose: str) -> Answer:
        of = f"(the reference's {whose} against float64 + one rounding unit)"
        answers = [_against("precision", measured.gaps[0], own + unit, multiples, of)]
        if stray is not None and stray[1].finite:
            answers.append(_stray(*stray, own + unit, of))
        if dtype.itemsize <= 2 and not cancels:
            answers.append(_slope(sample, measured, own, dtype))
        return max(answers, key=lambda each: each.ratio)

    answer = ask(own_error, "error")
    if answer.ratio > 1 and (dtype.itemsize > 2 or answer.ratio < limits.PLAIN_FAILURE):
        # One draw of the reference's error can be small by luck.
        answer = ask(own_error | evidence.second_look(), "worst error, over nudged reruns,")
    return answer


def _stray(what: str, error: Gap, allowed: Gap, of: str) -> Answer:
    share = limits.STRAY_BFLOAT16[what]
    origin = f"its casts to bfloat16 alone, RMS: {share:g} x {of}"
    failure = f"depends on {what} cast to bfloat16, which has 3 bits fewer than float16"
    return Answer("precision", error.rms, share * allowed.rms, origin, failure)


def _slope(sample: Sample, measured: Measured, own: Gap, dtype: torch.dtype) -> Answer:
    """Rounding errors average out over a tensor; a wrong factor of 1.01 does not."""
    error, size = measured.gaps[0], measured.size
    units = limits.SLOPE_UNITS["gradient" if sample.is_gradient else "output"]
    origin = "the fitted factor's distance from 1: rounding of a constant, plus chance"
    if not size.rms or size.rms * rounding_unit(dtype) < smallest_step(dtype):
        return Answer("slope", 0, 0, origin)
    # Errors along the last axis go together, and a few large elements carry the whole fit.
    rows = measured.count / (sample.reference.shape[-1] if sample.reference.ndim else 1)
    independent = max(1.0, min(rows, measured.count * (size.rms / size.largest) ** 2))
    scatter = math.sqrt(max((error.rms / size.rms) ** 2 - error.slope**2, 0))
    noise = max(scatter, own.rms / size.rms, rounding_unit(dtype) / 2) / math.sqrt(independent)
    limit = units * rounding_unit(dtype) + 2 * abs(own.slope) + limits.SLOPE_SIGMAS * noise
    return Answer("slope", abs(error.slope), limit, origin)


def _logic(
    evidence: Evidence, size: Gap, own_error: Gap | None, keep: Tensor | None
) -> Answer | None:
    if evidence.candidate64 is None:
        return None
    error = gap(evidence.candidate64, evidence.oracle, keep)
    multiples = limits.precision(torch.device("cpu"), torch.float32, gradient=False)
    multiples = multiples if evidence.leaky else limits.LOGIC
    scale = size | _neighbours(evidence) if _is_zero(size, evidence) else size
    noise = limits.FLOAT64_NOISE * evidence.greatest
    allowed = scale * rounding_unit(torch.float32) + Gap(noise, 3 * noise)

    def ask(of: str) -> Answer:
        return _against("logic", error, allowed, multiples, f"{of}, with both sides in float64")

    # Each allowance costs runs, so it is worked out only if the margin would be close without it.
    if (answer := ask("one float32 rounding unit")).ratio <= 0.5:
        return answer
    narrow = evidence.reference32()
    if narrow is not None and (own := gap(narrow, evidence.oracle, keep)).finite:
        allowed += own
    if (answer := ask("the reference's float32 error")).ratio <= 0.5:
        return answer
    stored = evidence.stored_rounding()
    if stored.finite and stored.largest and own_error is not None:
        # However the stored tensors are used, their rounding excuses no more than rounding does.
        cap = (own_error | evidence.second_look()) + size * rounding_unit(evidence.dtype)
        allowed += Gap(min(stored.rms, cap.rms), min(stored.largest, cap.largest))
        answer = ask("the effect of rounding the weights that were derived in 16 bits")
        if answer.ratio > 1 and evidence.greatest:
            return None  # That rounding can tip a ReLU, so a gradient is left to precision.
    if answer.ratio > 1 and narrow is not None and (theirs := evidence.candidate32()) is not None:
        # A real difference in the mathematics shows in float32 too, on top of the rounding there.
        # One that does not is float64's own: a mask of -1e9 that no longer absorbs the scores.
        real = gap(theirs, narrow, keep)
        if real.finite and not (error.rms <= 4 * real.rms or error.largest <= 4 * real.largest):
            return None
    # Inputs rounded to 16 bits often tie, and two sound sorts may break a tie differently.
    gross = answer.ratio > limits.PLAIN_FAILURE and evidence.dtype.itemsize <= 2
    if gross and (untied := evidence.without_ties(keep)) is not None:
        error = untied
        return min(answer, ask("the reference's float32 error"), key=lambda each: each.ratio)
    return answer


def _judge_exact(sample: Sample, evidence: Evidence) -> TensorRow:
    """Integers must be equal, except where rounding decides them, as in an argmax near a tie."""

    def count(mask: Tensor) -> int:
        return int((mask if sample.real is None else mask & sample.real).count_nonzero())

    oracle = evidence.oracle.to(sample.reference.device)
    origin = "elements that differ, other than where the reference itself wavers under rounding"
    wrong = (sample.candidate != sample.reference) & (sample.candidate != oracle)
    exact = torch.zeros_like(wrong)
    if evidence.candidate64 is not None:
        exact = evidence.candidate64.to(wrong.device) != oracle
    if count(wrong | exact):
        wavering = sample.reference != oracle
        if (unstable := evidence.unstable()) is not None:
            wavering |= unstable.to(wrong.device)
        exact &= ~wavering
        wrong &= ~wavering
    differing = count(wrong | exact if evidence.precision else exact)
    message = f"differs in {differing:,} of {wrong.numel():,} elements" if differing else None
    return sample.row(Answer("exact", differing, 0, origin), message=message)
