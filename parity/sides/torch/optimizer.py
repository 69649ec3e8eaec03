"""Makes the training check's optimisers, and steps one on given gradients."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.core.user_code import load_function
from parity.sides.request import Weights
from parity.sides.result import Key, Result
from parity.sides.torch.arithmetic.widening import Widening
from parity.spec.optimizer import OptimizerSettings

#: From gradients, to the `weight`s and the optimiser's `state` after one more step on them.
Steps = Callable[[Weights], Result]


def make_optimizer(settings: OptimizerSettings, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    if settings.python:
        made: torch.optim.Optimizer = _users_optimizer(settings.python, settings, list(weights))
        return made
    options: dict[str, Any] = {"lr": settings.lr, "foreach": settings.implementation == "foreach"}
    if settings.implementation == "fused":
        options = {"lr": settings.lr, "fused": True}
    if settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, momentum=settings.momentum, **options)
    return torch.optim.AdamW(weights, betas=settings.betas, eps=settings.eps, **options)


def _users_optimizer(target: str, settings: OptimizerSettings, weights: list[Tensor]) -> Any:
    function = load_function(target, "optimizer.python")
    given = settings.model_dump(exclude={"optimizer", "python", "implementation"})
    named = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in named.values()):
        wanted = {"lr", *named, *settings.model_dump(exclude_defaults=True)}
    else:
        wanted = set(named)
    if settings.weight_decay is None:  # Torch's own default, which the other side gets.
        given["weight_decay"] = 0.01 if settings.optimizer == "adamw" else 0.0
    made = function(weights, **{key: value for key, value in given.items() if key in wanted})
    if not callable(getattr(made, "step", None)):
        raise Refusal(f"its optimiser's function returned {type(made).__name__}, which has no step")
    return made


def step(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
    """In float64, the state that it asks for in float32 is widened too."""
    with Widening(dtype, Result()).active() if dtype == torch.float64 else nullcontext():
        optimizer.step()


def state_of(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The numbers that it keeps for one weight."""
    state = getattr(optimizer, "state", {}).get(weight, {})
    return {
        str(key): value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value)
        for key, value in state.items()
        if isinstance(value, Tensor | int | float)
    }


def state_key(name: str, weight: str) -> Key:
    return Key("state", f"{name} of {weight}")


class PlainSteps:
    """On copies of the plain module's parameters."""

    def __init__(
        self,
        settings: OptimizerSettings,
        weights: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._dtype = dtype
        self._weights = {
            name: nn.Parameter(weight.detach().to(device).to(dtype, copy=True))
            for name, weight in weights.items()
            if weight.requires_grad
        }
        self.optimizer = make_optimizer(settings, self._weights.values())

    def step(self, gradients: Weights) -> Result:
        for name, weight in self._weights.items():
            given = gradients.get(name)
            weight.grad = None if given is None else torch.empty_like(weight).copy_(given)
        step(self.optimizer, self._dtype)
        result = Result()
        for name, weight in self._weights.items():
            result.tensors[Key("weight", name)] = weight.detach().clone()
            state = state_of(self.optimizer, weight)
            result.tensors |= {state_key(key, name): value for key, value in state.items()}
        return result
