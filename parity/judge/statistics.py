"""All that the judge needs to know about three tensors, in one pass over them.

Work is done in float64 on the tensors' own device, a chunk at a time, so that extra memory stays
at a few megabytes whatever their size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from parity.judge.dtypes import float64_device

# The fastest measured on a CPU, where the buffers stay in cache; a GPU wants fewer launches.
_CHUNK = {"cpu": 2**18}
_ACCELERATOR_CHUNK = 2**21
# Up to this many elements, a call costs more than its arithmetic, and NumPy's calls are cheaper.
_SMALL = 2**13


@dataclass(frozen=True)
class Distance:
    """How far one tensor is from another. Of a tensor from zero, its size."""

    rms: float = 0.0
    largest: float = 0.0
    #: The part of the difference that follows the signal: 0.01 for a factor of 1.01.
    slope: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.rms) and math.isfinite(self.largest)

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.rms + other.rms, self.largest + other.largest, abs(self.slope) + abs(other.slope)
        )

    def __mul__(self, factor: float) -> "Distance":
        return Distance(self.rms * factor, self.largest * factor, self.slope * factor)

    def __or__(self, other: "Distance") -> "Distance":
        """The greater of the two, statistic by statistic."""
        slope = max(abs(self.slope), abs(other.slope))
        return Distance(max(self.rms, other.rms), max(self.largest, other.largest), slope)


@dataclass(frozen=True)
class Limit:
    """The most error allowed: `multiples` of a `baseline`."""

    multiples: Distance
    baseline: Distance

    @property
    def rms(self) -> float:
        return self.multiples.rms * self.baseline.rms

    @property
    def largest(self) -> float:
        return self.multiples.largest * self.baseline.largest


@dataclass(frozen=True)
class Measured:
    count: int
    #: Of the oracle.
    size: Distance
    lowest: float
    #: Of each tensor from the oracle.
    gaps: tuple[Distance, ...]
    #: Of the first tensor from the second or, if it is alone, from the oracle.
    between: Distance
    #: The flat index at which `between` is largest.
    where: int


def blocks_of(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """Matching pieces of a size that suits their device, in order. None is a copy."""
    return list(_blocks(tensors, _CHUNK.get(tensors[0].device.type, _ACCELERATOR_CHUNK)))


def _blocks(tensors: Sequence[Tensor], size: int) -> Iterator[Sequence[Tensor]]:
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
    oracle: Tensor, *others: Tensor, keep: Tensor | None = None, locate: bool = True
) -> Measured:
    """Compare one or two tensors with `oracle`, over the elements in `keep`."""
    count = oracle.numel() if keep is None else int(keep.count_nonzero())
    if count == 0:
        return Measured(0, Distance(), 0.0, (Distance(),) * len(others), Distance(), 0)
    tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in (oracle, *others)]
    blocks = blocks_of(tensors if keep is None else [*tensors, keep])
    # Rows: the oracle, each tensor's difference from it, and the difference of the two.
    shape = (1, 2, 4)[len(others)], max(block[0].numel() for block in blocks)
    buffer = torch.empty(shape, dtype=torch.float64, device=float64_device(oracle.device))
    worst = 0
    if len(blocks) == 1:
        table = _summary(work := _differences(buffer, blocks[0], len(others)))
    else:
        summaries = [_summaries(_differences(buffer, block, len(others))) for block in blocks]
        table, worst = _combined(torch.stack(summaries).cpu().numpy())
        work = _differences(buffer, blocks[worst], len(others)) if locate else buffer
    squares, products, least, greatest = table
    found = [
        Distance(
            math.sqrt(squares[row] / count),
            max(abs(least[row]), abs(greatest[row])),
            products[row] / squares[0] if row and squares[0] else 0.0,
        )
        for row in range(shape[0])
    ]
    where = 0
    if locate:
        where = sum(block[0].numel() for block in blocks[:worst]) + index_of_greatest(
            work[-1].abs()
        )
    return Measured(count, found[0], least[0], tuple(found[1 : len(others) + 1]), found[-1], where)


def index_of_greatest(values: Tensor) -> int:
    """The first, with NaN as the greatest. On a CPU, NumPy finds it ten times as fast as torch."""
    return int(values.numpy().argmax() if values.is_cpu else values.argmax())


def _summaries(work: Tensor) -> Tensor:
    """Of each row: the sum of squares, the product with the first, the least and the greatest."""
    squares = torch.stack([row.dot(row) for row in work.unbind()])
    return torch.stack([squares, work.mv(work[0]), work.amin(1), work.amax(1)])


def _summary(work: Tensor) -> list[list[float]]:
    if not work.is_cpu or work.shape[1] > _SMALL:
        return _summaries(work).tolist()
    rows = work.numpy()
    sums = numpy.einsum("ij,ij->i", rows, rows), numpy.einsum("ij,j->i", rows, rows[0])
    return [each.tolist() for each in (*sums, rows.min(1), rows.max(1))]


def _combined(tables: Any) -> tuple[list[list[float]], int]:
    """One summary from those of the blocks, and the block in which the last row peaks."""
    with numpy.errstate(all="ignore"):
        whole = [*tables[:, :2].sum(0), tables[:, 2].min(0), tables[:, 3].max(0)]
        return [each.tolist() for each in whole], int(abs(tables[:, 2:, -1]).max(1).argmax())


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


def distance(values: Tensor, oracle: Tensor, keep: Tensor | None = None) -> Distance:
    return measure(oracle, values, keep=keep, locate=False).between


def size_of(tensor: Tensor) -> float:
    """RMS, over the finite elements."""
    if not tensor.numel():
        return 0.0
    wide = tensor if tensor.element_size() > 2 else tensor.float()
    norm = float(torch.linalg.vector_norm(wide.detach()))
    if math.isfinite(norm):
        return norm / math.sqrt(tensor.numel())
    return measure(tensor, keep=tensor.isfinite()).size.rms


def ratio(error: float, limit: float) -> float:
    """Error divided by limit, where no error is within any limit and NaN is within none."""
    if error == 0:
        return 0.0
    return error / limit if limit > 0 and not math.isnan(error / limit) else math.inf


def identical(first: Tensor, second: Tensor) -> bool:
    """Equal in every element, NaN included."""
    if first.shape != second.shape or first.layout != torch.strided:
        return first.shape == second.shape
    first, second = first.detach(), second.detach().to(first.device)
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )
