"""True float64.

`.double()` is not enough: models cast to float32 inside, for a softmax, a norm or a loss. Here
every operator's floating-point arguments and dtypes are widened. It is a dispatch mode, because a
function mode does not reach the backward of a custom autograd function.

The same gives true float32, for a 16-bit candidate that refuses float64.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from parity.core.errors import Refusal

_NARROW = frozenset({torch.float32, torch.float16, torch.bfloat16})
_aten = torch.ops.aten
_VIEW_AS_DTYPE, _CONSTANT, _CAST = (
    _aten.view.dtype,
    _aten.lift_fresh.default,
    _aten._to_copy.default,
)
_SOFTMAX = frozenset({_aten._softmax.default, _aten._safe_softmax.default})
# Scores this far below zero are masks, which in use start at -1000.
_MASKED = -900.0
# Enough to know their spread to a percent.
_SAMPLED_SCORES = 2**16


class Watcher(TorchDispatchMode):
    """The base of our dispatch modes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would import its compiler, for over a second, to hide the handler from it.
        return False

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                # A compiled function that meets a dispatch mode stays uncompiled for good.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield


@cache
def _written(func: Any) -> frozenset[int | str]:
    """The arguments that an operator writes to, by position and by name."""
    return frozenset(
        key
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def _casts_to_bfloat16(func: Any, kwargs: Any) -> bool:
    return func is _CAST and kwargs.get("dtype") is torch.bfloat16


def _is_table(tensor: Tensor) -> bool:
    """Whether it depends on no weight or activation: positions, angles, a bias by distance. Only a
    run with gradients can tell."""
    return torch.is_grad_enabled() and type(tensor) is Tensor and not tensor.requires_grad


class Bfloat16Watcher(Watcher):
    """Sees whether a run that is not widened casts anything to bfloat16."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= _casts_to_bfloat16(func, kwargs or {})
        return func(*args, **(kwargs or {}))


class Float64(Watcher):
    def __init__(
        self,
        dtype: torch.dtype = torch.float64,
        *,
        watch_scores: bool = False,
        keep_bfloat16: bool = False,
    ) -> None:
        """With `keep_bfloat16`, a cast to that still rounds its values."""
        super().__init__()
        self._dtype, self._narrow, self._keep_bfloat16 = dtype, _NARROW - {dtype}, keep_bfloat16
        #: What was cast to bfloat16: `tables`, other `values`, or both.
        self.in_bfloat16: set[str] = set()
        #: Narrow dtypes that results came in even so: from NumPy, say, or a custom kernel.
        self.leaks: set[torch.dtype] = set()
        #: For each attention softmax, the standard deviation of the scores within a row.
        self.spreads: list[float] = []
        #: And the RMS of each row's largest score.
        self.peaks: list[float] = []
        self._watch_scores = watch_scores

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
        if func is _VIEW_AS_DTYPE and args[0].dtype != args[1]:
            raise Refusal("it reinterprets the bits of a tensor")
        if func is _CONSTANT:
            # One number is a constant, whose rounding the logic limit allows for.
            if args[0].dtype in self._narrow and args[0].numel() > 1:
                self.leaks.add(args[0].dtype)
            return self._widen(args[0])
        if func.is_view:
            return func(*args, **kwargs)
        if _casts_to_bfloat16(func, kwargs):
            self.in_bfloat16.add("tables" if _is_table(args[0]) else "values")
            if self._keep_bfloat16:
                return func(*args, **kwargs).to(self._dtype)
        written, widen = _written(func), self._widen
        args = [a if i in written else widen(a) for i, a in enumerate(args)]
        if kwargs:
            kwargs = {k: v if k in written else widen(v) for k, v in kwargs.items()}
        if self._watch_scores:
            self._watch(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in self._narrow:
            self.leaks.add(result.dtype)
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
        if func in _SOFTMAX and args[0].ndim >= 3:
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
        top = scores.amax(-1)
        self.peaks.append(float(top.where(top > _MASKED, 0).square().mean().sqrt()))
        scores = scores.where(scores > _MASKED, torch.nan)
        spread = (scores - scores.nanmean(-1, keepdim=True)).square().nanmean().sqrt()
        if spread > 0:
            self.spreads.append(float(spread))
