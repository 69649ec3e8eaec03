"""Runs in which a model rounds as another sound implementation of it might.

The reference's error in one run is a poor yardstick: its order of summation may be kind, and its
fused operators round only once. Here they are taken apart, and each part gets typical noise.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import LONG_SUM_UNITS, MASKED
from parity.sides.devices import generator
from parity.sides.torch.internals import DispatchMode, norm_decompositions, without_modes

# Each result of these is a sum of products of its arguments' elements.
_SUMS = frozenset(
    {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "convolution", "convolution_backward"}
    | {"sum", "cumsum", "embedding_dense_backward", "index_add", "scatter_add"}
)


def _running_sum(values: Tensor, dim: Any = None, *_: Any) -> Tensor:
    """One term at a time, which torch's sums never do. Equal terms then all round the same way."""
    axes = [axis % values.ndim for axis in dim or range(values.ndim)]
    terms = values.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    return torch.from_numpy(terms.numpy(force=True).cumsum(0)[-1:])


def _mean(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = values.sum(*args, **kwargs)
    return total / (values.numel() // total.numel())


def _var_mean(
    values: Tensor, dim: Any = None, *, correction: Any = 1, keepdim: bool = False
) -> Any:
    mean = values.mean(dim, keepdim=True)
    squares = (values - mean).square().sum(dim, keepdim=keepdim)
    return squares / (values.numel() // mean.numel() - correction), mean.view_as(squares)


class OtherRounding(DispatchMode):
    def __init__(self, dtype: torch.dtype, seed: int, draw: int) -> None:
        super().__init__()
        self._unit = rounding_unit(dtype)
        self._source = generator(seed, "rounding", draw)
        # In 16 bits, kernels sum in float32, whose noise is lost in the rounding of their results.
        self._noisy = dtype.itemsize > 2
        # A reference may go to float64 to be exact, and no kernel is expected to follow it there.
        self._narrows = dtype != torch.float64
        parts: dict[str, Callable[..., Any]] = {
            "_softmax": self._softmax,
            "_safe_softmax": self._softmax,
            "mean": _mean,
            "var_mean": _var_mean,
        }
        self._parts = {**parts, **norm_decompositions()} if self._noisy else {}
        self._parts["_softmax_backward_data"] = self._softmax_backward

    @contextmanager
    def active(self) -> Iterator[None]:
        """Attention is then computed step by step, in the dtype of its inputs."""
        before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        try:
            with sdpa_kernel(SDPBackend.MATH), super().active():
                yield
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._narrows and kwargs.get("dtype") == torch.float64:
            kwargs = {**kwargs, "dtype": torch.float32}
        if name in self._parts:
            with suppress(Exception), self:  # An overload that the parts do not fit runs whole.
                return self._parts[name](*args, **kwargs)
        result = func(*args, **kwargs)
        if not self._noisy or not (name in _SUMS or torch.Tag.pointwise in func.tags):
            return result
        with without_modes():  # Or the other modes would take this arithmetic for the model's.
            self._add_noise_to(result, func, args, kwargs)
        return result

    def _add_noise_to(self, result: Any, func: Any, args: Any, kwargs: Any) -> None:
        name = func.overloadpacket.__name__
        if name == "sum" and result.dtype == torch.float32 and args[0].numel() > result.numel() > 0:
            result.copy_(_running_sum(args[0].float(), *args[1:]).reshape(result.shape))
        counts = squares = None
        if name in _SUMS and "out" not in kwargs:
            counts, squares = (
                _each(func(*(change(a) if _is_float(a) else a for a in args), **kwargs))
                for change in (torch.ones_like, torch.square)
            )
        for at, values in enumerate(_each(result)):
            if _is_float(values) and values.layout == torch.strided:
                size = values.abs()
                if counts and squares:
                    terms = size.maximum(squares[at].abs().sqrt())
                    size = size + LONG_SUM_UNITS * counts[at].abs().sqrt() * terms
                self._add_noise(values, size * rounding_unit(values.dtype))

    def _softmax(self, scores: Tensor, dim: int, *_: Any) -> Tensor:
        """Fused attention's backward rebuilds probabilities from a rounded log-sum-exp, and from
        scores that it computes again: a few roundings, which grow with the scores."""
        total = scores.logsumexp(dim, keepdim=True)
        self._add_noise(total, 2 * self._unit * total.abs())
        return (scores - total).exp().nan_to_num(0)

    def _softmax_backward(self, upstream: Tensor, result: Tensor, dim: int, dtype: Any) -> Tensor:
        """Fused attention takes the row's sum from its rounded output, so that the sum no longer
        cancels exactly where attention is one-hot."""
        wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        total = (wide * result).sum(dim, keepdim=True)
        size = (wide * result).square().sum(dim, keepdim=True).sqrt().maximum(total.abs())
        # Queries with nearly the same output round it alike, so part of the error is a head's.
        shared = self._normal(total[..., :1, :] if total.ndim > 1 else total)
        error = (self._normal(total) * size + shared * total) * self._unit / 2
        return (result * (wide - total + error)).to(dtype)

    def _normal(self, like: Tensor) -> Tensor:
        drawn = torch.randn(like.shape, generator=self._source, dtype=torch.float32, device="cpu")
        return drawn.to(like)

    def _add_noise(self, values: Tensor, size: Tensor) -> None:
        moved = values + self._normal(values) * size
        # Masks and small whole numbers, which bfloat16 can hold too, are exact.
        rounded = (values > MASKED) & (values != values.bfloat16()) & moved.isfinite()
        values.copy_(moved.where(rounded, values))


def _each(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
