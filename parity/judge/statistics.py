"""All that the judge needs to know about three tensors, in one pass over them.

Work is done in float64 on the tensors' own device, a chunk at a time, so that extra memory stays
at a few megabytes whatever their size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


@torch.no_grad()
def measure(truth: Tensor, *others: Tensor, keep: Tensor | None = None) -> Measured:
    """Compare one or two tensors with `truth`, over the elements in `keep`."""
    count = truth.numel() if keep is None else int(keep.count_nonzero())
    if count == 0:
        return Measured(0, Gap(), 0.0, (Gap(),) * len(others), Gap(), 0)
    device = float64_device(truth.device)
    size = _CHUNK.get(device.type, _ACCELERATOR_CHUNK)
    # Rows: the truth, each tensor's difference from it, and the difference of the two.
    rows = (1, 2, 4)[len(others)]
    buffer = torch.empty(rows, min(size, truth.numel()), dtype=torch.float64, device=device)
    blocks = list(_blocks([truth, *others, *([] if keep is None else [keep])], size))
    products, lows, highs = [], [], []
    for block in blocks:
        work = _differences(buffer, block, len(others))
        products.append(work @ work.T)
        lows.append(work.amin(1))
        highs.append(work.amax(1))
    product = torch.stack(products).sum(0).tolist()
    low, high = torch.stack(lows), torch.stack(highs)
    peak, peak_block = (part.tolist() for part in torch.maximum(-low, high).max(0))
    found = [
        Gap(
            math.sqrt(product[row][row] / count),
            abs(peak[row]),
            product[row][0] / product[0][0] if row and product[0][0] else 0.0,
        )
        for row in range(rows)
    ]
    if len(blocks) > 1:
        work = _differences(buffer, blocks[peak_block[-1]], len(others))
    where = sum(block[0].numel() for block in blocks[: peak_block[-1]])
    return Measured(
        count=count,
        size=found[0],
        lowest=float(low[:, 0].min()),
        gaps=tuple(found[1 : len(others) + 1]),
        between=found[-1],
        where=where + int(work[-1].abs().argmax()),
    )


def _differences(buffer: Tensor, block: Sequence[Tensor], others: int) -> Tensor:
    work = buffer[:, : block[0].numel()]
    for row, tensor in zip(work, block[: others + 1], strict=False):
        row.view(tensor.shape).copy_(tensor.cpu() if tensor.device.type == "mps" else tensor)
    if others == 2:
        torch.sub(work[1], work[2], out=work[3])
    work[1 : others + 1] -= work[0]
    if len(block) > others + 1:
        work.masked_fill_(~block[-1].reshape(-1).to(work.device), 0)
    return work


def gap(values: Tensor, truth: Tensor, keep: Tensor | None = None) -> Gap:
    return measure(truth, values, keep=keep).between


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
