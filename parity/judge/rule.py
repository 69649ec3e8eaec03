"""How each limit is computed. Its numbers are in `thresholds.py`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from parity.judge.dtypes import rounding_unit, smallest_step
from parity.judge.sample import Sample
from parity.judge.statistics import Distance, Limit
from parity.judge.thresholds import (
    ACCEPTED_GROWTH,
    DRIFT_MULTIPLE,
    DRIFT_SHARE,
    FLOAT32_NOISE,
    FLOAT64_NOISE,
    LONE_NUMBER_UNITS,
    MERGE_UNITS,
    PRECISION_MULTIPLES,
    REPEATABLE_SHARE,
    REPEATABLE_SHARE_32,
    RESULT_UNITS,
    WEIGHT_FACTOR_SIGMAS,
)
from parity.report.tensors import TensorRow
from parity.spec.tolerance import Budget, Closeness, Tolerance

#: The smallest relative error that can fail the logic question.
LOGIC_LIMIT = PRECISION_MULTIPLES.rms * rounding_unit(torch.float32)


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
    def precision_limit(size: Distance, reference_error: Distance, dtype: torch.dtype) -> Limit:
        """On the error against the oracle of a tensor of this `size`, computed in `dtype`."""
        rounding = size * rounding_unit(dtype) + Distance(
            smallest_step(dtype), smallest_step(dtype)
        )
        return Limit(PRECISION_MULTIPLES, reference_error + rounding)

    @staticmethod
    def logic_limit(
        size: Distance, largest_gradient: float, allowance: Distance, oracle_dtype: torch.dtype
    ) -> Limit:
        """On the gap between the oracle and the widened candidate."""
        noise = typical_size(_gradient_noise(oracle_dtype) * largest_gradient)
        return Limit(PRECISION_MULTIPLES, size * rounding_unit(torch.float32) + noise + allowance)

    @staticmethod
    def repeatable_limit(
        size: float, count: int, reference_error: float, explained: float, dtype: torch.dtype
    ) -> float:
        """On the RMS of the part of the error that changed inputs bring back. `explained` is that
        of the rounding which repeats in sound code: a constant's, a table's, a folded weight's."""
        rounding = size * rounding_unit(dtype) * (
            RESULT_UNITS + LONE_NUMBER_UNITS / math.sqrt(count)
        ) + smallest_step(dtype)
        share = REPEATABLE_SHARE if dtype.itemsize <= 2 else REPEATABLE_SHARE_32
        return math.hypot(share * max(reference_error, rounding), explained)

    @staticmethod
    def accepted_limit(accepted: Distance, rounding: Distance) -> Distance:
        """On the error of a tensor with an `accepted` difference. `rounding` is the usual limit."""
        return Distance(
            math.hypot(ACCEPTED_GROWTH.rms * accepted.rms, rounding.rms),
            math.hypot(ACCEPTED_GROWTH.largest * accepted.largest, rounding.largest),
        )

    @staticmethod
    def weight_factor_limit(share: float, standard_error: float, dtype: torch.dtype) -> float:
        """On a fitted factor's distance from 1, for a matrix with this `share` of an output."""
        unit = rounding_unit(dtype)
        # An adapter near the size of the base weight's rounding is partly lost, and soundly so.
        lost = (unit / share / 2) ** 2 if share else math.inf
        return MERGE_UNITS * unit + lost + WEIGHT_FACTOR_SIGMAS * standard_error

    @staticmethod
    def drift_limit(
        size: Distance, reference_drift: Distance, distance: float, dtype: torch.dtype
    ) -> float:
        """On the RMS error of what a side reaches by training on its own over a `distance`."""
        rounding = rounding_unit(dtype) * size.rms
        return DRIFT_MULTIPLE * (reference_drift.rms + rounding) + DRIFT_SHARE * distance

    @staticmethod
    def optimizer_noise(size: Distance, decay: float) -> Distance:
        """What a sound kernel costs by taking a `decay` such as 0.999 as a float32: the rest,
        0.001, is then off by a thousand roundings."""
        return size * (rounding_unit(torch.float32) / (1 - decay))

    @staticmethod
    def setting_limit(standard_error: float) -> float:
        """On how far a fitted setting is from the reference's, as a share of that. Six standard
        errors of 32 prompts occur once in a million; settings in use differ tenfold."""
        return max(6 * standard_error, 0.5)

    @staticmethod
    def snr_limit(decibels: float) -> float:
        """On the RMS of the difference over that of the signal."""
        return float(10 ** (-max(min(decibels, 1000), -1000) / 20))


def typical_size(rms: float) -> Distance:
    # The largest of a few hundred normal values is about three times their RMS.
    return Distance(rms, 3 * rms)


def is_zero_gradient(rms: float, largest_gradient: float, oracle_dtype: torch.dtype) -> bool:
    """Whether the oracle's gradient is zero in exact arithmetic, like an attention key bias's."""
    return rms <= _gradient_noise(oracle_dtype) * largest_gradient


def _gradient_noise(oracle_dtype: torch.dtype) -> float:
    return FLOAT64_NOISE if oracle_dtype == torch.float64 else FLOAT32_NOISE
