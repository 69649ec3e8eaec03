"""Builds the two sides of a spec's case."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parity.cache.keys import code_digest, digest
from parity.cache.runs import CachedReference
from parity.cache.store import Store
from parity.comparison.model import Model
from parity.comparison.padding import with_padding
from parity.comparison.pair import Pair
from parity.comparison.runs import ReferenceRuns
from parity.comparison.tensor_files import read_tensors, with_inputs, with_upstream
from parity.comparison.trial import Trial
from parity.core.errors import SideError, SpecError
from parity.core.registry import load
from parity.core.settings import plain
from parity.runners.devices import resolve_device, seed_generators
from parity.runners.example import Example
from parity.runners.process.runner import distant_side
from parity.runners.recorded.runner import Replay, by_probe
from parity.runners.torch.copying import private_copy
from parity.runners.torch.runner import BuiltSide, Side
from parity.spec.cases import Case
from parity.spec.resolve import ResolvedSide, resolve_config

Announce = Callable[[str, str], None]


class Group:
    """What the cases that differ only in their candidate share: the model and the reference."""

    def __init__(
        self, case: Case, announce: Announce, *, shared: bool, store: Store | None = None
    ) -> None:
        self._announce = announce
        self._runs: dict[object, ReferenceRuns] | None = {} if shared else None
        self._recorded: dict[str, list[Trial]] | None = None
        self._replay = Replay(bundle) if (bundle := case.spec.reference.bundle) else None
        case = self._replay.completed(case) if self._replay else case
        self._dtype: torch.dtype = getattr(torch, case.spec.dtype)
        self._seed = case.spec.seed
        with self._building("reference"):
            self.model: Model = load(case.family.model)(case)
        self._plain = self._module("reference", {})
        self.example = self._example(case)
        self.reference = self._side(case, case.reference, "reference")
        if self._replay:
            self._use_recording(self._replay)
        else:
            self._complete_example(case)
        live = not self._replay and not case.spec.reference.environment
        self.cache = self._cached(case, store) if store and live and case.probes else None

    def pair(self, case: Case) -> Pair:
        case = self._replay.completed(case) if self._replay else case
        sides = (case.reference, case.candidate)
        differentiable = all(side.implementation.backward for side in sides)
        if self._runs and self._replay:
            differentiable &= next(iter(self._runs.values())).grad
        if self.cache:
            self.cache.open()
        # Which variations are fair, and what is noted, depends on the candidate.
        model = copy.copy(self.model)
        model.case, model.notes = case, list(self.model.notes)
        return Pair(
            reference=self.reference,
            candidate=self._side(case, case.candidate, "candidate"),
            example=self.example,
            tolerance=case.spec.tolerance,
            checks=case.checks,
            checks_explicit=case.spec.checks is not None,
            probes=case.probes,
            probes_explicit=not isinstance(case.spec.probes, str),
            model=model,
            case=case,
            recorded=self._recorded,
            grad=differentiable and "backward" in case.family.checks,
            shared=self._runs,
            cache=self.cache,
        )

    def _cached(self, case: Case, store: Store) -> CachedReference:
        """Before any candidate is built, so that the key holds none of its code."""
        reference = case.reference
        own_code = "python" in (case.family.name, reference.implementation.name)
        if own_code:
            with suppress(SideError):  # Its code is loaded once it has been built.
                self.reference.given  # noqa: B018
        # Files are named without their folders, which differ from one checkout to the next.
        functions = [case.spec.model_name, reference.spec.python or ""]
        identity = digest(
            code_digest(self._plain),
            [Path(function).name for function in functions],
            reference.implementation.build,
            json.dumps([self.reference.settings, plain(case.spec.config)], sort_keys=True),
        )
        return CachedReference(store=store, identity=identity, known=not own_code)

    def _example(self, case: Case) -> Example:
        with self._building("reference", seed=1):
            example = self.model.example(case.inputs)
            if path := case.spec.data.inputs:
                example = with_inputs(self.model, example, read_tensors(path, "data.inputs"))
            return example.to(dtype=self._dtype)

    def _complete_example(self, case: Case) -> None:
        """What can be known of the inputs only once the reference has run."""
        data = case.spec.data
        if case.family.name == "python" or data.inputs:
            self.example = with_padding(self.example, self.reference.given)
        if data.upstream:
            outputs = list(self.reference.given.run(self.example).outputs)
            given = read_tensors(data.upstream, "data.upstream")
            self.example = with_upstream(self.example, given, outputs)

    def _use_recording(self, replay: Replay) -> None:
        replay.load_into(self._plain)
        self.reference = replay.side(self.reference)
        runs = replay.runs(self.reference, self.example)
        self.example, self._recorded = runs[0].trial.example, by_probe(runs)
        self._runs = {(r.trial.probe, r.trial.label, self.reference.train): r for r in runs}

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

    def _side(self, case: Case, side: ResolvedSide, role: str) -> Side:
        overrides = side.spec.config
        config = resolve_config(case.family, case.spec, overrides, f"{role}.config")
        local = BuiltSide(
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
        return distant_side(case, side, local) if side.spec.environment else local


def _dotted(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    # A table of class labels is no setting, and can be larger than the rest of the report.
    return {f"{prefix}.{key}": value for key, value in values.items() if len(str(value)) <= 200}
