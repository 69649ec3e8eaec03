"""All that the judge needs to know about three tensors, in one pass over them.

Work is done in float64 on the tensors' own device, a chunk at a time, so that extra memory stays
at a few megabytes whatever their size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from parity.execution.devices import float64_device

# The fastest measured on a CPU, where the buffers stay in cache; a GPU wants fewer launches.
_CHUNK = {"cpu": 2**17}
_ACCELERATOR_CHUNK = 2**21


@dataclass(frozen=True)
class Gap:
    """How far one tensor is from another. Of a tensor from zero, its size."""

    rms: float = 0.0
    largest: float = 0.0
    #: The part of the difference that follows the signal: 0.01 for a factor of 1.01.
    slope: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.rms) and math.isfinite(self.largest)

    def __add__(self, other: "Gap") -> "Gap":
        return Gap(
            self.rms + other.rms, self.largest + other.largest, abs(self.slope) + abs(other.slope)
        )

    def __mul__(self, factor: float) -> "Gap":
        return Gap(self.rms * factor, self.largest * factor, self.slope * factor)

    def __or__(self, other: "Gap") -> "Gap":
        """The greater of the two, statistic by statistic."""
        slope = max(abs(self.slope), abs(other.slope))
        return Gap(max(self.rms, other.rms), max(self.largest, other.largest), slope)


@dataclass(frozen=True)
class Measured:
    count: int
    #: Of the truth.
    size: Gap
    lowest: float
    #: Of each tensor from the truth.
    gaps: tuple[Gap, ...]
    #: Of the first tensor from the second or, if it is alone, from the truth.
    between: Gap
    #: The flat index at which `between` is largest.
    where: int


def _blocks(tensors: Sequence[Tensor], size: int) -> Iterator[Sequence[Tensor]]:
    """Matching pieces of at most `size` elements, in order, with no copy of a strided tensor."""
    if tensors[0].numel() <= size:
        yield tensors
    elif all(tensor.is_contiguous() for tensor in tensors):
        yield from zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True)
    elif (rows := size // tensors[0][0].numel()) >= 1:
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from _blocks(row, size)


def measure(
    truth: Tensor, *others: Tensor, keep: Tensor | None = None, locate: bool = True
) -> Measured:
    """Compare one or two tensors with `truth`, over the elements in `keep`."""
    count = truth.numel() if keep is None else int(keep.count_nonzero())
    if count == 0:
        return Measured(0, Gap(), 0.0, (Gap(),) * len(others), Gap(), 0)
    device = float64_device(truth.device)
    size = _CHUNK.get(device.type, _ACCELERATOR_CHUNK)
    # Rows: the truth, each tensor's difference from it, and the difference of the two.
    rows = (1, 2, 4)[len(others)]
    buffer = torch.empty(rows, min(size, truth.numel()), dtype=torch.float64, device=device)
    tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in (truth, *others)]
    blocks = list(_blocks(tensors if keep is None else [*tensors, keep], size))
    summaries = []
    for block in blocks:
        work = _differences(buffer, block, len(others))
        summaries.append(torch.cat([work @ work.T, work.amin(1, True), work.amax(1, True)], 1))
    # For each block and row: its products with the rows, its least and its greatest element.
    table = (torch.stack(summaries) if blocks[1:] else summaries[0][None]).cpu().numpy()
    with numpy.errstate(all="ignore"):
        products, peaks = table[:, :, :rows].sum(0).tolist(), abs(table[:, :, rows:]).max(2)
    found = [
        Gap(
            math.sqrt(own[row] / count),
            peak,
            own[0] / products[0][0] if row and products[0][0] else 0.0,
        )
        for row, (own, peak) in enumerate(zip(products, peaks.max(0).tolist(), strict=True))
    ]
    where = 0
    if locate:
        worst = int(peaks[:, -1].argmax())
        work = _differences(buffer, blocks[worst], len(others)) if blocks[1:] else work
        where = sum(block[0].numel() for block in blocks[:worst]) + int(work[-1].abs().argmax())
    lowest = float(table[:, 0, rows].min())
    return Measured(count, found[0], lowest, tuple(found[1 : len(others) + 1]), found[-1], where)


def _differences(buffer: Tensor, block: Sequence[Tensor], others: int) -> Tensor:
    length = block[0].numel()
    work = buffer if length == buffer.shape[1] else buffer[:, :length]
    rows = work.view(-1, *block[0].shape).unbind()
    for row, tensor in zip(rows, block[: others + 1], strict=False):
        row.copy_(tensor.cpu() if tensor.is_mps else tensor)
    if others == 2:
        torch.sub(rows[1], rows[2], out=rows[3])
    for row in rows[1 : others + 1]:
        row.sub_(rows[0])
    if len(block) > others + 1:
        work.masked_fill_(~block[-1].reshape(-1).to(work.device), 0)
    return work


def gap(values: Tensor, truth: Tensor, keep: Tensor | None = None) -> Gap:
    return measure(truth, values, keep=keep, locate=False).between


def size_of(tensor: Tensor) -> float:
    """RMS, over the finite elements."""
    if not tensor.numel():
        return 0.0
    wide = tensor if tensor.element_size() > 2 else tensor.float()
    norm = float(torch.linalg.vector_norm(wide))
    if math.isfinite(norm):
        return norm / math.sqrt(tensor.numel())
    return measure(tensor, keep=tensor.isfinite()).size.rms


def ratio(error: float, limit: float) -> float:
    """Error divided by limit, where no error is within any limit and NaN is within none."""
    if error == 0:
        return 0.0
    return error / limit if limit > 0 and not math.isnan(error / limit) else math.inf
