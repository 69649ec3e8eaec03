"""Arguments for a reference: the ordinary ones, or a draw from the pool that counts faults."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: Each axis's ordinary size. The pool leaves capitals alone, since weights or other axes need them.
SIZES = {"b": 2, "h": 4, "n": 8, "c": 10, "t": 12, "e": 16, "d": 32}
SIZES |= {"1": 1, "K": 2, "H": 4, "R": 8, "E": 16, "W": 32}
# From where a norm's epsilon of 1e-6 outweighs the variance, to where exp overflows float64.
SCALES = (1e-4, 1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 30, 100, 1000)
STYLES = ("scaled", "scaled", "positive", "negative", "shifted", "sparse", "near", "near")


class Draw:
    """Number 0 is the ordinary input. One recipe makes them all, so each is in the domain."""

    def __init__(self, number: int, dtype: torch.dtype, constants: Sequence[float]) -> None:
        self.ordinary, self.dtype, self.constants = number == 0, dtype, constants
        self.random, self.generator = random.Random(number), torch.Generator().manual_seed(number)
        self.sizes = {
            axis: self.pick(n, n, n, 1, 3, n + 1, 2 * n + 1) if axis.islower() else n
            for axis, n in SIZES.items()
        }
        # Some faults need every tensor to be unusual in one way, and others just one tensor.
        self.shared = self.pick(None, self._style())

    def pick(self, ordinary: Any, *others: Any) -> Any:
        return ordinary if self.ordinary else self.random.choice((ordinary, *others))

    def shape(self, axes: str) -> list[int]:
        return [self.sizes[axis] for axis in axes]

    def _style(self) -> tuple[str, float]:
        return self.random.choice(STYLES), self.random.choice(SCALES)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def values(self, shape: Sequence[int]) -> Tensor:
        x = self.normal(shape)
        style, scale = self.shared or self.pick(("scaled", 1), self._style())
        sign = self.random.choice((1, -1))
        match style:
            case "positive":
                return x.abs() * scale
            case "negative":
                return -x.abs() * scale
            case "shifted":
                return x + sign * scale
            case "sparse":
                return x * scale * (self.normal(shape) > 0)
            case "near":
                spread = self.random.choice((0, 0.01, 0.1))
                return sign * self.random.choice(self.constants) * (1 + spread * x)
        return x * scale

    def x(self, axes: str) -> Tensor:
        return self.values(self.shape(axes)).requires_grad_()

    def weight(self, axes: str) -> Tensor:
        """A positive factor, which has no gradient."""
        return self.x(axes).detach().sigmoid() * 2

    def bits(self, axes: str) -> Tensor:
        return (self.normal(self.shape(axes)) > self.pick(0, 1, -1)).double()

    def signs(self, axes: str) -> Tensor:
        return self.bits(axes) * 2 - 1

    def labels(self, axes: str, ignored: int | None = None) -> Tensor:
        labels = torch.randint(self.sizes["c"], self.shape(axes), generator=self.generator)
        if ignored is not None and self.pick(False, True):
            labels[self.bits(axes).bool()] = ignored
        return labels

    def log_probabilities(self, axes: str) -> Tensor:
        return torch.nn.functional.logsigmoid(self.x(axes))

    def rotation(self, axes: str, repeats: int = 1) -> tuple[Tensor, Tensor]:
        """Rotary embedding's cosines and sines. The last two axes are position and frequency."""
        *outer, length, width = self.shape(axes)
        rates = 1e4 ** -(torch.arange(width // repeats) / (width // repeats))
        angles = (torch.arange(length) + self.pick(0, 1000))[:, None] * rates
        angles = angles.repeat(*outer, 1, repeats)
        return angles.cos(), angles.sin()

    def causal_mask(self) -> Tensor:
        return torch.full(self.shape("b1tt"), torch.finfo(self.dtype).min).triu(1)
