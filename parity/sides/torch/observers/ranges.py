"""How large the reference's values get where a range could run out: in a norm, or under exp."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.operators import Operation, intercepting

_FUSED_NORMS = {"native_layer_norm", "native_group_norm", "linalg_vector_norm", "var", "var_mean"}
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_SUMS = {"sum", "mean", "avg_pool2d", "_adaptive_avg_pool2d"}
_EXPONENTIALS = {"_log_softmax", "logsumexp", "softplus", "log_sigmoid_forward", "tanh"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}
_HALF_MAX = torch.finfo(torch.float16).max
#: The square of 256 overflows float16. This leaves room for a mean to be taken off first.
SQUARE_FITS = 224.0


@dataclass
class ValueRanges:
    """The largest value that enters, or leaves, each kind of operator."""

    #: Into a norm that is one operator, and into one that squares, averages and takes a root.
    fused_norm: float = 0.0
    written_norm: float = 0.0
    #: Into a softmax, and into any other function that is safe only if written with care.
    softmax: float = 0.0
    exponential: float = 0.0
    #: Out of a matrix product, and out of a sum, with a mean counted as its sum.
    product: float = 0.0
    total: float = 0.0
    #: The widest standard deviation of attention scores.
    spread: float = 0.0

    @property
    def norm(self) -> float:
        return max(self.fused_norm, self.written_norm)

    @property
    def fits_float16(self) -> bool:
        """Sound code may apply a scale after a product and not before it, which is 16 for heads of
        width 256, and may take a mean as a sum and a division."""
        return self.product <= _HALF_MAX / 16 and self.total <= _HALF_MAX / 2


class _Watcher:
    def __init__(self) -> None:
        self.ranges = ValueRanges()
        self._squares: Tensor | None = None
        self._squared = self._peak = 0.0

    def see(self, operation: Operation) -> Any:
        result, args = operation.run(), operation.args
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].numel():
            self._see(operation.name, args, result)
        return result

    def _see(self, name: str, args: Any, result: Any) -> None:
        ranges, first = self.ranges, args[0]
        power = args[1] if name == "pow" and isinstance(args[1], int | float) else None
        if power == 2 or (name == "mul" and first is args[1]):
            self._squares, self._squared = result, float(first.abs().max())
        elif name in ("sqrt", "rsqrt") or power in (0.5, -0.5):
            ranges.written_norm, self._squared = max(ranges.written_norm, self._squared), 0.0
        elif name in _FUSED_NORMS or (name in _BATCH_NORMS and any(arg is True for arg in args)):
            ranges.fused_norm = max(ranges.fused_norm, float(first.abs().max()))
        elif name in _SOFTMAXES:  # The least values may be a mask.
            ranges.softmax = max(ranges.softmax, float(first.max()))
        elif name in ("amax", "max"):
            self._peak = float(first.max())
        elif name == "exp":  # A softmax that is written by hand takes the maximum off first.
            ranges.softmax, self._peak = max(ranges.softmax, self._peak), 0.0
        elif name in _EXPONENTIALS:
            ranges.exponential = max(ranges.exponential, float(first.max()))
        elif name in _PRODUCTS and result.numel():
            ranges.product = max(ranges.product, float(result.max()))
        elif name in _SUMS and first is not self._squares and result.numel():
            terms = 1 if name == "sum" else first.numel() / result.numel()
            ranges.total = max(ranges.total, float(result.abs().max()) * terms)


class _RmsNorms(TorchFunctionMode):
    """On a CPU, torch's own RMS norm reaches a dispatch mode as if it were written by hand."""

    largest = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.rms_norm, torch.nn.functional.rms_norm) and args and args[0].numel():
            self.largest = max(self.largest, float(args[0].detach().abs().max()))
        return func(*args, **(kwargs or {}))


def value_ranges(runner: Runner, request: Request) -> ValueRanges:
    """From a run in float32 or wider. With gradients on, fused layers show their parts."""
    dtype = torch.promote_types(runner.dtype, torch.float32)
    instance, watcher = (
        runner.instance(dtype, request.weights, fresh=True, streamed=True),
        _Watcher(),
    )
    with intercepting(watcher.see), _RmsNorms() as rms_norms:
        spreads = instance.run(request).spreads
    fused = max(watcher.ranges.fused_norm, rms_norms.largest)
    return replace(watcher.ranges, fused_norm=fused, spread=max(spreads, default=0.0))
