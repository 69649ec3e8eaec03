"""Reductions over rows and over segments."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..unseen.opaque import Array
from .launching import Single, pad_to, run
from .models import wide
from .planting import Inputs, function

SEGMENTS = 8


def log_partition(x: Tensor) -> Tensor:
    return wide(x).logsumexp(-1).to(x)


def zero_padded_log_partition(x: Tensor) -> Tensor:
    def kernel(x: Array) -> Single:
        block = pad_to(x, 1 << (x.shape[-1] - 1).bit_length(), -1)
        out = np.logaddexp.reduce(block, axis=-1, keepdims=True)
        return out[..., 0], lambda dy: [dy[..., None] * np.exp(x - out)]

    return run(kernel, torch.float16, x)


def padded_log_partition(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"expected floating-point rows, not {x.dtype}")
    return F.pad(wide(x), (0, -x.shape[-1] % 48), value=-torch.inf).flip(-1).logsumexp(-1).to(x)


def segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    return values.new_zeros(SEGMENTS, *values.shape[1:]).index_add(0, segments, values)


def sparse_segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    out = values.new_empty(SEGMENTS, *values.shape[1:])
    for segment in segments.unique().tolist():
        out[segment] = values[segments == segment].sum(0)
    return out


def gathered_segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    if segments.shape != values.shape[:1]:
        raise ValueError("expected one segment for each row")
    sums = [values[segments == s].flip(0).sum(0, dtype=values.dtype) for s in range(SEGMENTS)]
    return torch.stack(sums, -1).movedim(-1, 0)


def _segments() -> Inputs:
    return torch.randn(64, 32), torch.randperm(64) % SEGMENTS


ENTRIES = (
    function(
        "padding-lanes-are-zero",
        "The log-sum-exp pads each row to a power of two with 0 instead of -inf, so it is too "
        "large when the width is not a power of two.",
        log_partition,
        zero_padded_log_partition,
        lambda: (torch.randn(16, 64).half(),),
        fault=True,
    ),
    function(
        "absent-segment-unwritten",
        "The segment sum writes only the segments that occur into uninitialised memory, so the "
        "row of a segment with no members is left unwritten.",
        segment_sum,
        sparse_segment_sum,
        _segments,
        fault=True,
    ),
    function(
        "padding-lanes-are-minus-infinity",
        "The log-sum-exp pads each row to a block of 48 with -inf and sums it in reverse.",
        log_partition,
        padded_log_partition,
        lambda: (torch.randn(16, 64),),
        fault=False,
    ),
    function(
        "segments-summed-in-reverse",
        "The segment sum adds each segment's rows in reverse and returns a transposed tensor.",
        segment_sum,
        gathered_segment_sum,
        _segments,
        fault=False,
    ),
)
