"""Causes that leave forward as it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.diagnosis.causes.norms import is_layer_norm, layer_norm_with
from parity.diagnosis.causes.operations import INPUT, OUTPUT, Alteration, Op

Make = Callable[[float], Alteration]
_BINARY = ("add", "sub", "mul", "div", "truediv", "matmul", "bmm")


def _times(tensor: Any, factor: float) -> Any:
    """The same values, whose gradient is multiplied on its way back."""
    if not isinstance(tensor, Tensor) or not tensor.requires_grad:
        return tensor
    copy = tensor.clone()
    copy.register_hook(lambda gradient: gradient * factor)
    return copy


def _has_gradient(op: Op) -> bool:
    return any(tensor.requires_grad for tensor in op.floats)


def _of_weights(experiments: Experiments) -> Iterator[tuple[str, Make]]:
    if not experiments.differing or any(key.kind != "param_grad" for key in experiments.differing):
        return
    names = [key.name for key in experiments.differing]
    tensors = experiments.instance.tensors
    ids = {id(tensors[name]) for name in names if name in tensors}

    def make(factor: float) -> Alteration:
        def apply(op: Op) -> Any:
            return op.with_floats(lambda t: _times(t, factor) if id(t) in ids else t).run()

        return Alteration(lambda op: any(id(t) in ids for t in op.floats), apply, everywhere=True)

    listed = " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others"
    yield f"of {listed}", make


def _of_results(experiments: Experiments) -> Iterator[tuple[str, Make]]:
    def at_boundary(op: Op) -> bool:
        return op.name in (INPUT, OUTPUT) and _has_gradient(op)

    def inside(op: Op) -> bool:
        return op.computes and op.name not in (INPUT, OUTPUT) and _has_gradient(op)

    def make(matches: Callable[[Op], bool], sites: frozenset[int] | None, by: float) -> Alteration:
        return Alteration(matches, lambda op: _times(op.run(), by), sites)

    for site in experiments.sites(at_boundary, together=False):
        which = f" {site.op.place}" if site.op.place else ""
        yield f"of its {site.op.name}{which}", partial(make, at_boundary, site.numbers)
    # Fused attention is most often wrong at its softmax, and a norm at its statistics.
    likely = ("softmax", "mean", "var", "rsqrt", "sqrt")
    for site in sorted(
        experiments.sites(inside, together=False), key=lambda s: s.op.name not in likely
    ):
        yield f"through {site.op.name}{site.where}", partial(make, inside, site.numbers)


def _of_operands(experiments: Experiments) -> Iterator[tuple[str, Make]]:
    """A tensor that is used twice, as in a residual, may lose only one of its gradients."""

    def joins(op: Op) -> bool:
        tracked = [a for a in op.args[:2] if isinstance(a, Tensor) and a.requires_grad]
        return op.name in _BINARY and len(tracked) == 2 and not op.in_place

    def make(position: int, sites: frozenset[int] | None, factor: float) -> Alteration:
        def apply(op: Op) -> Any:
            return op.with_argument(position, "", _times(op.args[position], factor)).run()

        return Alteration(joins, apply, sites)

    for site in experiments.sites(joins, together=False):
        for position, word in enumerate(("first", "second")):
            label = f"of the {word} operand of {site.op.name}{site.where}"
            yield label, partial(make, position, site.numbers)


def _fixed_statistics(mean: bool, variance: bool, x: Tensor, axes: list[int], eps: float) -> Tensor:
    centre = x.mean(axes, keepdim=True)
    spread = (x.var(axes, keepdim=True, correction=0) + eps).rsqrt()
    return (x - (centre.detach() if mean else centre)) * (spread.detach() if variance else spread)


def upstream_ignored(experiments: Experiments) -> Iterator[Hypothesis]:
    """A fused loss may make its gradients in forward, as if 1 were to come from above."""

    def is_loss(op: Op) -> bool:
        return op.name == OUTPUT and op.args[0].numel() == 1 and _has_gradient(op)

    def apply(op: Op) -> Tensor:
        copy: Tensor = op.args[0].clone()
        copy.register_hook(torch.ones_like)
        return copy

    for site in experiments.sites(is_loss):
        text = "the loss ignores its upstream gradient, and takes it to be 1"
        yield Hypothesis(text, Alteration(is_loss, apply, site.numbers))


def scaled(experiments: Experiments) -> Iterator[Hypothesis]:
    for options in (_of_weights, _of_results, _of_operands):
        for label, make in options(experiments):
            if (factor := fit(experiments, make, given=1, first=0)) is not None:
                fate = f"scaled by {factor_text(factor)}" if factor else "detached"
                yield Hypothesis(f"the gradient {label} is {fate}", make(factor))
    parts = {"mean and variance": (True, True), "mean": (True, False), "variance": (False, True)}
    for site in experiments.sites(is_layer_norm):
        for label, fixed in parts.items():
            apply = partial(layer_norm_with, partial(_fixed_statistics, *fixed))
            alteration = replace(Alteration(is_layer_norm, apply), sites=site.numbers)
            yield Hypothesis(
                f"the gradient of the norm's {label}{site.where} is detached", alteration
            )
