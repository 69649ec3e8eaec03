"""Causes in norms."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.fitting import fit
from parity.diagnosis.causes.operations import Alteration, Op

# By function: where its epsilon is among the arguments, and the default.
_EPSILONS = {
    "layer_norm": (4, 1e-5),
    "rms_norm": (3, torch.finfo(torch.float64).eps),
    "group_norm": (4, 1e-5),
    "batch_norm": (7, 1e-5),
    "instance_norm": (7, 1e-5),
    "normalize": (3, 1e-12),
}
# In a norm that is written by hand, a number up to this that is added to a tensor.
_LARGEST = 1e-2


def _epsilon_of(op: Op) -> float | None:
    if op.name in _EPSILONS:
        position, default = _EPSILONS[op.name]
        given = op.argument(position, "eps")
        return default if given is None else float(given)
    number = op.argument(1, "other") if op.name == "add" else None
    return number if isinstance(number, float) and 0 < number <= _LARGEST else None


def _has_epsilon(op: Op) -> bool:
    return _epsilon_of(op) is not None


def _with_epsilon(sites: frozenset[int] | None, value: float) -> Alteration:
    def apply(op: Op) -> Tensor:
        place = (_EPSILONS[op.name][0], "eps") if op.name in _EPSILONS else (1, "other")
        # torch refuses a batch norm with none at all.
        result: Tensor = op.with_argument(*place, value or 1e-300).run()
        return result

    return Alteration(_has_epsilon, apply, sites)


def epsilon(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_has_epsilon):
        given, make = _epsilon_of(site.op) or 0.0, partial(_with_epsilon, site.numbers)
        value = fit(experiments, make, given=given, first=given + 1e-6, lowest=0)
        if value is not None:
            yield Hypothesis(f"epsilon is {value:g}{site.where}, not {given:g}", make(value))


Normalise = Callable[[Tensor, list[int], float], Tensor]


def _centred(x: Tensor, axes: list[int]) -> Tensor:
    return x - x.mean(axes, keepdim=True)


def _by_rms(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()


def _unbiased(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return _centred(x, axes) * (x.var(axes, keepdim=True) + eps).rsqrt()


def _outside(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return _centred(x, axes) / (x.std(axes, keepdim=True, correction=0) + eps)


def _both(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return _centred(x, axes) / (x.std(axes, keepdim=True) + eps)


_FORMULAS: dict[str, Normalise] = {
    "the norm{} divides the variance by n - 1, not n": _unbiased,
    "the norm{} adds its epsilon outside the square root": _outside,
    "the norm{} divides by the unbiased standard deviation plus epsilon": _both,
    "the norm{} does not subtract the mean": _by_rms,
}


def layer_norm_with(normalise: Normalise, op: Op) -> Tensor:
    x, eps = op.args[0], _epsilon_of(op) or 0.0
    if grouped := op.name == "group_norm":
        groups = x.reshape(len(x), op.argument(1, "num_groups"), -1)
        result = normalise(groups, [-1], eps).view(x.shape).movedim(1, -1)
    else:
        shape = op.argument(1, "normalized_shape")
        result = normalise(x, list(range(-(1 if isinstance(shape, int) else len(shape)), 0)), eps)
    weight, bias = op.argument(2, "weight"), op.argument(3, "bias")
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.movedim(-1, 1) if grouped else result


def is_layer_norm(op: Op) -> bool:
    """A group norm is a layer norm of each group."""
    return op.name in ("layer_norm", "group_norm")


def _root_apart(op: Op) -> Tensor:
    """What, under the root that follows it, gives `sqrt(x) + eps`."""
    result: Tensor = (op.args[0].sqrt() + _epsilon_of(op)).square()
    return result


def _adds_epsilon(op: Op) -> bool:
    return op.name == "add" and _has_epsilon(op)


def formula(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(is_layer_norm):
        for text, normalise in _FORMULAS.items():
            apply = partial(layer_norm_with, normalise)
            yield Hypothesis(
                text.format(site.where), Alteration(is_layer_norm, apply, site.numbers)
            )
    for site in experiments.sites(_adds_epsilon):
        text = f"the norm{site.where} adds its epsilon outside the square root"
        yield Hypothesis(text, Alteration(_adds_epsilon, _root_apart, site.numbers))
