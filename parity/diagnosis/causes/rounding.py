"""An intermediate that is held in a narrower dtype than in the reference."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.sides.example import cast
from parity.sides.torch.alterations import (
    BOUNDARIES,
    CASTS,
    DISCRETE_INPUT,
    Alteration,
    Op,
    named,
    on_gradient,
)
from parity.sides.torch.arithmetic.tf32 import as_tf32

_is_product = named(
    "linear", "matmul", "bmm", "mm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d"
)
# A narrow kernel sums in float32, so it differs only by rounding on the way in and out.
_OPERANDS, _EVERYTHING = ("weights", "activations"), ("weights", "activations", "result")


def _rounded(dtype: torch.dtype, value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return cast(value, dtype).to(value.dtype) if is_float else value


def _tf32(nearest: bool, value: Tensor) -> Tensor:
    return value + (as_tf32(value.detach(), nearest=nearest) - value.detach())


def _rounding(narrow: Callable[[Any], Any], parts: tuple[str, ...], op: Op) -> Any:
    def operand(tensor: Tensor) -> Any:
        kind = "weights" if isinstance(tensor, nn.Parameter) else "activations"
        return narrow(tensor) if kind in parts else tensor

    result = op.with_floats(operand).run()
    return narrow(result) if "result" in parts else result


def _computes(op: Op) -> bool:
    return op.computes


def _widens(op: Op) -> bool:
    asked = op.name == "float" or any(v is torch.float32 for v in (*op.args, *op.kwargs.values()))
    known = op.name in CASTS or op.name in ("softmax", "log_softmax")
    return asked and known and bool(op.floats) and op.floats[0].dtype.itemsize == 2


def _has_integers(op: Op) -> bool:
    return op.name == "arange" or (op.name == DISCRETE_INPUT and op.args[0].dtype != torch.bool)


def _integers_rounded(dtype: torch.dtype, op: Op) -> Any:
    values = op.run()
    return values.to(dtype).to(values.dtype)


def narrower(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_has_integers, together=False):
        what = f"the positions{site.where}" if site.op.name == "arange" else site.op.place
        for dtype, exact in ((torch.bfloat16, 256), (torch.float16, 2048)):
            text = f"it rounds {what or 'its input'} to {dtype_name(dtype)}, exact up to {exact}"
            yield text, site.alter(_integers_rounded, dtype)
    for site in experiments.sites(_widens):
        text = f"it stays in {dtype_name(site.op.floats[0].dtype)}{site.where}"
        alteration = site.alter(lambda op: op.args[0] if op.name in CASTS else op.run(dtype=None))
        yield f"{text} where the reference widens to float32", alteration
    if any(_is_product(op) and op.floats[0].dtype == torch.float32 for op in experiments.ops):
        text = "it multiplies in TF32, whose operands keep 10 bits as in float16"
        for narrow in (partial(_tf32, True), partial(_tf32, False)):
            yield text, Alteration(_is_product, partial(_rounding, narrow, _OPERANDS))
    finest = min(rounding_unit(tensor.dtype) for op in experiments.ops for tensor in op.floats)
    dtypes = [
        d for d in (torch.bfloat16, torch.float16, torch.float32) if rounding_unit(d) > finest
    ]
    # First the dtype whose rounding is nearest to the gap.
    for dtype in sorted(dtypes, key=lambda d: abs(math.log(rounding_unit(d) / experiments.gap))):
        yield from _in_dtype(experiments, dtype)


def _in_dtype(experiments: Experiments, dtype: torch.dtype) -> Hypotheses:
    name, narrow, of = dtype_name(dtype), partial(_rounded, dtype), ""
    if experiments.failure.backward:
        narrow, of = partial(on_gradient, narrow), "the gradient of "
    for text, matches, parts in (
        (f"it computes {of}everything in {name}", _computes, _EVERYTHING),
        (f"it computes {of}everything in {name}", _computes, ("activations", "result")),
        (f"it computes {of}its matrix products in {name}", _is_product, _EVERYTHING),
        (f"it rounds {of}its products' operands to {name}", _is_product, _OPERANDS),
        (f"it rounds {of}its weights to {name}", lambda op: bool(op.floats), ("weights",)),
    ):
        yield text, Alteration(matches, partial(_rounding, narrow, parts))
    for text, parts in (
        ("it rounds {} to {}", ("result",)),
        ("it computes {} in {}", _EVERYTHING),
        ("it computes {} from operands rounded to {}", _OPERANDS),
    ):
        for site in experiments.sites(_computes, together=False):
            boundary = site.op.name in BOUNDARIES
            if parts == ("result",) or not boundary:
                what = f"{of}{'its' if boundary else 'the result of'} {site.op.name}{site.where}"
                yield text.format(what, name), site.alter(_rounding, narrow, parts)
