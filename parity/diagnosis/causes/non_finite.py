"""Causes of NaN. One stands if the changed reference is NaN or infinite in just the same places."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SideError
from parity.diagnosis.causes.norms import LARGEST_EPSILON
from parity.diagnosis.failure import Failure
from parity.judge.thresholds import MASKED
from parity.sides.request import ModuleCall
from parity.sides.result import Result
from parity.sides.torch.alterations import Alteration, Op, altered, named

# The smallest block in which kernels take an online softmax.
_BLOCK = 16
_SOFTMAXES = ("softmax", "log_softmax")


def _floor(op: Op) -> Any:
    """The position and name of an argument that keeps a divisor off zero, or None."""
    places = {"add": (1, "other"), "clamp": (1, "min"), "clamp_min": (1, "min")}
    places |= {"normalize": (3, "eps"), "layer_norm": (4, "eps"), "rms_norm": (3, "eps")}
    places |= {"cosine_similarity": (3, "eps"), "group_norm": (4, "eps")}
    if (place := places.get(op.name)) is None:
        return None
    value = op.argument(*place, LARGEST_EPSILON if place[1] == "eps" else None)
    small = isinstance(value, float) and 0 < value <= LARGEST_EPSILON
    return place if small or (place[1] == "min" and value == 1) else None


def _no_floor(op: Op) -> Any:
    position, name = _floor(op)
    return op.with_argument(position, name, 0.0).run()


def _unshifted(op: Op) -> Any:
    x = op.args[0].to(torch.promote_types(op.args[0].dtype, torch.float32))
    axis = 1 if op.name == "cross_entropy" else op.argument(1, "dim", -1)
    if op.name == "softplus":
        result = x.exp().log1p()
    elif op.name == "tanh":
        result = (2 * x).expm1() / ((2 * x).exp() + 1)
    elif op.name == "logsumexp":
        result = x.exp().sum(axis, keepdim=op.argument(2, "keepdim", False)).log()
    else:
        total = x.exp().sum(axis, keepdim=True)
        result = x.exp() / total if op.name == "softmax" else x - total.log()
    if op.name == "cross_entropy":
        result = torch.nn.functional.nll_loss(result, op.args[1].clamp(min=0))
    return result.to(op.kwargs.get("dtype") or op.args[0].dtype)


def _nan_without_keys(keys: int | None, op: Op) -> Any:
    empty, result = (op.args[0][..., :keys] <= MASKED).all(-1, keepdim=True), op.run()
    return result * torch.where(empty, math.nan, 1.0).to(result.dtype)


def _in_float16(op: Op) -> Any:
    """A mean is taken as a sum and a division."""
    result = op.run()
    terms = op.args[0].numel() / result.numel() if op.name == "mean" else 1
    return result.where((result * terms).half().isfinite(), result * math.inf)


_EMPTY_ROW = "a row that is all masked gives 0 / 0"
_HYPOTHESES = {
    "it has nothing, as the reference has, to keep a divisor or a root off zero": Alteration(
        lambda op: _floor(op) is not None, _no_floor
    ),
    _EMPTY_ROW: Alteration(named(*_SOFTMAXES), partial(_nan_without_keys, None)),
    "a row whose first block of keys is all masked gives -inf minus -inf": Alteration(
        named(*_SOFTMAXES), partial(_nan_without_keys, _BLOCK)
    ),
    "exp leaves its range, as its argument is not shifted first": Alteration(
        named(*_SOFTMAXES, "logsumexp", "softplus", "tanh", "cross_entropy"), _unshifted
    ),
    "a sum overflows float16": Alteration(
        lambda op: op.name in ("sum", "mean", "matmul") and op.computes, _in_float16
    ),
}


def non_finite_cause(failure: Failure, scope: Collection[ModuleCall]) -> str | None:
    """None unless exactly one of the known causes fits."""

    def places(result: Result) -> dict[object, Tensor]:
        tensors = result.gradients if failure.backward else result.outputs
        return {key: ~tensor.isfinite().cpu() for key, tensor in tensors.items()}

    found, fitting = places(failure.comparison.candidate.result(failure.grad)), []
    if not any(each.any() for each in found.values()):
        return None
    instance = failure.instance(failure.pair.reference, None)
    modules = {call.name: instance.submodule(call.name) for call in scope}
    for text, alteration in _HYPOTHESES.items():
        with suppress(SideError), altered(modules, scope, alteration):
            made = places(failure.run(instance))
            if all(key in made and torch.equal(made[key], found[key]) for key in found):
                fitting.append(text)
    # A row that is all masked has a masked first block too, so those two are no rivals.
    return fitting[0] if fitting and len(fitting) <= 1 + (fitting[0] == _EMPTY_ROW) else None
