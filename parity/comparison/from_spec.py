"""Builds the two sides of a spec's case."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parity.comparison.pair import Pair
from parity.comparison.runs import ReferenceRuns
from parity.errors import SideError, SpecError
from parity.execution.copying import private_copy
from parity.execution.devices import resolve_device, seed_generators
from parity.execution.padding import with_padding
from parity.execution.side import BuiltSide
from parity.models.model import Model
from parity.registry import load
from parity.spec.cases import Case
from parity.spec.fields import plain
from parity.spec.resolve import ResolvedSide, resolve_config

Announce = Callable[[str, str], None]


class Group:
    """What the cases that differ only in their candidate share: the model and the reference."""

    def __init__(self, case: Case, announce: Announce, *, shared: bool) -> None:
        self._announce = announce
        self._dtype: torch.dtype = getattr(torch, case.spec.dtype)
        self._runs: dict[object, ReferenceRuns] | None = {} if shared else None
        self._seed = case.spec.seed
        with self._building("reference"):
            self.model: Model = load(case.family.model)(case)
        self._plain = self._module("reference", {})
        with self._building("reference", seed=1):
            self.example = self.model.example(case.inputs).to(dtype=self._dtype)
        self.reference = self._side(case, case.reference, "reference")
        if case.family.name == "python":
            self.example = with_padding(self.example, self.reference.given)

    def pair(self, case: Case) -> Pair:
        sides = (case.reference, case.candidate)
        differentiable = all(side.implementation.backward for side in sides)
        return Pair(
            reference=self.reference,
            candidate=self._side(case, case.candidate, "candidate"),
            example=self.example,
            tolerance=case.spec.tolerance,
            checks=case.checks,
            checks_explicit=case.spec.checks is not None,
            probes=case.probes,
            probes_explicit=not isinstance(case.spec.probes, str),
            model=self.model,
            case=case,
            grad=differentiable and "backward" in case.family.checks,
            shared=self._runs,
        )

    @contextmanager
    def _building(self, role: str, seed: int = 0) -> Iterator[None]:
        self._announce(role, "build")
        seed_generators(self._seed + seed, torch.device("cpu"))
        try:
            yield
        except SpecError:
            raise
        except (Exception, SystemExit) as error:
            raise SideError(role, "build", error) from error

    def _module(self, role: str, overrides: Mapping[str, Any]) -> nn.Module:
        with self._building(role):
            module = self.model.module(overrides)
            if self.model.case.family.name == "python":
                # The function may return the same module each time, and casting is done in place.
                module = private_copy(module, lambda _, tensor: tensor.clone())
            return self.model.cast(module, self._dtype)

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
                parameter.data = source[name].detach().clone()
        return module

    def _side(self, case: Case, side: ResolvedSide, role: str) -> BuiltSide:
        overrides = side.spec.config
        config = resolve_config(case.family, case.spec, overrides, f"{role}.config")
        return BuiltSide(
            role=role,
            name=side.label,
            implementation=side.implementation,
            plain=self._overridden(role, overrides) if overrides else self._plain,
            device=resolve_device(side.spec.device or case.spec.device),
            dtype=self._dtype,
            seed=self._seed,
            train=case.spec.mode == "train",
            settings=plain(
                {
                    **_dotted(
                        "config", config.model_dump(exclude_unset=bool(case.spec.pretrained))
                    ),
                    **_dotted("options", side.options.model_dump(exclude={"target"})),
                    **_dotted("optimizer", side.spec.optimizer),
                }
            ),
            optimizer=side.spec.optimizer,
            announce=self._announce,
            options=side.options,
            example=self.example,
            recast=self.model.cast,
            requested=side.spec.weights,
        )


def _dotted(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    # A table of class labels is no setting, and can be larger than the rest of the report.
    return {f"{prefix}.{key}": value for key, value in values.items() if len(str(value)) <= 200}
