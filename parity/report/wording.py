"""The words in a tensor's row: where its limit came from, and what is wrong with it."""

from collections.abc import Sequence
from enum import StrEnum

from parity.core.errors import shown


class Baseline(StrEnum):
    """What a limit is a multiple of."""

    ERROR = "(the reference's error against float64 + one rounding unit)"
    WORST_ERROR = "(the reference's worst error over perturbed reruns + one rounding unit)"
    USUAL_ERROR = "(the reference's error on the original inputs + one rounding unit)"
    FLOAT32_UNIT = "one float32 rounding unit, with both sides widened"
    FLOAT32_ERROR = "the reference's float32 error, with both sides widened"
    DERIVED_WEIGHTS = (
        "the effect of rounding the weights that were derived in 16 bits, with both sides widened"
    )
    WIDE_NOISE = "(the reference's float32 error + the rounding left in the widened candidate)"


LARGEST = "largest error"
QUANTISED_RMS = "RMS error: a little over a textbook quantiser's, plus rounding"
QUANTISED_LARGEST = f"{LARGEST}: a few times a textbook quantiser's, plus rounding"
SLOPE = "the fitted factor's distance from 1: rounding of a constant, plus chance"
REPEATABLE = (
    "the error that changed inputs bring back: a share of the reference's error, plus the rounding "
    "of constants and derived weights, plus chance"
)
WEIGHT_FACTOR = "the fitted factor on one weight: rounding of a constant, plus chance"
EXACT = "elements that differ, other than where rounding changes the reference's too"
SPECIAL_VALUES = "elements that are NaN, infinite or wrongly masked"
NOT_FINITE = "the reference is not finite"
TIED_SUM = "the rounding of its sum, which is the same however ties are broken"
TIED_VALUES = "the rounding of its sorted values, which are the same however ties are broken"
TIED_INDICES = "indices that no valid way of breaking ties gives"
ONLY_FINITE = "only finiteness is checked"
SAME_SHAPE = "both sides must give this tensor, in one shape"
SAME_DTYPE = "dtypes must match"
SAME_OPTIMIZER = "one optimiser, on one state and gradient"
MEAN_KL = "mean KL divergence per token"
TOP_TOKEN = "share of positions with another top token"


def rms_limit(multiple: float, baseline: Baseline) -> str:
    return f"RMS: {multiple:g} x {baseline}"


def largest_limit(multiple: float, baseline: Baseline) -> str:
    return f"{LARGEST}: {multiple:g} x {baseline}"


def bfloat16_limit(share: float, baseline: Baseline) -> str:
    return f"its casts to bfloat16 alone, {rms_limit(share, baseline)}"


def drift_limit(multiple: float, share: float) -> str:
    return (
        f"RMS: {multiple:g} x the reference's drift from training in float64 + "
        f"{share:.0%} of the distance trained"
    )


def fixed_limit(atol: float, rtol: float) -> str:
    return f"atol {atol:g} + rtol {rtol:g} x |reference|"


def snr_limit(decibels: float) -> str:
    return f"noise over signal at {decibels:g} dB"


# The rest follow a tensor's name, as in "logits is missing from the candidate".

MISSING = "is missing from the candidate"
NOT_WRITTEN = "is never updated, unlike in the reference"
REFERENCE_OVERFLOWS = "is NaN or infinite in the reference, which is the side at fault there"
CANDIDATE_NOT_FINITE = "is NaN or infinite in {:,} places where the reference is finite"
MASK_MISSING = "lacks the reference's mask value in {:,} places"
NEITHER_FINITE = "is NaN or infinite on both sides in {:,} places, which is not agreement"
ORACLE_NOT_FINITE = (
    "is NaN or infinite in {:,} places in the reference, even in float64, so there is nothing "
    "to compare the candidate with"
)
OTHER_SUM = "has a sum that no way of breaking the ties gives"
OTHER_VALUES = "has values that no way of breaking the ties gives"
OTHER_TIE = "is not the first of the tied values, as the reference's is"
UNTIED_INDEX = "holds an index that is none of the tied ones"
SAME_ROW = "5% of the row, or 8 times the reference's error there, on every one of the moved inputs"
WRONG_ROW = "is wrong in row {} on each of {} slightly different inputs, which no near tie explains"
REPEATS_INDEX = "repeats an index within a row"
ELEMENTS_DIFFER = "differs in {:,} of {:,} elements"
CAST_TO_BFLOAT16 = "depends on {} cast to bfloat16, which has 3 bits fewer than float16"
SCALED_WEIGHT = "is as if {} were {:.3g} times what it is in the reference"
OTHER_DTYPE = "is {} in the candidate and {} in the reference"


def missing_output(returned: Sequence[str]) -> str:
    return f"{MISSING}, which returns {', '.join(returned[:8]) or 'no tensor'}"


def other_text(reference: str, candidate: str | None) -> str:
    return f"is {shown(candidate)}, not {shown(reference)}"


def other_shape(reference: list[int], candidate: list[int]) -> str:
    text = f"has shape {candidate} in the candidate and {reference} in the reference"
    axes = [axis for axis, (a, b) in enumerate(zip(reference, candidate, strict=False)) if a != b]
    one_axis = len(reference) == len(candidate) and len(axes) == 1
    return f"{text}; only axis {axes[0]} differs" if one_axis else text


ACCEPTED_FINGERPRINT = "standard deviations of rounding from the accepted error's fingerprint"
ANOTHER_ERROR = "differs in another way than the one that was accepted"
ACCEPTED_ELSEWHERE = "differs, and that was accepted on other inputs only; accept it on these too"
ACCEPTED_RMS = "the accepted difference's relative RMS, with room for other inputs and for rounding"
ACCEPTED_MAX = (
    "the accepted difference's largest element, with room for other inputs and for rounding"
)
ACCEPTED_SYSTEMATIC = (
    "the part of the accepted difference that is not rounding, with room for other inputs"
)
