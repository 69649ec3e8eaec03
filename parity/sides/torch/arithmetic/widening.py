"""Runs a model with every operator in float64, or in float32 for one that refuses float64.

`.double()` is not enough: models cast to float32 inside, for a softmax, a norm or a loss. Here
every operator's floating-point arguments and dtypes are widened. It is a dispatch mode, because a
function mode does not reach the backward of a custom autograd function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import Refusal
from parity.judge.dtypes import dtype_name
from parity.judge.thresholds import MASKED
from parity.sides.result import Result
from parity.sides.torch.internals import (
    CAST,
    SOFTMAXES,
    DispatchMode,
    is_table,
    written_arguments,
)

_NARROW = frozenset({torch.float32, torch.float16, torch.bfloat16})
_VIEW_AS_DTYPE, _CONSTANT = torch.ops.aten.view.dtype, torch.ops.aten.lift_fresh.default
# Enough to know their spread to a percent.
_SAMPLED_SCORES = 2**16


def _add(names: list[str], name: str) -> None:
    if name not in names:
        names.append(name)


def _casts_to_bfloat16(func: Any, kwargs: Any) -> bool:
    return func is CAST and kwargs.get("dtype") is torch.bfloat16


class Bfloat16Watcher(DispatchMode):
    """Notes in `result` whether a run that is not widened casts anything to bfloat16."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self._result = result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _casts_to_bfloat16(func, kwargs or {}):
            _add(self._result.in_bfloat16, "values")
        return func(*args, **(kwargs or {}))


class Widening(DispatchMode):
    def __init__(
        self,
        dtype: torch.dtype,
        result: Result,
        *,
        watch_scores: bool = False,
        keep_bfloat16: bool = False,
    ) -> None:
        """What it sees on the way goes into `result`."""
        super().__init__()
        self._dtype, self._narrow, self._result = dtype, _NARROW - {dtype}, result
        self._watch_scores, self._keep_bfloat16 = watch_scores, keep_bfloat16

    @contextmanager
    def active(self) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            with super().active():
                yield
        finally:
            torch.set_default_dtype(default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        widened = self._narrow | {self._dtype}
        if (
            func is _VIEW_AS_DTYPE
            and args[0].dtype != args[1]
            and {args[0].dtype, args[1]} & widened
        ):
            raise Refusal("it reinterprets the bits of a tensor")
        if func is _CONSTANT:
            # One number is a constant, whose rounding the logic limit allows for.
            if args[0].dtype in self._narrow and args[0].numel() > 1:
                _add(self._result.narrow_dtypes, dtype_name(args[0].dtype))
            return self._widen(args[0])
        if func.is_view:
            return func(*args, **kwargs)
        if _casts_to_bfloat16(func, kwargs):
            _add(self._result.in_bfloat16, "tables" if is_table(args[0]) else "values")
            if self._keep_bfloat16:
                return func(*args, **kwargs).to(self._dtype)
        written, widen = written_arguments(func), self._widen
        args = [a if i in written else widen(a) for i, a in enumerate(args)]
        if kwargs:
            kwargs = {k: v if k in written else widen(v) for k, v in kwargs.items()}
        if self._watch_scores:
            self._watch(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in self._narrow:
            _add(self._result.narrow_dtypes, dtype_name(result.dtype))
        return result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._dtype) if value.dtype in self._narrow else value
        if type(value) is torch.dtype:
            return self._dtype if value in self._narrow else value
        if type(value) is list and value and type(value[0]) is not int:
            return [self._widen(item) for item in value]
        return value

    def _watch(self, func: Any, args: Any, kwargs: Any) -> None:
        if func in SOFTMAXES and args[0].ndim >= 3:
            scores = args[0].movedim(args[1], -1)
        elif func.__name__.startswith("_scaled_dot_product") and "backward" not in func.__name__:
            # A sample is enough: the last queries of the first head.
            query, key = args[0][:, 0, -64:], args[1][:, 0]
            scores = query @ key.mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
        else:
            return
        if not scores.numel():
            return
        scores = scores.flatten(0, -2)[-max(64, _SAMPLED_SCORES // scores.shape[-1]) :][-4096:]
        scores = scores.where(scores > MASKED, torch.nan)
        spread = (scores - scores.nanmean(-1, keepdim=True)).square().nanmean().sqrt()
        if spread > 0:
            self._result.spreads.append(float(spread))
