"""The logic question: with rounding taken away, is the candidate the oracle's function?"""

import torch
from torch import Tensor

from parity.judge.dtypes import rounding_unit
from parity.judge.evidence import Evidence
from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit, against
from parity.judge.statistics import Distance, distance
from parity.judge.thresholds import FLOAT64_ONLY_MULTIPLE, NEAR
from parity.report.wording import Baseline


def ask_logic(evidence: Evidence, size: Distance, keep: Tensor | None) -> ErrorAndLimit | None:
    """None if it cannot be asked of this tensor."""
    if (wide := evidence.wide) is None:
        return None
    error, allowance = distance(wide, evidence.oracle, keep), Distance()
    if not error.finite and wide.dtype != torch.float64:
        return None  # Float32 may overflow as soundly as the job's dtype does.

    def limited(baseline: Baseline) -> ErrorAndLimit:
        limit = Rule.logic_limit(size, evidence.largest_gradient, allowance, evidence.oracle.dtype)
        return against("logic", error, limit, baseline)

    # Each allowance costs runs, so it is worked out only if the margin would be close without it.
    if (found := limited(Baseline.FLOAT32_UNIT)).ratio <= 0.5:
        return found
    reference32 = evidence.require("reference32").reference32
    if reference32 is not None and (error32 := distance(reference32, evidence.oracle, keep)).finite:
        allowance += error32
    if (found := limited(Baseline.FLOAT32_ERROR)).ratio <= 0.5:
        return found
    # A candidate that is widened only to float32 still rounds its sums, in an order of its own.
    if found.ratio > NEAR and (noise := evidence.require("noise32").noise32).finite:
        allowance |= noise
        found = limited(Baseline.FLOAT32_ERROR)
    if (stored := evidence.stored_rounding).finite and stored.largest:
        allowance += stored
        found = limited(Baseline.DERIVED_WEIGHTS)
    if found.ratio > NEAR:
        evidence.require("stored_rounding")
    if found.ratio <= 1:
        return found
    if reruns := evidence.wide_reruns:
        # Exact ties, which two sound sorts may break differently, are gone in the reruns.
        error = min(error, reruns.error, key=lambda each: each.rms) if error.finite else error
        allowance += reruns.noise + size * _result_rounding(wide)
        found = (
            limited(Baseline.WIDE_NOISE)
            if reruns.noise.largest
            else limited(Baseline.FLOAT32_ERROR)
        )
    if (
        found.ratio > 1
        and evidence.require("wide_reruns")
        and _made_by_float64(evidence, error, keep)
    ):
        return None
    return found


def _result_rounding(wide: Tensor) -> float:
    """Of a last cast to 16 bits, which reruns miss in a number that hardly moves, like a loss."""
    narrow = (d for d in (torch.bfloat16, torch.float16) if torch.equal(wide.to(d).to(wide), wide))
    return max(map(rounding_unit, narrow), default=0.0)


def _made_by_float64(evidence: Evidence, error: Distance, keep: Tensor | None) -> bool:
    """A real difference in the mathematics shows in float32 too. One that does not is made by
    float64 itself: a mask of -1e9, for example, no longer absorbs the scores."""
    if evidence.reference32 is None or evidence.require("candidate32").candidate32 is None:
        return False
    assert evidence.candidate32 is not None
    seen = distance(evidence.candidate32, evidence.reference32, keep)
    return seen.finite and not (
        error.rms <= FLOAT64_ONLY_MULTIPLE * seen.rms
        or error.largest <= FLOAT64_ONLY_MULTIPLE * seen.largest
    )
