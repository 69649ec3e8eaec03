"""The size of the gradients around a gradient, for one that has no size of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from parity.judge import limits
from parity.judge.statistics import size_of


def _family(kind: str, name: str) -> tuple[str, str]:
    """`attn.key.bias` belongs with the rest of `attn`, and an input with the other inputs."""
    return kind, "" if kind == "input_grad" else ".".join(name.split(".")[:-2])


class GradientScales:
    def __init__(self, tensors: Mapping[Any, Tensor | None]) -> None:
        """`tensors` is keyed by (kind, name)."""
        self._largest: dict[tuple[str, str], float] = {}
        for (kind, name), tensor in tensors.items():
            if tensor is not None and kind.endswith("_grad"):
                family = _family(kind, name)
                self._largest[family] = max(self._largest.get(family, 0.0), size_of(tensor))
        self.greatest = max(self._largest.values(), default=0.0)

    def neighbours(self, kind: str, name: str) -> float:
        near = self._largest.get(_family(kind, name), 0.0)
        return near if near > limits.FLOAT64_NOISE * self.greatest else self.greatest

    def is_noise(self, gradient: Tensor, name: str) -> bool:
        """With no oracle to ask: whether a gradient is no larger than its neighbours' rounding."""
        unit = limits.rounding_unit(gradient.dtype)
        return size_of(gradient) <= 8 * unit * self.neighbours("param_grad", name)
