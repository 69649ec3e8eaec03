"""NaN, infinity and mask fill: values that statistics cannot hold, or that would swamp them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from parity.judge.dtypes import rounding_unit
from parity.judge.masks import mask_fill
from parity.judge.sample import ErrorAndLimit, Sample
from parity.judge.statistics import Measured
from parity.judge.thresholds import EXACT_FILL_UNITS, MASKED, SAME_FILL_UNITS
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import TensorRow


def has_special_values(sample: Sample, measured: Measured) -> bool:
    finite = measured.size.finite and all(gap.finite for gap in measured.gaps)
    return not finite or (measured.lowest <= MASKED and not sample.is_gradient)


def _masked(reference: Tensor, oracle: Tensor, *, output: bool) -> Tensor:
    """Where the reference means "masked": an infinity, in the oracle too, or in an output a huge
    negative constant."""
    infinite = reference.isinf() & (reference.sign() == oracle.sign())
    infinite &= oracle.abs() >= torch.finfo(torch.float32).max / 2
    if not output or not (huge := mask_fill(reference)).any() or huge.all():
        return infinite
    lowest, limits = float(reference[huge].min()), torch.finfo(reference.dtype)
    # A constant is exact. A quotient by nearly zero can be as large, and is not.
    exact = lowest == limits.min or torch.allclose(
        reference[huge].to(oracle),
        oracle[huge],
        rtol=EXACT_FILL_UNITS * rounding_unit(reference.dtype),
    )
    lone = int(huge.sum()) == 1 and lowest > -min(1e8, limits.max)
    return infinite | huge if exact and not lone else infinite


def ordinary(
    reference: Tensor, oracle: Tensor, real: Tensor | None, *, output: bool = True
) -> Tensor | None:
    """Where the reference's own error can be measured; None if that is everywhere."""
    floor = MASKED if output else -math.inf
    if all(floor < float(end) < math.inf for t in (reference, oracle) for end in t.aminmax()):
        return real
    keep = reference.isfinite() & oracle.isfinite() & ~_masked(reference, oracle, output=output)
    return keep if real is None else keep & real


@dataclass(frozen=True)
class Special:
    #: The elements left for the numerical questions.
    keep: Tensor
    #: The row, if special values settle it as a failure.
    failure: TensorRow | None = None
    #: The inconclusive row, to be used unless the other elements fail.
    doubt: TensorRow | None = None
    #: The reference is not finite where the oracle and the candidate are.
    reference_overflows: bool = False


def examine(sample: Sample, oracle: Tensor) -> Special:
    reference, candidate = sample.reference, sample.candidate
    real = torch.ones_like(reference, dtype=torch.bool) if sample.real is None else sample.real
    masked = _masked(reference, oracle, output=not sample.is_gradient)
    reference_ok, candidate_ok, oracle_ok = (t.isfinite() for t in (reference, candidate, oracle))
    keep = real & ~masked & candidate_ok & oracle_ok

    def row(where: Tensor, message: str, verdict: Verdict) -> TensorRow | None:
        count = int(where.count_nonzero())
        if not count:
            return None
        found = ErrorAndLimit("finite", count, 0, wording.SPECIAL_VALUES, message.format(count))
        made = sample.row(found, verdict=verdict)
        return made.model_copy(
            update={"worst": sample.element(int(where.flatten().byte().argmax()))}
        )

    close = torch.isclose(
        candidate.to(reference.dtype),
        reference,
        rtol=SAME_FILL_UNITS * rounding_unit(reference.dtype),
        atol=0,
    )
    # Padding is included: a NaN there reaches real positions in the next layer.
    broken = ~candidate_ok & reference_ok & oracle_ok & (real | ~masked)
    failure = row(broken, wording.CANDIDATE_NOT_FINITE, Verdict.FAIL)
    failure = failure or row(masked & real & ~close, wording.MASK_MISSING, Verdict.FAIL)
    doubt = row(real & ~masked & ~candidate_ok, wording.NEITHER_FINITE, Verdict.INCONCLUSIVE)
    doubt = doubt or row(
        real & ~masked & ~oracle_ok, wording.ORACLE_NOT_FINITE, Verdict.INCONCLUSIVE
    )
    return Special(keep, failure, doubt, bool((keep & ~reference_ok).any()))


def judge_finite(sample: Sample) -> TensorRow:
    """Where any finite value would do."""
    passed = ErrorAndLimit("finite", 0, 0, wording.ONLY_FINITE)
    if not sample.reference.is_floating_point() or not sample.reference.numel():
        return sample.row(passed)
    return examine(sample, sample.reference).failure or sample.row(passed)
