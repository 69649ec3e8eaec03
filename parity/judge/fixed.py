"""An explicit `rtol` and `atol`: the rule of `torch.testing.assert_close`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from parity.judge.dtypes import dtype_name
from parity.judge.sample import ErrorAndLimit, Sample
from parity.judge.statistics import Distance, Measured, blocks_of, index_of_greatest
from parity.report import wording
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.spec.tolerance import Closeness

# Below this share of the limit, no rounding in 32 bits or more could make torch's own test fail.
_CLEAR = 0.999
# A sum of squares outside these bounds may have lost terms to float32's range.
_SAFE_SUMS = 1e-25, 1e35


def judge_fixed(sample: Sample, closeness: Closeness) -> TensorRow:
    reference, candidate = sample.reference, sample.candidate
    origin = wording.fixed_limit(closeness.atol, closeness.rtol)
    if reference.dtype != candidate.dtype:
        message = wording.OTHER_DTYPE.format(
            dtype_name(candidate.dtype), dtype_name(reference.dtype)
        )
        return sample.row(ErrorAndLimit("structure", math.inf, 0, wording.SAME_DTYPE, message))
    if not reference.numel():
        return sample.row(ErrorAndLimit("tolerance", 0, closeness.atol, origin))
    if measured := _clear_pass(sample, closeness):
        worst = sample.element(measured.where)
        allowed = closeness.atol + closeness.rtol * abs(worst.reference)
        error = abs(worst.candidate - worst.reference)
        return sample.row(ErrorAndLimit("tolerance", error, allowed, origin), measured)
    return _by_torch(sample, closeness, origin)


def _allowed(reference: Tensor, closeness: Closeness) -> Tensor:
    return reference.abs().mul_(closeness.rtol).add_(closeness.atol)


def _clear_pass(sample: Sample, closeness: Closeness) -> Measured | None:
    """One chunked pass, much faster than torch's test. None if that has to decide.
    `where` is the element closest to its limit."""
    if sample.reference.dtype not in (torch.float32, torch.float64):
        return None
    tensors = [sample.reference.detach(), sample.candidate.detach()]
    blocks = blocks_of(tensors if sample.real is None else [*tensors, sample.real])
    summaries = []
    for block in blocks:
        reference, error = _kept(block)
        squares = reference.dot(reference), error.dot(error), error.amax()
        summaries.append(torch.stack([*squares, _excess(reference, error, closeness).amax()]))
    table = torch.stack(summaries).cpu().double()
    (size, error_size, _, _), (_, _, largest, excess) = (
        table.sum(0).tolist(),
        table.amax(0).tolist(),
    )
    sums = (size, error_size) if largest else (size,)
    if not (excess < _CLEAR and all(_SAFE_SUMS[0] < each < _SAFE_SUMS[1] for each in sums)):
        return None
    worst = int(table[:, 3].argmax())
    where = sum(block[0].numel() for block in blocks[:worst])
    where += index_of_greatest(_excess(*_kept(blocks[worst]), closeness))
    count = sample.reference.numel() if sample.real is None else int(sample.real.count_nonzero())
    between = Distance(math.sqrt(error_size / count), largest)
    return Measured(count, Distance(math.sqrt(size / count)), 0.0, (between,), between, where)


def _kept(block: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The reference and the error, flat, and zero at padding."""
    reference, error = block[0], (block[1] - block[0]).abs_()
    if len(block) > 2:
        reference, error = reference.where(block[2], 0), error.where(block[2], 0)
    return reference.reshape(-1), error.reshape(-1)


def _excess(reference: Tensor, error: Tensor, closeness: Closeness) -> Tensor:
    # A NaN here is 0 / 0. Any other shows in the sums of squares.
    return torch.div(error, _allowed(reference, closeness)).nan_to_num_(0, math.inf)


def _by_torch(sample: Sample, closeness: Closeness, origin: str) -> TensorRow:
    """torch's own test decides, in the tensors' dtype, so that we never disagree with it."""
    reference, candidate = sample.reference, sample.candidate
    close = torch.isclose(candidate, reference, rtol=closeness.rtol, atol=closeness.atol)
    wide = torch.float64 if reference.dtype == torch.float64 else torch.float32
    error = (candidate.to(wide) - reference.to(wide)).abs_().masked_fill_(candidate == reference, 0)
    allowed = _allowed(reference.to(wide), closeness)
    excess = (error / allowed).nan_to_num_(math.inf, math.inf).masked_fill_(error == 0, 0)
    if sample.real is not None:
        close |= ~sample.real
        excess.masked_fill_(~sample.real, 0)
    passed = bool(close.all())
    at = index_of_greatest(excess if passed else excess.masked_fill_(close, -1))
    found = ErrorAndLimit(
        "tolerance", float(error.flatten()[at]), float(allowed.flatten()[at]), origin
    )
    row = sample.row(found, verdict=Verdict.PASS if passed else Verdict.FAIL)
    return row.model_copy(update={"worst": sample.element(at)})


def deciding_elements(sample: Sample, closeness: Closeness) -> Sample:
    """Of a passing sample, the element that fails first if the candidate is scaled up, and the one
    that fails first if it is zero. The rule is element-wise, so these two stand for the whole."""
    wide = torch.float64 if sample.reference.dtype == torch.float64 else torch.float32
    reference, candidate = sample.reference.to(wide), sample.candidate.to(wide)
    allowed = _allowed(reference, closeness)
    room = allowed - (candidate - reference) * candidate.sign()
    chosen = []
    for need in (candidate.abs().div_(room), reference.abs().div_(allowed)):
        need.nan_to_num_(0)
        chosen.append(
            index_of_greatest(need if sample.real is None else need.where(sample.real, 0))
        )
    reference, candidate = (
        tensor.take(torch.tensor(chosen, device=tensor.device))
        for tensor in (sample.reference, sample.candidate)
    )
    return replace(sample, reference=reference, candidate=candidate, real=None, axes=None)
