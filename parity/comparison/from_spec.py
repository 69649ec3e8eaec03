"""Builds the two sides of a spec's case."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from parity.comparison.memory_plan import demand_of, plan_memory
from parity.comparison.model import Model, draw_example
from parity.comparison.padding import with_padding
from parity.comparison.pair import Pair, Plan
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.tensor_files import read_tensors, with_inputs, with_upstream
from parity.comparison.trial import Trial
from parity.core.errors import SpecError
from parity.core.registry import load
from parity.core.settings import plain, validate
from parity.judge.rule import Rule
from parity.report.progress import Progress
from parity.runners.devices import resolve_device, seed_generators
from parity.runners.example import Example
from parity.runners.process.runner import ProcessRunner
from parity.runners.recorded.runner import Recording
from parity.runners.request import Request
from parity.runners.runner import Placement, Runner, running
from parity.runners.torch.built import BuiltRunner
from parity.runners.torch.copying import private_copy
from parity.runners.torch.weights.sharing import can_be_shared
from parity.runners.torch.weights.storage import STREAMED, stored_copy, storing_new_weights
from parity.spec.cases import Case, expand
from parity.spec.resolve import ResolvedSide, named_probes, resolve_config
from parity.spec.schema import Spec


def pair_of_case(case: Case) -> Pair:
    return CaseGroup(case, Progress()).pair(case)


def build_reference(spec: dict[str, Any]) -> tuple[Runner, Example]:
    """Called in another environment's process, to build a side there."""
    group = CaseGroup(expand([validate(Spec, spec)])[0], Progress())
    return group.reference, group.example


class CaseGroup:
    """What the cases that differ only in their candidate share: the model and the reference."""

    def __init__(self, case: Case, progress: Progress, *, shared: bool = False) -> None:
        self._progress = progress
        self._recording = Recording(path) if (path := case.spec.reference.bundle) else None
        self._recorded_trials: list[Trial] | None = None
        case = self._recording.completed(case) if self._recording else case
        self._dtype: torch.dtype = getattr(torch, case.spec.dtype)
        self._seed = case.spec.seed
        with running(progress, "reference", "build"):
            seed_generators(self._seed, torch.device("cpu"))
            self.model: Model = load(case.family.model)(case)
        outline = self.model.outline()
        self._plain = self._module("reference", {}) if outline is None else outline
        self.example = self._example(case)
        self._placement = self._plan(case, self._plain)
        self._plain = self._plain if outline is None else self._module("reference", {})
        self.reference = self._runner(case, case.reference, "reference")
        alike = len({resolve_device(name) for name in case.devices}) == 1
        if self.reference.is_streamed and alike and not self._placement.weights_on_host:
            # Every copy of either side then shares these.
            for weight in self._plain.parameters():
                weight.data = weight.data.to(self.reference.device)
        if self._recording:
            self.reference = recorded = self._recording.runner(self.reference, self.example)
            trials = [
                Trial(example=example, **entry["trial"]) for example, entry in recorded.trials
            ]
            self.example, self._recorded_trials = trials[0].example, trials[1:]
        else:
            self._complete_example(case)
        self._reuse = ReferenceReuse({} if shared else None)

    def pair(self, case: Case) -> Pair:
        case = self._recording.completed(case) if self._recording else case
        # Which variations are fair, and what is noted, depends on the candidate.
        model = copy.copy(self.model)
        model.case, model.notes = case, list(self.model.notes)
        candidate = self._runner(case, case.candidate, "candidate")
        gradients = self.reference.abilities.gradients and candidate.abilities.gradients
        return Pair(
            reference=self.reference,
            candidate=candidate,
            example=self.example,
            rule=Rule(case.spec.tolerance),
            plan=Plan(
                checks=case.checks,
                probes=case.probes,
                checks_named=case.spec.checks is not None,
                probes_named=not isinstance(case.spec.probes, str),
                required_probes=named_probes(case.spec),
                scope=case.spec.scope,
                effort=case.spec.effort,
                recorded=self._recorded_trials,
                grad=gradients and "backward" in case.family.checks,
            ),
            model=model,
            reuse=self._reuse,
        )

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

    def _complete_example(self, case: Case) -> None:
        """Add what can be known of the inputs only once the reference has run."""
        data = case.spec.data
        if case.family.user_code or data.inputs:
            self.example = with_padding(self.example, self.reference)
        if data.upstream:
            outputs = list(self.reference.run(Request(example=self.example)).outputs)
            upstream = read_tensors(data.upstream, "data.upstream")
            self.example = with_upstream(self.example, upstream, outputs)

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
        module, source = self._module(role, overrides), dict(self._plain.named_parameters())
        for name, parameter in module.named_parameters():
            if name in source and source[name].shape != parameter.shape:
                raise SpecError.at(
                    f"{role}.config",
                    f"{dict(overrides)} makes {name} {list(parameter.shape)} on this side and "
                    f"{list(source[name].shape)} on the other, so they cannot share weights. "
                    "Set it in config, for both sides.",
                )
        source = dict(self._plain.named_parameters(remove_duplicate=False))
        for name, parameter in module.named_parameters():
            if name in source:
                parameter.data = source[name].detach()
        return module

    def _runner(self, case: Case, side: ResolvedSide, role: str) -> Runner:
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
            plain=self._overridden(role, overrides) if overrides else self._plain,
            device=resolve_device(side.spec.device or case.spec.device),
            dtype=self._dtype,
            seed=self._seed,
            train=case.spec.mode == "train",
            placement=self._placement,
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
        factory = f"{__name__}:build_reference"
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
            return runner_of_spec(
                local, self.example, side.spec.ranks, factory, spec, side.spec.python
            )
        if side.spec.environment:
            there = side.spec.model_dump(mode="json", exclude={"environment", "contract"}) | {
                "name": side.label
            }
            alone = {"reference": there, "candidate": there, "matrix": {}, "data": {}}
            spec = case.spec.to_data() | alone
            return ProcessRunner.start(local, side.spec.environment, factory, spec=spec)
        return load(make)(local) if (make := side.implementation.runner) else local
