"""Optimisers for the training check, and one side training on its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parity.checks.settings import TrainingSettings
from parity.core.settings import validate
from parity.judge.auto import judge
from parity.judge.dtypes import dtype_name, float64_device
from parity.judge.evidence import Evidence
from parity.judge.sample import Sample
from parity.judge.statistics import size_of
from parity.report.tensors import TensorRow
from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.request import Request, call_once
from parity.sides.result import Result
from parity.sides.runner import Runner
from parity.sides.torch.optimizer import make_optimizer
from parity.spec.optimizer import OptimizerSettings

State = Mapping[str, Any]
# A real step is often less than one rounding of the weight, and then rightly moves nothing. So the
# learning rate is raised until the step is this share of the weight: 64 roundings in bfloat16.
_STEP_SHARE = 0.25


def settings_for(side: Runner, training: TrainingSettings) -> OptimizerSettings:
    overrides = validate(OptimizerSettings, side.optimizer).model_dump(exclude_unset=True)
    overrides = {"python": None} | overrides if "optimizer" in overrides else overrides
    return validate(OptimizerSettings, training.model_dump(exclude={"steps"}) | overrides)


def update_from(
    settings: OptimizerSettings,
    weight: Tensor,
    gradient: Tensor,
    state: State,
    dtype: torch.dtype,
    rate_factor: float = 1.0,
) -> Tensor:
    """How far one step from this state moves this weight. Nothing given is changed."""
    moved = nn.Parameter(weight.detach().to(dtype, copy=True))
    moved.grad = gradient.to(dtype, copy=True).contiguous()
    optimizer = make_optimizer(settings, [moved])
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * rate_factor
    # With another kind of optimiser the state means nothing, and the first step already differs.
    if state and ("exp_avg" in state) == (settings.optimizer == "adamw"):
        optimizer.state[moved] = {
            key: value.to(moved.device if settings.implementation == "fused" else "cpu", copy=True)
            if key == "step"
            else value.to(dtype, copy=True)
            for key, value in state.items()
        }
    optimizer.step()
    return moved.detach().sub_(weight.detach())


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """In 16 bits the optimiser keeps float32 masters, as mixed-precision training does: AdamW's
    epsilon is zero in float16."""
    return torch.promote_types(dtype, torch.float32)


class RemoteTrajectory:
    """A side that is not in this process, training by requests."""

    def __init__(self, side: Runner, settings: OptimizerSettings, example: Example) -> None:
        self._side, self._example = side, example
        self._step = side.optimizer_steps(settings, master_dtype(side.dtype))
        self._weights: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}

    def loss_and_gradients(self) -> float:
        weights = {name: t.to(self._side.weights[name].dtype) for name, t in self._weights.items()}
        request = Request(example=self._example, weights=weights, grad=True, backward=True)
        result = self._side.run(request)
        self._gradients = result.of_kind("param_grad")
        return float(result.outputs["loss"])

    def step(self) -> None:
        self._weights = self._step(self._gradients).of_kind("weight")

    def weights(self) -> dict[str, Tensor]:
        return self._weights


class Trajectory:
    """One side training its own parameters."""

    def __init__(
        self, side: Runner, settings: OptimizerSettings, example: Example, dtype: torch.dtype | None
    ) -> None:
        self.instance, self.example = side.instance(dtype, writable=True), example
        self.trained = {n: t for n, t in self.instance.tensors.items() if t.requires_grad}
        self.masters = {
            name: nn.Parameter(tensor.detach().to(master_dtype(tensor.dtype)))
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
        return self.instance.map.as_plain(values, self.instance.plain, add=add)

    def weights(self) -> dict[str, Tensor]:
        return self.under_plain_names({name: m.detach() for name, m in self.masters.items()})

    def gradients(self) -> dict[str, Tensor]:
        found = {name: m.grad for name, m in self.masters.items() if m.grad is not None}
        return self.under_plain_names(found, add=True)

    def states(self) -> dict[str, dict[str, Tensor]]:
        """The optimiser's state for each of the plain module's parameters."""
        own = {name: self.optimizer.state.get(master, {}) for name, master in self.masters.items()}
        states: dict[str, dict[str, Tensor]] = {name: {} for name in self.weights()}
        for key in {key for state in own.values() for key in state}:
            values = {n: state[key] for n, state in own.items() if state.get(key) is not None}
            count = dict.fromkeys(states, next(iter(values.values())))
            for name, value in (count if key == "step" else self.under_plain_names(values)).items():
                states[name][key] = value
        return states


def narrow_update_row(
    side: Runner,
    name: str,
    weight: Tensor,
    gradient: Tensor,
    settings: list[OptimizerSettings],
    dtype: torch.dtype,
) -> TensorRow | None:
    """One step on 16-bit weights, against the reference's optimiser as a plain loop. The rest of
    the check steps float32 master weights, but an optimiser's 16-bit kernel is other code."""
    reference = settings[0].model_copy(update={"implementation": "loop"})
    if dtype.itemsize > 2 or reference == settings[1] or not (size := size_of(gradient)):
        return None
    # Kept away from zero, since the square of a small gradient is zero in float16.
    gradient = (gradient / size + torch.where(gradient < 0, -0.25, 0.25)).to(dtype)
    weight, wide = weight.to(dtype), float64_device(weight.device)

    def oracle(factor: float) -> Tensor:
        return update_from(reference, weight.to(wide), gradient.to(wide), {}, torch.float64, factor)

    if not (step := size_of(oracle(1))):
        return None
    factor = _STEP_SHARE * (size_of(weight) or 1.0) / step
    with side.running("training"):
        found = side.call(lambda _: update_from(settings[1], weight, gradient, {}, dtype, factor))
    sample = Sample(
        name=f"{name} in {dtype_name(dtype)}",
        kind="update",
        reference=update_from(reference, weight, gradient, {}, dtype, factor),
        candidate=found.to(weight.device),
    )
    return judge(sample, Evidence(oracle=oracle(factor).to(weight.device), dtype=dtype))
