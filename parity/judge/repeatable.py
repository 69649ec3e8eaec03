"""The repeatable part of an error, which shows a fault that is smaller than the rounding noise.

Run on slightly different inputs, rounding errors are unrelated and a fault's are alike. So the
inner product of two runs' errors estimates the squared size of the fault alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit
from parity.judge.thresholds import (
    REFERENCE_REPEATS_MULTIPLE,
    REPEATS_BY_CHANCE,
    ROW_CAP,
    WRONG_ROW_MULTIPLE,
    WRONG_ROW_SHARE,
)
from parity.report import wording

# A sketch this long keeps inner products to about 1% of the product of the norms.
_SKETCH = 8191


@dataclass(frozen=True)
class Draws:
    """One tensor's errors against the oracle over several runs, each as an `error_sketch`."""

    #: The RMS of the oracle, and how many of its elements are compared.
    size: float
    count: int
    candidate: list[Tensor]
    reference: list[Tensor]
    #: The norm of each row: of the oracle, and of both sides' errors in each run. Not of weights.
    row_sizes: Tensor | None = None
    candidate_rows: list[Tensor] = field(default_factory=list)
    reference_rows: list[Tensor] = field(default_factory=list)


def error_of(values: Tensor, oracle: Tensor, keep: Tensor | None, scale: Tensor | None) -> Tensor:
    """In float32, with outliers scaled down, and zero where nothing is compared."""
    error = (values.to(oracle) - oracle).float().nan_to_num_(0, 0, 0)
    error = error if scale is None else error.mul_(scale)
    return error if keep is None else error.masked_fill_(~keep, 0)


def error_sketch(error: Tensor, count: int, *, by_row: bool) -> Tensor:
    """A short vector with the error's mean square as its squared norm. With `by_row`, the few rows
    in which a discrete choice flipped count no more than a few others."""
    if by_row and error.ndim > 1:
        norms = torch.linalg.vector_norm(error, dim=-1, keepdim=True)
        cap = ROW_CAP * norms[norms > 0].median()
        error = error * (cap / norms).nan_to_num(1).clamp(max=1)
    flat = error.flatten()
    if len(flat) > _SKETCH:
        padded = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH)
        signs, flat = _signs(flat.device), flat.new_zeros(_SKETCH)
        for number, block in enumerate(padded.split(len(signs))):
            flat += (block * signs[: len(block)]).sum(0) * signs[number % len(signs)]
    return flat.cpu().double() / math.sqrt(count)


@lru_cache
def _signs(device: torch.device) -> Tensor:
    source = torch.Generator().manual_seed(0)
    drawn = torch.randint(2, (127, _SKETCH), generator=source, device="cpu")
    return (2 * drawn - 1).to(device, torch.float32)


def _mean_product(errors: Tensor) -> tuple[float, float]:
    """Of different runs' errors: the mean inner product, and how far chance could move it."""
    runs = len(errors)
    different = ~torch.eye(runs, dtype=torch.bool, device="cpu")
    noise = errors - errors.mean(0)
    scatter = float((noise @ noise.T)[different].std()) if runs > 2 else 0.0
    return float((errors @ errors.T)[different].mean()), REPEATS_BY_CHANCE * scatter / runs


def repeatable_size(errors: Sequence[Tensor]) -> float:
    return math.sqrt(max(_mean_product(torch.stack(list(errors)))[0], 0))


def row_norms(error: Tensor) -> Tensor:
    return error.square().sum(-1).sqrt().flatten().cpu()


def ask_same_row(draws: Draws) -> ErrorAndLimit:
    """A near tie flips in one run and not in the next, so it excuses no row that stays wrong."""
    if draws.row_sizes is None or not draws.row_sizes.any():
        return ErrorAndLimit("repeatable", 0, 0, wording.SAME_ROW)
    least = torch.stack(draws.candidate_rows).amin(0)
    usual, sizes = torch.stack(draws.reference_rows).median(0).values, draws.row_sizes
    limits = torch.maximum(
        WRONG_ROW_SHARE * sizes.clamp(min=float(sizes[sizes > 0].median())),
        WRONG_ROW_MULTIPLE * usual.clamp(min=float(usual[sizes > 0].median())),
    )
    row = int((least / limits).argmax())
    failure = wording.WRONG_ROW.format(row, len(draws.candidate_rows))
    return ErrorAndLimit(
        "repeatable", float(least[row]), float(limits[row]), wording.SAME_ROW, failure
    )


def ask_repeatable(
    draws: Draws, stored_rounding: float, dtype: torch.dtype, *, allow_for_chance: bool = True
) -> ErrorAndLimit:
    """After one run, all of the error is taken to repeat."""
    candidate, reference = torch.stack(draws.candidate), torch.stack(draws.reference)
    error, chance, explained = float(candidate[0].norm()), 0.0, stored_rounding
    if len(candidate) > 1:
        squared, chance = _mean_product(candidate)
        error = math.sqrt(max(squared, 0))
        explained = math.hypot(
            explained, REFERENCE_REPEATS_MULTIPLE * repeatable_size(draws.reference)
        )
    usual = float(reference.norm(dim=1).median())
    limit = Rule.repeatable_limit(draws.size, draws.count, usual, explained, dtype)
    limit = math.sqrt(limit**2 + chance * allow_for_chance)
    return ErrorAndLimit("repeatable", error, limit, wording.REPEATABLE)
