"""Makes near ties go the other way: a router's top-k, a pool's maximum, the side of a ReLU.

A flipped choice changes results by far more than rounding does, and a sound kernel may flip one
that the reference happens not to. These runs show what that could cost.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import (
    CERTAIN_FLIP_MULTIPLE,
    INPUT_TIE_UNITS,
    KINK_FLIPS,
    NEAR_TIE_FLOAT32_UNITS,
    NEAR_TIE_UNITS,
    QUANTISER_INPUT_UNITS,
)
from parity.sides.devices import generator
from parity.sides.narrow_floats import is_narrow
from parity.sides.torch.internals import DispatchMode, in_backward

# By operator, the argument that decides. The result depends on it only through the choice.
_DECIDES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "argmax", "argmin", "sign", "sgn"), 0),
    **dict.fromkeys(("hardtanh_backward", "leaky_relu_backward", "hardsigmoid_backward"), 1),
}
_ORDERS = frozenset({"gt", "ge", "lt", "le"})
# These return values and their indices.
_SELECTS = re.compile(r"(topk|sort|max|min|(adaptive_)?max_pool\dd(_with_indices)?)$")
# With a cast to a narrow float, these are how a quantiser picks its codes.
_ROUNDS = frozenset({"round", "round_", "bucketize"})
#: The choices that a router makes.
RANKING = frozenset({"topk", "sort", "argmax", "argmin"})


def _narrows(name: str, args: Any, kwargs: Any) -> bool:
    return is_narrow(args[0].dtype if name == "copy_" else kwargs.get("dtype"))


class FlippedChoices(DispatchMode):
    def __init__(
        self,
        dtype: torch.dtype,
        seed: int,
        draw: int,
        inputs: Iterable[Tensor],
        *,
        wide_ranks: bool = False,
    ) -> None:
        """With `wide_ranks`, only float32's rounding can flip a ranking."""
        super().__init__()
        # Both sides have the very same values in the inputs, and in their wider copies.
        self._exact: Any = WeakTensorKeyDictionary(dict.fromkeys(inputs))
        self._exact_margin = INPUT_TIE_UNITS * rounding_unit(dtype)
        of_sums = NEAR_TIE_FLOAT32_UNITS * rounding_unit(torch.float32)
        self._margin = NEAR_TIE_UNITS * rounding_unit(dtype) + of_sums
        self._step_margin = QUANTISER_INPUT_UNITS * rounding_unit(dtype) + of_sums
        self._rank_margin = of_sums if wide_ranks else self._margin
        # Two draws in a row move each value in opposite directions, so one of them crosses the tie.
        self._source, self._sign = generator(seed, "choices", draw // 2), (-1) ** draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if (
            name in _ORDERS
            and args[0] in self._exact
            and args[0].is_floating_point()
            and not isinstance(args[1], Tensor)
        ):
            return func(self._nudged(args[0], self._exact_margin), *args[1:], **kwargs)
        if name in _DECIDES:
            at = _DECIDES[name]
            moved = self._moved(name, args[at], kink=in_backward())
            return func(*args[:at], moved, *args[at + 1 :], **kwargs)
        if name in _ROUNDS or (name in ("_to_copy", "copy_") and _narrows(name, args, kwargs)):
            at = int(name == "copy_")
            moved = self._at_a_step(args[at])
            return func(
                *args[:at],
                args[0].copy_(moved) if name == "round_" else moved,
                *args[at + 1 :],
                **kwargs,
            )
        if name in ("relu", "relu_"):
            # Its backward reads the choice from its result.
            moved = self._moved(name, args[0], kink=True)
            flipped = moved.where((moved > 0) != (args[0] > 0), args[0])
            return func(args[0].copy_(flipped) if name == "relu_" else flipped)
        result = func(*args, **kwargs)
        if name == "_to_copy" and args[0] in self._exact and result.itemsize > args[0].itemsize:
            self._exact[result] = None
        if not _SELECTS.match(name) or not isinstance(result, tuple):
            return result
        values, indices = func(self._moved(name, args[0], kink="pool" in name), *args[1:], **kwargs)
        return values.where(indices != result[1], result[0]), indices

    def _at_a_step(self, tensor: Tensor) -> Tensor:
        """A quantiser's input, as another sound kernel may have rounded it before. None grows past
        the largest, which is often the end of the format's range."""
        if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.numel():
            return tensor
        most = tensor.abs().max()
        return self._nudged(tensor, self._step_margin).clamp(-most, most)

    def _nudged(self, tensor: Tensor, share: float) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=self._source, device="cpu") * 2 - 1
        moved: Tensor = tensor + tensor * signs.to(tensor) * (self._sign * share)
        return moved

    def _moved(self, operator: str, tensor: Tensor, *, kink: bool) -> Tensor:
        # Whole numbers are exact: masks, counts, and the zeros of a ReLU.
        if not tensor.is_floating_point() or not (inexact := tensor != tensor.round()).any():
            return tensor
        size = tensor.abs() + tensor[inexact].abs().median()
        noise = torch.randn(tensor.shape, generator=self._source, dtype=torch.float32, device="cpu")
        near = self._rank_margin if operator in RANKING else self._margin
        margin = min(near, KINK_FLIPS / tensor.numel()) if kink else CERTAIN_FLIP_MULTIPLE * near
        return tensor.where(~inexact, tensor + noise.to(tensor) * (self._sign * margin) * size)
