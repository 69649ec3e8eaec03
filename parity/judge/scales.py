"""The size of the gradients around a gradient, for one that has no size of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import size_of
from parity.judge.thresholds import FLOAT64_NOISE
from parity.report.tensors import is_gradient


def _group(kind: str, name: str) -> tuple[str, str]:
    """`attn.key.bias` belongs with the rest of `attn`, and an input with the other inputs."""
    return kind, "" if kind == "input_grad" else ".".join(name.split(".")[:-2])


class GradientScales:
    def __init__(self, tensors: Mapping[Any, Tensor | None]) -> None:
        """`tensors` is keyed by (kind, name)."""
        self._by_group: dict[tuple[str, str], float] = {}
        for (kind, name), tensor in tensors.items():
            if tensor is not None and is_gradient(kind):
                group = _group(kind, name)
                self._by_group[group] = max(self._by_group.get(group, 0.0), size_of(tensor))
        self.largest = max(self._by_group.values(), default=0.0)

    def nearby(self, kind: str, name: str) -> float:
        near = self._by_group.get(_group(kind, name), 0.0)
        return near if near > FLOAT64_NOISE * self.largest else self.largest

    def is_noise(self, gradient: Tensor, name: str) -> bool:
        """With no oracle to ask: whether a gradient is no larger than its neighbours' rounding."""
        unit = rounding_unit(gradient.dtype)
        return size_of(gradient) <= 8 * unit * self.nearby("param_grad", name)
