"""Sketches: copies of tensors, of at most 256 kB, that keep the distances between them."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from parity.judge.dtypes import float64_device
from parity.judge.masks import mask_fill
from parity.judge.statistics import Distance
from parity.judge.thresholds import MASKED
from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.torch.internals import without_dispatch

# 256 kB in float64. Smaller tensors are kept whole, which lets their error's pattern be read.
_ELEMENTS = 2**15
# Directions kept of an axis. With 8, a fault in one row is measured to within a factor of two.
_DIRECTIONS = 8


@dataclass(frozen=True)
class Sketch:
    shape: torch.Size
    #: In float64, zero at padding, with trailing axes projected on a few random directions if the
    #: tensor is large. Unlike a sample, a projection misses no element, and it is linear.
    values: Tensor
    non_finite: int = 0
    floating: bool = True

    @property
    def whole(self) -> bool:
        return self.values.shape == self.shape

    @cached_property
    def size(self) -> Distance:
        return _size(self.values)

    def distance(self, other: "Sketch | None") -> Distance:
        """An absent tensor, such as a gradient that never came, counts as zero."""
        if other is None:
            return self.size
        if other.shape != self.shape or other.non_finite > self.non_finite:
            return Distance(math.inf, math.inf)
        return _size(other.values.to(self.values.device) - self.values)


def _size(values: Tensor) -> Distance:
    if not values.numel():
        return Distance()
    norm = float(torch.linalg.vector_norm(values))
    return Distance(norm / math.sqrt(values.numel()), float(values.abs().max()))


def sketch(tensor: Tensor, real: Tensor | None = None) -> Sketch:
    # A float64 run's dispatch mode would make each of these small operations ten times slower.
    with without_dispatch():
        values = tensor.detach().to(float64_device(tensor.device)).to(torch.float64, copy=True)
        non_finite = 0
        if values.numel() and not (float(values.min()) > MASKED and float(values.max()) < math.inf):
            # Which value stands for "hidden" does not matter.
            values.masked_fill_(mask_fill(values) | values.isneginf(), -1)
            non_finite = int((~values.isfinite()).count_nonzero())
            values.nan_to_num_(0, 0, 0)
        if real is not None:  # Only now: a NaN at padding reaches real positions in the next layer.
            values.masked_fill_(~real.to(values.device), 0)
        for axis in reversed(range(values.ndim)):
            if values.numel() > _ELEMENTS and values.shape[axis] > 1:
                count = min(_DIRECTIONS, max(1, values.shape[axis] * _ELEMENTS // values.numel()))
                signs = _directions(values.shape[axis], count).to(values.device)
                values = (values.movedim(axis, -1) @ signs).movedim(-1, axis)
    return Sketch(tensor.shape, values, non_finite, tensor.is_floating_point())


@lru_cache(maxsize=16)
def _directions(length: int, count: int) -> Tensor:
    source = generator(0, "sketch")
    drawn = torch.randn(length, count, generator=source, dtype=torch.float64, device="cpu")
    return drawn / math.sqrt(length)


class Layout:
    """Where batch and position lie in a model's inner tensors, going by its inputs' shape."""

    def __init__(self, example: Example) -> None:
        tensors = example.tensors()
        name = next((n for n in example.data if n in tensors and tensors[n].ndim > 1), None)
        #: The sizes of the first two axes, and their names where they are known.
        self.lead = tuple(tensors[name].shape[:2]) if name else ()
        self.axes = example.axes.get(name or "", ())[:2]
        if name and not self.axes and tensors[name].ndim == 2 + tensors[name].is_floating_point():
            self._position: int | None = 1
        else:
            self._position = self.axes.index("position") if "position" in self.axes else None
        masks = (m.reshape(m.shape[:2]) for m in example.real.values() if self._is_lead(m))
        self._real = next((mask for mask in masks if not mask.all()), None)

    def _is_lead(self, mask: Tensor) -> bool:
        return tuple(mask.shape[:2]) == self.lead and mask.numel() == math.prod(self.lead)

    def position_axis(self, shape: torch.Size) -> int | None:
        return self._position if len(shape) > 2 and tuple(shape[:2]) == self.lead else None

    def real(self, shape: torch.Size) -> Tensor | None:
        """False at the padded positions of a tensor of this shape, which may differ freely."""
        if (real := self._real) is None or len(shape) < 2:
            return None
        rest = [1] * (len(shape) - 2)
        square = len(shape) == 4 and shape[2] == shape[3] == self.lead[1]
        if tuple(shape[:2]) == self.lead and not square:
            return real.view(*self.lead, *rest)
        if len(shape) == 4 and (shape[0], shape[2]) == self.lead:  # With an axis of heads.
            return real[:, None, :, None]
        if (shape[1], shape[0]) == self.lead:
            return real.T.reshape(*shape[:2], *rest)
        return real.reshape(-1, 1, *rest) if shape[0] == real.numel() else None
