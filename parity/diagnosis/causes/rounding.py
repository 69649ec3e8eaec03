"""An intermediate that is held in a narrower dtype than in the reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.operations import CASTS, DISCRETE_INPUT, INPUT, OUTPUT, Alteration, Op
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.sides.example import cast
from parity.sides.torch.tf32 import as_tf32

_PRODUCTS = ("linear", "matmul", "bmm", "mm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d")
Round = Callable[[Any], Any]


def _rounded(dtype: torch.dtype, value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return cast(value, dtype).to(value.dtype)


def _tf32(nearest: bool, value: Tensor) -> Tensor:
    return value + (as_tf32(value.detach(), nearest=nearest) - value.detach())


def _gradient_rounded(dtype: torch.dtype, value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.requires_grad:
        return value
    copy = value.clone()
    copy.register_hook(partial(_rounded, dtype))
    return copy


def _result(narrow: Round, op: Op) -> Any:
    return narrow(op.run())


def _operands(narrow: Round, op: Op) -> Any:
    return op.with_floats(narrow).run()


def _throughout(narrow: Round, op: Op) -> Any:
    """A narrow kernel sums in float32, so it differs only by rounding on the way in and out."""
    return narrow(op.with_floats(narrow).run())


def _activations(narrow: Round, op: Op) -> Any:
    return narrow(op.with_floats(lambda t: t if isinstance(t, nn.Parameter) else narrow(t)).run())


def _weights(narrow: Round, op: Op) -> Any:
    return op.with_floats(lambda t: narrow(t) if isinstance(t, nn.Parameter) else t).run()


def _computes(op: Op) -> bool:
    return op.computes


def _is_product(op: Op) -> bool:
    return op.name in _PRODUCTS


def _widens(op: Op) -> bool:
    asked = op.name == "float" or any(v is torch.float32 for v in (*op.args, *op.kwargs.values()))
    known = op.name in CASTS or op.name in ("softmax", "log_softmax")
    return asked and known and bool(op.floats) and op.floats[0].dtype.itemsize == 2


def _stays_narrow(op: Op) -> Any:
    return op.args[0] if op.name in CASTS else op.with_argument(9, "dtype", None).run()


def _dtypes(experiments: Experiments) -> list[torch.dtype]:
    """Those narrower than the module computes in, the likeliest for this gap first."""
    finest = min(rounding_unit(tensor.dtype) for op in experiments.ops for tensor in op.floats)
    options = (torch.bfloat16, torch.float16, torch.float32)
    narrower = [dtype for dtype in options if rounding_unit(dtype) > finest]
    return sorted(
        narrower,
        key=lambda d: max(rounding_unit(d) / experiments.gap, experiments.gap / rounding_unit(d)),
    )


def _has_integers(op: Op) -> bool:
    return op.name == "arange" or (op.name == DISCRETE_INPUT and op.args[0].dtype != torch.bool)


def _integers_rounded(dtype: torch.dtype, op: Op) -> Tensor:
    values: Tensor = op.run()
    return values.to(dtype).to(values.dtype)


def narrower(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_has_integers, together=False):
        what = f"the positions{site.where}" if site.op.name == "arange" else site.op.place
        for dtype, exact in ((torch.bfloat16, 256), (torch.float16, 2048)):
            text = f"it rounds {what or 'its input'} to {dtype_name(dtype)}, exact up to {exact}"
            apply = partial(_integers_rounded, dtype)
            yield Hypothesis(text, Alteration(_has_integers, apply, site.numbers))
    for site in experiments.sites(_widens):
        text = f"it stays in {dtype_name(site.op.floats[0].dtype)}{site.where}"
        alteration = Alteration(_widens, _stays_narrow, site.numbers)
        yield Hypothesis(f"{text} where the reference widens to float32", alteration)
    if any(_is_product(op) and op.floats[0].dtype == torch.float32 for op in experiments.ops):
        text = "it multiplies in TF32, whose operands keep 10 bits as in float16"
        for nearest in (True, False):
            alteration = Alteration(_is_product, partial(_operands, partial(_tf32, nearest)))
            yield Hypothesis(text, alteration)
    for dtype in _dtypes(experiments):
        name = dtype_name(dtype)
        narrow = partial(_gradient_rounded if experiments.failure.backward else _rounded, dtype)
        of = "the gradient of " if experiments.failure.backward else ""
        for text, matches, way in (
            (f"it computes {of}everything in {name}", _computes, _throughout),
            (f"it computes {of}everything in {name}", _computes, _activations),
            (f"it computes {of}its matrix products in {name}", _is_product, _throughout),
            (f"it rounds {of}its products' operands to {name}", _is_product, _operands),
            (f"it rounds {of}its weights to {name}", lambda op: bool(op.floats), _weights),
        ):
            yield Hypothesis(text, Alteration(matches, partial(way, narrow)))
        for text, way in (
            ("it rounds {} to {}", _result),
            ("it computes {} in {}", _throughout),
            ("it computes {} from operands rounded to {}", _operands),
        ):
            for site in experiments.sites(_computes, together=False):
                boundary = site.op.name in (INPUT, OUTPUT)
                if way is _result or not boundary:
                    what = f"its {site.op.name}" if boundary else f"the result of {site.op.name}"
                    alteration = Alteration(_computes, partial(way, narrow), site.numbers)
                    yield Hypothesis(text.format(of + what + site.where, name), alteration)
