"""Causes in norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.diagnosis.causes.fitting import fit
from parity.sides.torch.alterations import Op, named

# By function: where its epsilon is among the arguments, and the default.
_EPSILONS = {
    "layer_norm": (4, 1e-5),
    "rms_norm": (3, torch.finfo(torch.float64).eps),
    "group_norm": (4, 1e-5),
    "batch_norm": (7, 1e-5),
    "instance_norm": (7, 1e-5),
    "normalize": (3, 1e-12),
}
#: In code that is written by hand, an added number up to this is taken for an epsilon.
LARGEST_EPSILON = 1e-2
#: A group norm is a layer norm of each group.
is_layer_norm = named("layer_norm", "group_norm")


def _epsilon_of(op: Op) -> float | None:
    if op.name in _EPSILONS:
        position, default = _EPSILONS[op.name]
        given = op.argument(position, "eps")
        return default if given is None else float(given)
    number = op.argument(1, "other") if op.name == "add" else None
    return number if isinstance(number, float) and 0 < number <= LARGEST_EPSILON else None


def _with_epsilon(value: float, op: Op) -> Any:
    place = (_EPSILONS[op.name][0], "eps") if op.name in _EPSILONS else (1, "other")
    return op.with_argument(*place, value or 1e-300).run()  # `batch_norm` refuses 0.


def epsilon(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(lambda op: _epsilon_of(op) is not None):
        given, make = _epsilon_of(site.op) or 0.0, partial(site.alter, _with_epsilon)
        value = fit(experiments, make, given=given, first=given + 1e-6, lowest=0)
        if value is not None:
            yield f"epsilon is {value:g}{site.where}, not {given:g}", make(value)


def layer_norm_with(normalise: Callable[[Tensor, Tensor, Tensor, float], Tensor], op: Op) -> Any:
    """`normalise` takes rows, their mean, their variance and epsilon."""
    x, size, grouped = op.args[0], op.argument(1, "normalized_shape"), op.name == "group_norm"
    if grouped:
        rows = x.reshape(len(x), op.argument(1, "num_groups"), -1)
    else:
        rows = x.flatten(-1 if isinstance(size, int) else -len(size))
    variance, mean = rows.var(-1, keepdim=True, correction=0), rows.mean(-1, keepdim=True)
    result = normalise(rows, mean, variance, _epsilon_of(op) or 0.0).reshape(x.shape)
    weight, bias = op.argument(2, "weight"), op.argument(3, "bias")
    result = result.movedim(1, -1) if grouped else result
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.movedim(-1, 1) if grouped else result


_OUTSIDE = "the norm{where} adds its epsilon outside the square root"
_FORMULAS: dict[str, Callable[[Tensor, Tensor, Tensor, float], Tensor]] = {
    "the norm{where} divides the variance by n - 1, not n": (
        lambda x, mean, _, eps: (x - mean) * (x.var(-1, keepdim=True) + eps).rsqrt()
    ),
    _OUTSIDE: lambda x, mean, _, eps: (x - mean) / (x.std(-1, keepdim=True, correction=0) + eps),
    "the norm{where} divides by the unbiased standard deviation plus epsilon": (
        lambda x, mean, _, eps: (x - mean) / (x.std(-1, keepdim=True) + eps)
    ),
    "the norm{where} does not subtract the mean": (
        lambda x, mean, variance, eps: x * (variance + mean.square() + eps).rsqrt()
    ),
}


def formula(experiments: Experiments) -> Hypotheses:
    changes = {text: partial(layer_norm_with, each) for text, each in _FORMULAS.items()}
    yield from experiments.at_each_site(is_layer_norm, changes)
    # In a norm written by hand, the root that follows turns this into `sqrt(x) + eps`.
    yield from experiments.at_each_site(
        lambda op: op.name == "add" and _epsilon_of(op) is not None,
        {_OUTSIDE: lambda op: (op.args[0].sqrt() + _epsilon_of(op)).square()},
    )
