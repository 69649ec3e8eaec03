"""Optimisers for the training check, and one side training on its own."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from parity.checks.settings import TrainingSettings
from parity.core.settings import validate
from parity.runners.example import Example
from parity.runners.inputs import private_inputs
from parity.runners.request import call_once
from parity.runners.result import Key, Result
from parity.runners.runner import Runner
from parity.spec.optimizer import OptimizerSettings

State = Mapping[str, Any]


def settings_for(side: Runner, training: TrainingSettings) -> OptimizerSettings:
    overrides = validate(OptimizerSettings, side.optimizer).model_dump(exclude_unset=True)
    return validate(OptimizerSettings, training.model_dump(exclude={"steps"}) | overrides)


def make_optimizer(settings: OptimizerSettings, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": settings.lr, "foreach": settings.implementation == "foreach"}
    if settings.implementation == "fused":
        options = {"lr": settings.lr, "fused": True}
    if settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, momentum=settings.momentum, **options)
    return torch.optim.AdamW(weights, betas=settings.betas, eps=settings.eps, **options)


def update_from(
    settings: OptimizerSettings, weight: Tensor, gradient: Tensor, state: State, dtype: torch.dtype
) -> Tensor:
    """How far one step from this state moves this weight. Nothing given is changed."""
    moved = weight.detach().to(dtype, copy=True)
    moved.grad = gradient.to(dtype, copy=True).contiguous()
    optimizer = make_optimizer(settings, [moved])
    # With another kind of optimiser the state means nothing, and the first step already differs.
    if ("exp_avg" in state) == (settings.optimizer == "adamw"):
        optimizer.state[moved] = {
            key: value.to(moved.device if settings.implementation == "fused" else "cpu", copy=True)
            if key == "step"
            else value.to(dtype, copy=True)
            for key, value in state.items()
            if value is not None
        }
    optimizer.step()
    return moved.sub_(weight.detach())


class Trajectory:
    """One side training its own parameters. In 16 bits the optimiser keeps float32 masters, as
    mixed-precision training does: AdamW's epsilon is zero in float16."""

    def __init__(
        self, side: Runner, settings: OptimizerSettings, example: Example, dtype: torch.dtype | None
    ) -> None:
        self.instance, self.example = side.instance(dtype, writable=True), example
        self.trained = {n: t for n, t in self.instance.tensors.items() if t.requires_grad}
        self.masters = {
            name: tensor.detach().float() if tensor.element_size() <= 2 else tensor.detach()
            for name, tensor in self.trained.items()
        }
        with self.instance.running("training"):
            self.optimizer = make_optimizer(settings, list(self.masters.values()))

    def loss_and_gradients(self) -> float:
        inputs, _ = private_inputs(self.example.to(self.instance.device, self.instance.dtype))
        with self.instance.running("training"), self.instance.arithmetic(Result()):
            loss = call_once(self.instance.module, inputs)["loss"]
            if loss.requires_grad:
                loss.backward()
        for name, tensor in self.trained.items():
            master, gradient, tensor.grad = self.masters[name], tensor.grad, None
            master.grad = None if gradient is None else gradient.to_dense().to(master.dtype)
        return float(loss.detach())

    def adopt(self, results: Result) -> float:
        """Take the loss and gradients from a pass of the plain module on these very weights."""
        for name, master in self.masters.items():
            gradient = results.tensors.get(Key("param_grad", name))
            master.grad = None if gradient is None else gradient.to(master.dtype, copy=True)
        return float(results.outputs["loss"])

    @torch.no_grad()
    def step(self) -> None:
        with self.instance.running("training"):
            self.optimizer.step()
        for name, tensor in self.trained.items():
            if tensor.element_size() <= 2:
                tensor.copy_(self.masters[name])

    def under_plain_names(
        self, values: Mapping[str, Tensor], *, add: bool = False
    ) -> dict[str, Tensor]:
        found = self.instance.as_plain(values, add=add)
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def weights(self) -> dict[str, Tensor]:
        return self.under_plain_names(self.masters)

    def gradients(self) -> dict[str, Tensor]:
        found = {name: m.grad for name, m in self.masters.items() if m.grad is not None}
        return self.under_plain_names(found, add=True)

    def states(self) -> dict[str, dict[str, Tensor]]:
        """The optimiser's state for each of the plain module's parameters."""
        by_name = {
            name: self.optimizer.state.get(master, {}) for name, master in self.masters.items()
        }
        states: dict[str, dict[str, Tensor]] = {name: {} for name in self.weights()}
        for key in {key for state in by_name.values() for key in state}:
            values = {
                name: state[key] for name, state in by_name.items() if state.get(key) is not None
            }
            if key == "step":
                values = dict.fromkeys(states, next(iter(values.values())))
            for name, value in (
                values if key == "step" else self.under_plain_names(values)
            ).items():
                states[name][key] = value
        return states
