"""Causes of NaN. One stands if the changed reference is NaN or infinite in just the same places."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SideError
from parity.diagnosis.causes.operations import Alteration, Op, altered
from parity.diagnosis.failure import Failure
from parity.judge.thresholds import MASKED
from parity.sides.request import ModuleCall
from parity.sides.result import Result

# A number up to this, that is added or is a lower bound, is there to keep a divisor off zero.
_LARGEST_FLOOR = 1e-2
# The smallest block in which kernels take an online softmax.
_BLOCK = 16


def _floor(op: Op) -> tuple[int, str] | None:
    places = {"add": (1, "other"), "clamp": (1, "min"), "clamp_min": (1, "min")}
    places |= {"normalize": (3, "eps"), "layer_norm": (4, "eps"), "rms_norm": (3, "eps")}
    places |= {"cosine_similarity": (3, "eps"), "group_norm": (4, "eps")}
    if (place := places.get(op.name)) is None:
        return None
    value = op.argument(*place, _LARGEST_FLOOR if place[1] == "eps" else None)
    small = isinstance(value, float) and 0 < value <= _LARGEST_FLOOR
    return place if small or (place[1] == "min" and value == 1) else None


def _no_floor(op: Op) -> Any:
    place = _floor(op)
    return op.with_argument(*place, 0.0).run() if place else op.run()


def _is_softmax(op: Op) -> bool:
    return op.name in ("softmax", "log_softmax")


def _by_formula(op: Op) -> Tensor:
    x: Tensor = op.args[0].to(_at_least_float32(op))
    axis = op.argument(1, "dim", -1)
    if op.name == "cross_entropy":
        logs = x - x.exp().sum(1, keepdim=True).log()
        return torch.nn.functional.nll_loss(logs, op.args[1].clamp(min=0)).to(op.args[0].dtype)
    result: Tensor
    if op.name == "softplus":
        result = x.exp().log1p()
    elif op.name == "tanh":
        result = (2 * x).expm1() / ((2 * x).exp() + 1)
    elif op.name == "logsumexp":
        result = x.exp().sum(axis, keepdim=op.argument(2, "keepdim", False)).log()
    else:
        total = x.exp().sum(axis, keepdim=True)
        result = x.exp() / total if op.name == "softmax" else x - total.log()
    return result.to(op.kwargs.get("dtype") or op.args[0].dtype)


def _at_least_float32(op: Op) -> torch.dtype:
    return torch.promote_types(op.args[0].dtype, torch.float32)


def _has_exp(op: Op) -> bool:
    return _is_softmax(op) or op.name in ("logsumexp", "softplus", "tanh", "cross_entropy")


def _nan_without_keys(keys: int | None, op: Op) -> Tensor:
    empty = (op.args[0][..., :keys] <= MASKED).all(-1, keepdim=True)
    result: Tensor = op.run()
    return result * torch.where(empty, math.nan, 1.0).to(result.dtype)


def _in_float16(op: Op) -> Any:
    """A mean is taken as a sum and a division."""
    result = op.run()
    terms = op.args[0].numel() / result.numel() if op.name == "mean" else 1
    return result.where((result * terms).half().isfinite(), result * math.inf)


def _hypotheses() -> Iterator[tuple[str, Alteration]]:
    yield (
        "it has nothing, as the reference has, to keep a divisor or a root off zero",
        Alteration(lambda op: _floor(op) is not None, _no_floor),
    )
    yield (
        "a row that is all masked gives 0 / 0",
        Alteration(_is_softmax, lambda op: _nan_without_keys(None, op)),
    )
    yield (
        "a row whose first block of keys is all masked gives -inf minus -inf",
        Alteration(_is_softmax, lambda op: _nan_without_keys(_BLOCK, op)),
    )
    yield (
        "exp leaves its range, as its argument is not shifted first",
        Alteration(_has_exp, _by_formula),
    )
    yield (
        "a sum overflows float16",
        Alteration(lambda op: op.name in ("sum", "mean", "matmul") and op.computes, _in_float16),
    )


def _places(result: Result, *, gradients: bool) -> dict[object, Tensor]:
    tensors = result.gradients if gradients else result.outputs
    return {key: ~tensor.isfinite().cpu() for key, tensor in tensors.items()}


def non_finite_cause(failure: Failure, scope: list[ModuleCall]) -> str | None:
    """None unless exactly one of the known causes fits."""
    failure = replace(failure, kind="opaque", in_float32=False)
    found = _places(failure.comparison.candidate.result(failure.grad), gradients=failure.backward)
    instance, fitting = failure.reference, []
    if not any(places.any() for places in found.values()):
        return None
    modules = {call.name: instance.submodule(call.name) for call in scope}
    for text, alteration in _hypotheses():
        with suppress(SideError), altered(modules, scope, alteration):
            made = _places(failure.run(instance), gradients=failure.backward)
            if all(key in made and torch.equal(made[key], found[key]) for key in found):
                fitting.append(text)
    # A row that is all masked has such a first block too.
    return (
        fitting[0] if len(fitting) == 1 or (len(fitting) == 2 and "0 / 0" in fitting[0]) else None
    )
