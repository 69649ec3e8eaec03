"""A widened run in which each constant and table is off by one rounding to the job's dtype.

A sound kernel may hold a softmax scale or a rotary table in 16 bits. That error repeats, as a
fault's does, so its effect has to be known.
"""

import re
from typing import Any

import torch
from torch import Tensor

from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import ONE_ROUNDING
from parity.sides.devices import generator
from parity.sides.torch.internals import DispatchMode, is_table

_ARITHMETIC = frozenset({"mul", "div", "add", "sub", "rsub"})
# Computed step by step, these round a value that hardly moves with the inputs, and so is as good as
# a constant: a sigmoid near a half, or the weights of an attention that is nearly an average.
_FUSED = re.compile(
    r"(silu|gelu|mish|softplus|elu|glu|sigmoid|hardswish)(_backward)?$"
    r"|_(safe_)?softmax$|_scaled_dot_product"
)


class RoundedConstants(DispatchMode):
    def __init__(self, dtype: torch.dtype, seed: int, draw: int) -> None:
        super().__init__()
        self._dtype, self._seed, self._draw = dtype, seed, draw
        #: By address, so that the backward pass knows them too.
        self._tables: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in _ARITHMETIC and any(isinstance(a, Tensor) and not is_table(a) for a in args):
            args = [self._rounded(a) for a in args[:2]] + list(args[2:])
        elif name.startswith("_scaled_dot_product"):
            query = args[1 if name.endswith("backward") else 0]
            scale = self._rounded(kwargs.get("scale") or query.shape[-1] ** -0.5)
            kwargs = {**kwargs, "scale": scale}
        result = func(*args, **kwargs)
        if _FUSED.match(name):
            results = result if isinstance(result, tuple) else (result,)
            # Attention's forward also returns its log-sum-exp, and its backward three gradients.
            for each in results[: 3 if name.endswith("backward") else 1]:
                each.mul_(1 + (-1) ** self._draw * rounding_unit(self._dtype))
        return result

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, float):
            return float(self._moved(torch.tensor(value, dtype=torch.float64, device="cpu")))
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if is_table(value):
            self._tables[value.data_ptr()] = value
        return self._moved(value) if value.data_ptr() in self._tables else value

    def _moved(self, values: Tensor) -> Tensor:
        # Drawn by value, so that a constant is off alike in every layer and in both passes.
        source = generator(
            self._seed, "constants", self._draw, float(values.nan_to_num(0, 0, 0).sum())
        )
        signs = torch.randint(2, values.shape, generator=source, device="cpu").to(values) * 2 - 1
        # One number may be off by a whole unit.
        units = 1.0 if values.numel() == 1 else ONE_ROUNDING
        return values.where(
            is_exact(values), values * (1 + signs * units * rounding_unit(self._dtype))
        )


def is_exact(values: Tensor) -> Tensor:
    """Whole numbers and powers of two, as in a mask, lose nothing when they are stored."""
    return (values == values.round()) | (values.frexp().mantissa.abs() == 0.5)
