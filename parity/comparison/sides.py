"""Builds a spec's model and its inputs, and from them a runner for either side."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from parity.comparison.memory_plan import demand_of, plan_memory
from parity.comparison.model import Model, draw_example
from parity.comparison.tensor_files import read_tensors, with_inputs
from parity.core.errors import SpecError
from parity.core.registry import load
from parity.core.settings import plain, validate
from parity.report.progress import Progress
from parity.sides.devices import move_in_place, resolve_device, seed_generators
from parity.sides.example import Example
from parity.sides.process.runner import ProcessRunner
from parity.sides.runner import Placement, Runner, running
from parity.sides.torch.built import BuiltRunner
from parity.sides.torch.copying import private_copy
from parity.sides.torch.weights.sharing import can_be_shared
from parity.sides.torch.weights.storage import STREAMED, stored_copy, storing_new_weights
from parity.spec.cases import Case, expand
from parity.spec.resolve import resolve_config
from parity.spec.schema import Spec

_DUMP = "parity.dumps.side:make_runner"
_KERNELBENCH = "parity.models.kernelbench.model:solution_runner"


def build_side(spec: dict[str, Any], role: str) -> tuple[Runner, Example]:
    """Called in another process, to build a side there. Neither side is run."""
    case = expand([validate(Spec, spec)])[0]
    sides = Sides(case, Progress())
    return sides.runner(case, role), sides.example


class Sides:
    def __init__(self, case: Case, progress: Progress) -> None:
        self._progress, self._seed = progress, case.spec.seed
        self._dtype: torch.dtype = getattr(torch, case.spec.dtype)
        with running(progress, "reference", "build"):
            seed_generators(self._seed, torch.device("cpu"))
            self.model: Model = load(case.family.model)(case)
        outline = self.model.outline()
        self.plain = self._module("reference", {}) if outline is None else outline
        self.example = self._example(case)
        self.placement = self._plan(case, self.plain)
        self.plain = self.plain if outline is None else self._module("reference", {})

    def _plan(self, case: Case, module: nn.Module) -> Placement:
        own_copy = case.candidate.implementation.user_code or case.candidate.spec.config
        demand = demand_of(
            module,
            self.example,
            self._dtype,
            case.checks,
            automatic=case.spec.tolerance == "auto",
            copies=any(weight.is_meta for weight in module.parameters()) + bool(own_copy),
        )
        return plan_memory(demand, resolve_device(case.devices[0]))

    def _example(self, case: Case) -> Example:
        with running(self._progress, "reference", "build"):
            example = draw_example(self.model, case.inputs)
            if path := case.spec.data.inputs:
                example = with_inputs(self.model, example, read_tensors(path, "data.inputs"))
            return example.to(dtype=self._dtype)

    def _module(self, role: str, overrides: Mapping[str, Any]) -> nn.Module:
        with running(self._progress, role, "build"):
            seed_generators(self._seed, torch.device("cpu"))
            user_code = self.model.case.family.user_code
            with nullcontext() if user_code else storing_new_weights(self._dtype):
                module = self.model.module(overrides)
            large = sum(weight.numel() for weight in module.parameters()) >= STREAMED

            def own(name: str, tensor: torch.Tensor) -> torch.Tensor:
                if not (large and can_be_shared(tensor)):
                    return tensor.clone()
                return tensor if tensor.dtype == self._dtype else stored_copy(tensor, self._dtype)

            # The function may return the same module each time, and casting is done in place.
            return self.model.cast(private_copy(module, own) if user_code else module, self._dtype)

    def _overridden(self, role: str, overrides: Mapping[str, Any]) -> nn.Module:
        """The plain module under a side's own config, holding the same weights."""
        module, source = self._module(role, overrides), dict(self.plain.named_parameters())
        for name, parameter in module.named_parameters():
            if name in source and source[name].shape != parameter.shape:
                raise SpecError.at(
                    f"{role}.config",
                    f"{dict(overrides)} makes {name} {list(parameter.shape)} on this side and "
                    f"{list(source[name].shape)} on the other, so they cannot share weights. "
                    "Set it in config, for both sides.",
                )
        source = dict(self.plain.named_parameters(remove_duplicate=False))
        for name, parameter in module.named_parameters():
            if name in source:
                move_in_place(parameter, source[name].detach())
        return module

    def runner(self, case: Case, role: str, *, apart: bool = False) -> Runner:
        """With `apart`, none of the side's own code is run in this process."""
        side = case.reference if role == "reference" else case.candidate
        overrides = side.spec.config
        config = resolve_config(case.family, case.spec, overrides, f"{role}.config")
        settings = {
            "config": config.model_dump(exclude_unset=bool(case.spec.pretrained)),
            "options": side.options.model_dump(exclude={"target"}),
            "optimizer": side.spec.optimizer,
            "distributed": {"ranks": side.spec.ranks} if side.spec.ranks else {},
        }
        local = BuiltRunner(
            role=role,
            name=side.label,
            implementation=side.implementation,
            plain=self._overridden(role, overrides) if overrides else self.plain,
            device=resolve_device(side.spec.device or case.spec.device),
            dtype=self._dtype,
            seed=self._seed,
            train=case.spec.mode == "train",
            placement=self.placement,
            settings={**self.model.facts()}
            | {
                f"{block}.{key}": plain(value)
                for block, values in settings.items()
                for key, value in values.items()
                # A table of class labels is no setting, and can be most of the report.
                if len(str(value)) <= 200
            },
            optimizer=side.spec.optimizer,
            contract=side.spec.contract,
            progress=self._progress,
            options=side.options,
            example=self.example,
            recast=self.model.cast,
            requested_map=side.spec.weights,
        )
        if side.spec.dump:
            dumped: Runner = load(_DUMP)(local, side.spec.dump)
            return dumped
        if apart:
            spec: dict[str, Any] = case.spec.to_data() | {"data": {}}
            return ProcessRunner.start(local, partial(build_side, spec, role), None)
        if side.spec.ranks and side.spec.python:
            from parity.comparison.over_ranks import runner_of_spec  # It takes a second to import.

            own = {"config": side.spec.config}
            alone: dict[str, Any] = {
                "reference": own,
                "candidate": side.spec.python,
                "checks": None,
                "data": {},
            }
            spec = case.spec.to_data() | alone | {"device": "cpu"}
            factory = partial(build_side, spec, "reference")
            return runner_of_spec(local, self.example, side.spec.ranks, factory, side.spec.python)
        if side.spec.environment:
            there = side.spec.model_dump(mode="json", exclude={"environment", "contract"}) | {
                "name": side.label
            }
            alone = {"reference": there, "candidate": there, "matrix": {}, "data": {}}
            factory = partial(build_side, case.spec.to_data() | alone, "reference")
            return ProcessRunner.start(local, factory, side.spec.environment)
        if side.spec.kernelbench:
            solution: Runner = load(_KERNELBENCH)(self.model, local, side.spec.kernelbench)
            return solution
        return load(make)(local) if (make := side.implementation.runner) else local
