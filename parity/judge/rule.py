"""The one place where limits are computed, with where each threshold came from.

`make bench-detection` measures what they catch and what they wrongly flag.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from parity.judge.dtypes import rounding_unit, smallest_step
from parity.judge.sample import Sample
from parity.judge.statistics import Gap
from parity.report.tensors import TensorRow
from parity.spec.tolerance import Budget, Closeness, Tolerance

# How many times the reference's own error the candidate's may be, in RMS and at its largest.
# Sound rewrites of an encoder block stayed under 3 and 4 in 16 bits, where a fault is often
# only a few times the rounding.
_16_BITS = Gap(4, 6)
# A float32 sum taken one term at a time has up to 10 times the error of a blocked one, and the
# mildest fault of precision, one float16 intermediate, has about 1000 times.
_32_BITS = Gap(12, 16)
# The largest allowance that PyTorch's own tests make for fused attention's gradients on NVIDIA
# GPUs (test_transformers.py, the query gradient). Not measured here.
_CUDA_GRADIENT = Gap(160, 160)
# In multiples of the reference's float32 error, which a constant rounded to float32 stays within.
_LOGIC = Gap(4, 6)
#: The smallest relative error that can fail the logic question.
LOGIC_LIMIT = _LOGIC.rms * rounding_unit(torch.float32)
#: Converts an allowance from the logic limit's multiples to those of float32 precision.
LOGIC_TO_FLOAT32 = _LOGIC.rms / _32_BITS.rms

#: Fused attention recomputes probabilities from a rounded log-sum-exp. Near one-hot, that gave
#: 17 times the plain backward's error in float32.
SHARP_SLACK = 4
#: The standard deviation of a row's scores from which attention counts as sharp: of 12 keys, the
#: top one then holds about half of the weight.
SHARP_SPREAD = 2.0

#: Float64 rounding, 1e-16, grown through a deep model. Below this share of the largest gradient,
#: a gradient is zero in exact arithmetic.
FLOAT64_NOISE = 1e-11
# The same where the oracle is only float32: a hundred or so of its rounding units.
_FLOAT32_NOISE = 1e-5

#: Adam turns rounding noise in a small gradient into a whole step, so sound final weights scatter
#: widely. Each step is judged exactly; these only catch a side that drifts away unseen.
DRIFT_MULTIPLE, DRIFT_SHARE = 16.0, 0.05


@dataclass(frozen=True)
class Limit:
    """The most error allowed: `multiples` of a `baseline`."""

    multiples: Gap
    baseline: Gap

    @property
    def rms(self) -> float:
        return self.multiples.rms * self.baseline.rms

    @property
    def largest(self) -> float:
        return self.multiples.largest * self.baseline.largest


@dataclass(frozen=True)
class Rule:
    """How a case's tensors are judged: automatically, by a fixed tolerance, or by a budget."""

    tolerance: Literal["auto"] | Tolerance | Budget = "auto"

    @property
    def is_automatic(self) -> bool:
        """Whether every tensor is compared with the oracle, the reference in float64."""
        return self.tolerance == "auto"

    @property
    def budget(self) -> Budget | None:
        return self.tolerance if isinstance(self.tolerance, Budget) else None

    def closeness(self, sample: Sample) -> Closeness | None:
        """The `rtol` and `atol` that the user stated for this tensor, if any."""
        fixed = isinstance(self.tolerance, Tolerance) and self.tolerance
        return fixed.for_tensor(sample.name, sample.kind) if fixed else None

    def unused_patterns(self, rows: Iterable[TensorRow]) -> list[str]:
        """The patterns of a fixed tolerance that applied to none of these rows."""
        if not isinstance(self.tolerance, Tolerance):
            return []
        used = {self.tolerance.pattern_for(row.name, row.kind) for row in rows}
        return [pattern for pattern in self.tolerance.tensors if pattern not in used]

    @staticmethod
    def precision_limit(
        size: Gap,
        reference_error: Gap,
        dtype: torch.dtype,
        device: torch.device,
        *,
        gradient: bool = False,
        score_spread: float = 0.0,
    ) -> Limit:
        """On the error against the oracle of a tensor of this `size`, computed in `dtype`."""
        multiples = _CUDA_GRADIENT if gradient and device.type == "cuda" else _32_BITS
        multiples = _16_BITS if dtype.itemsize <= 2 else multiples
        rounding = size * rounding_unit(dtype) + Gap(smallest_step(dtype), smallest_step(dtype))
        slack = SHARP_SLACK if score_spread >= SHARP_SPREAD else 1
        return Limit(multiples * slack, reference_error + rounding)

    @staticmethod
    def logic_limit(
        size: Gap, largest_gradient: float, allowance: Gap, *, partly_float32: bool = False
    ) -> Limit:
        """On the gap between the two sides in float64."""
        noise = typical_size(FLOAT64_NOISE * largest_gradient)
        baseline = size * rounding_unit(torch.float32) + noise + allowance
        return Limit(_32_BITS if partly_float32 else _LOGIC, baseline)

    @staticmethod
    def drift_limit(size: Gap, reference_drift: Gap, distance: float, dtype: torch.dtype) -> float:
        """On the RMS error of what a side reaches by training on its own over a `distance`."""
        rounding = rounding_unit(dtype) * size.rms
        return DRIFT_MULTIPLE * (reference_drift.rms + rounding) + DRIFT_SHARE * distance

    @staticmethod
    def snr_limit(decibels: float) -> float:
        """On the RMS of the difference over that of the signal."""
        return float(10 ** (-max(min(decibels, 1000), -1000) / 20))


def typical_size(rms: float) -> Gap:
    # The largest of a few hundred normal values is about three times their RMS.
    return Gap(rms, 3 * rms)


def is_zero_gradient(rms: float, largest_gradient: float, oracle_dtype: torch.dtype) -> bool:
    """Whether the oracle's gradient is zero in exact arithmetic, like an attention key bias's."""
    noise = FLOAT64_NOISE if oracle_dtype == torch.float64 else _FLOAT32_NOISE
    return rms <= noise * largest_gradient
