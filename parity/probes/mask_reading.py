"""Reads an unknown module's masks: which inputs they are, and which value hides."""

from dataclasses import dataclass

import torch
from torch import Tensor

from parity.comparison.padding import padding_value
from parity.judge.masks import mask_fill
from parity.sides.example import Example


@dataclass(frozen=True)
class Mask:
    """Its last axis is taken for the keys, and the one before, if as long, for the queries."""

    name: str
    tensor: Tensor
    hidden: Tensor
    #: The values that hide and that show.
    hide: float
    show: float

    @property
    def is_square(self) -> bool:
        return self.tensor.ndim > 1 and self.tensor.shape[-1] == self.tensor.shape[-2] > 1

    @property
    def is_additive(self) -> bool:
        return self.hide < 0

    def hiding(self, hidden: Tensor) -> Tensor:
        """The mask that hides just this. A bias that it also holds stays."""
        return self.tensor.masked_fill(self.hidden, self.show).masked_fill(hidden, self.hide)


def _shown_value(name: str, tensor: Tensor, example: Example) -> bool:
    """Of a mask of zeros and ones."""
    if (padding := padding_value(example, name)) is not None:
        return not padding
    ones = torch.atleast_2d(tensor != 0)
    # A query sees itself, and no sample is all padding.
    diagonal, square = ones.diagonal(0, -2, -1), ones.shape[-1] == ones.shape[-2]
    if square and diagonal.numel() > 2 and (diagonal.all() or not diagonal.any()):
        return bool(diagonal.all())
    full, empty = bool(ones.all(-1).any()), bool((~ones).all(-1).any())
    return full if full != empty else bool(ones.float().mean() >= 0.5)


def _read(name: str, tensor: Tensor, example: Example) -> Mask | None:
    named = "mask" in name.lower()
    if tensor.is_floating_point():
        hidden = mask_fill(tensor) | (tensor == -torch.inf)
        if hidden.any():
            return Mask(name, tensor, hidden, float(tensor[hidden].max()), 0.0)
        if named and not tensor.any():
            return Mask(name, tensor, hidden, torch.finfo(tensor.dtype).min, 0.0)
    if not (tensor.dtype == torch.bool or named) or not ((tensor == 0) | (tensor == 1)).all():
        return None
    show = _shown_value(name, tensor, example)
    return Mask(name, tensor, tensor != show, float(not show), float(show))


def read_masks(example: Example) -> dict[str, Mask]:
    found = (
        _read(name, tensor.detach(), example)
        for name, tensor in example.tensors().items()
        if name not in example.data and tensor.layout == torch.strided and not tensor.is_nested
        if tensor.ndim and tensor.numel() and not tensor.is_complex()
    )
    return {mask.name: mask for mask in found if mask}
