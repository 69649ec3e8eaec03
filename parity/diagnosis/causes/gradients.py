"""Causes that leave forward as it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.diagnosis.causes.norms import is_layer_norm, layer_norm_with
from parity.sides.torch.alterations import (
    BOUNDARIES,
    OUTPUT,
    Alteration,
    Op,
    on_gradient,
    on_tensors,
)

_BINARY = ("add", "sub", "mul", "div", "truediv", "matmul", "bmm")
# Fused attention is most often wrong at its softmax, and a norm at its statistics.
_LIKELY = ("softmax", "mean", "var", "rsqrt", "sqrt")


def _times(factor: float, tensor: Any) -> Any:
    return on_gradient(lambda gradient: gradient * factor, tensor)


def _of_weights(weights: list[Tensor], factor: float) -> Alteration:
    return replace(on_tensors(dict.fromkeys(weights, partial(_times, factor))), everywhere=True)


def _of_result(factor: float, op: Op) -> Any:
    return _times(factor, op.run())


def _of_operand(position: int, factor: float, op: Op) -> Any:
    return op.with_argument(position, "", _times(factor, op.args[position])).run()


def _has_gradient(op: Op) -> bool:
    return op.computes and any(tensor.requires_grad for tensor in op.floats)


def _joins_two(op: Op) -> bool:
    tracked = [a for a in op.args[:2] if isinstance(a, Tensor) and a.requires_grad]
    return op.name in _BINARY and len(tracked) == 2 and not op.in_place


def _gradients(experiments: Experiments) -> Iterator[tuple[str, Callable[[float], Alteration]]]:
    """Each gradient that could be wrong, and how to multiply it by a factor."""
    sites = partial(experiments.sites, together=False)
    if {key.kind for key in experiments.differing} == {"param_grad"}:
        names, tensors = [key.name for key in experiments.differing], experiments.instance.tensors
        which = f"{names[0]} and {len(names) - 1} others" if names[2:] else " and ".join(names)
        yield f"of {which}", partial(_of_weights, [tensors[n] for n in names if n in tensors])
    for site in sites(lambda op: op.name in BOUNDARIES and _has_gradient(op)):
        yield f"of its {site.op.name} {site.op.place}".strip(), partial(site.alter, _of_result)
    inside = sites(lambda op: op.name not in BOUNDARIES and _has_gradient(op))
    for site in sorted(inside, key=lambda site: site.op.name not in _LIKELY):
        yield f"through {site.op.name}{site.where}", partial(site.alter, _of_result)
    # A tensor that is used twice, as in a residual, may lose only one of its gradients.
    for site in sites(_joins_two):
        for position, word in enumerate(("first", "second")):
            label = f"of the {word} operand of {site.op.name}{site.where}"
            yield label, partial(site.alter, _of_operand, position)


def _detached(parts: str, x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    mean = mean.detach() if "mean" in parts else mean
    return (x - mean) * ((variance.detach() if "variance" in parts else variance) + eps).rsqrt()


def scaled(experiments: Experiments) -> Hypotheses:
    for label, make in _gradients(experiments):
        if (factor := fit(experiments, make, given=1, first=0)) is not None:
            fate = f"scaled by {factor_text(factor)}" if factor else "detached"
            yield f"the gradient {label} is {fate}", make(factor)
    for site in experiments.sites(is_layer_norm):
        for parts in ("mean and variance", "mean", "variance"):
            text = f"the gradient of the norm's {parts}{site.where} is detached"
            yield text, site.alter(layer_norm_with, partial(_detached, parts))


def upstream_ignored(experiments: Experiments) -> Hypotheses:
    """A fused loss may make its gradients in forward, as if 1 were to come from above."""
    text = "the loss ignores its upstream gradient, and takes it to be 1"
    return experiments.at_each_site(
        lambda op: op.name == OUTPUT and op.args[0].numel() == 1 and _has_gradient(op),
        {text: lambda op: on_gradient(torch.ones_like, op.args[0])},
    )
