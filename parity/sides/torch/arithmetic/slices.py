"""Matrix products with one large operand, which is converted a slice at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from parity.judge.dtypes import float64_device
from parity.sides.torch.internals import untraced

# Elements in a slice. On a CPU it then stays in the cache; a GPU wants fewer launches.
_CPU_SLICE, _ACCELERATOR_SLICE = 2**19, 2**24


def _slices(matrix: Tensor, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with one and the same buffer of its shape, in the dtype of `like`."""
    elements = _CPU_SLICE if like.is_cpu else _ACCELERATOR_SLICE
    step = min(max(1, elements // matrix.shape[1]), len(matrix))
    buffer = like.new_empty(step, matrix.shape[1])
    for start in range(0, len(matrix), step):
        yield slice(start, start + step), buffer[: len(matrix) - start]


def _filled(buffer: Tensor, values: Tensor) -> Tensor:
    return buffer.copy_(values.to(float64_device(values.device)))


@untraced()
def times_transposed(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`, in the dtype of `x`."""
    result = x.new_empty(len(x), len(matrix))
    for rows, buffer in _slices(matrix, x):
        torch.mm(x, _filled(buffer, matrix[rows]).T, out=result[:, rows])
    return result


@untraced()
def times(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`, in the dtype of `x`."""
    result = x.new_zeros(len(x), matrix.shape[1])
    for rows, buffer in _slices(matrix, x):
        result.addmm_(x[:, rows], _filled(buffer, matrix[rows]))
    return result


@untraced()
def product_into(result: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`first @ second`, where it is the `result` that is large, and narrower than they are."""
    for rows, buffer in _slices(result, second):
        result[rows] = torch.mm(first[rows], second, out=buffer)
    return result
