"""NaN, infinity and mask fill: values that statistics cannot hold, or that would swamp them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from parity.judge.limits import rounding_unit
from parity.judge.sample import Answer, Sample
from parity.judge.statistics import Measured
from parity.report.base import Verdict
from parity.report.tensors import TensorRow

# -10000, the mildest fill that is put in outputs, after rounding to bfloat16.
_FILL = 9900.0
# Fill stands far apart from the values, and is one number, give or take what it was added to.
_APART, _SAME = 64.0, 0.02


def has_special_values(sample: Sample, measured: Measured) -> bool:
    finite = measured.size.finite and all(gap.finite for gap in measured.gaps)
    return not finite or (measured.lowest <= -_FILL and not sample.is_gradient)


def fill(reference: Tensor, oracle: Tensor, *, output: bool) -> Tensor:
    """Where the reference means "masked": an infinity, in the oracle too, or in an output a huge
    negative constant."""
    infinite = reference.isinf() & (reference.sign() == oracle.sign())
    infinite &= oracle.abs() >= torch.finfo(torch.float32).max / 2
    finite = reference.nan_to_num(0, 0, 0)
    low = float(finite.min()) if output else 0.0
    if low > -_FILL:
        return infinite
    huge = finite <= low * (1 - _SAME)
    rest = float(finite.masked_fill(huge, 0).abs().max())
    # A constant is exact. A quotient by nearly zero can be as large, and is not.
    exact = low == torch.finfo(reference.dtype).min or torch.allclose(
        reference[huge].to(oracle), oracle[huge], rtol=4 * rounding_unit(reference.dtype)
    )
    lone = int(huge.sum()) == 1 and low > -min(1e8, torch.finfo(reference.dtype).max)
    apart = rest * _APART <= -low and not huge.all()
    return infinite | huge if exact and apart and not lone else infinite


def ordinary(
    reference: Tensor, oracle: Tensor, real: Tensor | None, *, output: bool = True
) -> Tensor | None:
    """Where the reference's own error can be measured; None if that is everywhere."""
    floor = -_FILL if output else -math.inf
    if all(floor < float(end) < math.inf for t in (reference, oracle) for end in t.aminmax()):
        return real
    keep = reference.isfinite() & oracle.isfinite() & ~fill(reference, oracle, output=output)
    return keep if real is None else keep & real


@dataclass(frozen=True)
class Special:
    #: The elements left for the numerical questions.
    keep: Tensor
    #: The row, if special values settle it as a failure.
    failure: TensorRow | None = None
    #: The row, if they leave it unproven unless the other elements fail.
    doubt: TensorRow | None = None
    #: The reference is not finite where the oracle and the candidate are.
    reference_overflows: bool = False


def examine(sample: Sample, oracle: Tensor) -> Special:
    reference, candidate = sample.reference, sample.candidate
    real = torch.ones_like(reference, dtype=torch.bool) if sample.real is None else sample.real
    masked = fill(reference, oracle, output=not sample.is_gradient)
    ours, theirs, true = reference.isfinite(), candidate.isfinite(), oracle.isfinite()
    keep = real & ~masked & theirs & true

    def row(where: Tensor, message: str, verdict: Verdict) -> TensorRow | None:
        count = int(where.count_nonzero())
        if not count:
            return None
        answer = Answer("finite", count, 0, "elements that are NaN, infinite or wrongly masked")
        made = sample.row(answer, message=message.format(f"{count:,}"), verdict=verdict)
        return made.model_copy(
            update={"worst": sample.element(int(where.flatten().byte().argmax()))}
        )

    close = torch.isclose(
        candidate.to(reference.dtype), reference, rtol=16 * rounding_unit(reference.dtype), atol=0
    )
    # Padding is included: a NaN there reaches real positions in the next layer.
    failure = row(
        ~theirs & ours & true & (real | ~masked),
        "is NaN or infinite in {} places where the reference is finite",
        Verdict.FAIL,
    ) or row(masked & real & ~close, "lacks the reference's mask value in {} places", Verdict.FAIL)
    undefined = real & ~masked
    doubt = row(
        undefined & ~theirs,
        "is NaN or infinite on both sides in {} places, which is not agreement",
        Verdict.INCONCLUSIVE,
    ) or row(
        undefined & ~true,
        "is NaN or infinite in {} places in the reference, even in float64, so there is nothing "
        "to compare the candidate with",
        Verdict.INCONCLUSIVE,
    )
    return Special(keep, failure, doubt, bool((keep & ~ours).any()))
