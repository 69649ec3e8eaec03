"""The runner that carries any other into another process."""

import os
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numpy
import torch
from pydantic import TypeAdapter
from torch import nn

from parity.core.errors import SpecError
from parity.report.schema import Environment
from parity.sides import devices
from parity.sides.environment import describe_environment
from parity.sides.example import Example
from parity.sides.inputs import upstream_gradient
from parity.sides.process.peer import Peer, Remote
from parity.sides.request import Request, Weights
from parity.sides.result import Result
from parity.sides.runner import Abilities, Made, Runner
from parity.sides.torch.optimizer import Steps
from parity.sides.torch.weights.mapping import WeightMap, load_parameters
from parity.spec.optimizer import OptimizerSettings

_WATCHED: dict[Any, tuple[str, ...]] = {
    time: ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time"),
    timeit: ("default_timer", "timeit"),
    torch: ("allclose", "isclose", "equal"),
    torch.Tensor: ("allclose", "isclose", "equal"),
    torch.testing: ("assert_close",),
    torch.cuda: ("Event", "synchronize"),
    torch.cuda.Event: ("elapsed_time", "record", "synchronize"),
    torch.accelerator: ("synchronize",),
    numpy: ("allclose", "isclose"),
}
#: Makes the side in the other process, and says how its outputs are picked there.
Factory = Callable[[], tuple[Runner, Example]]


class Watch:
    """Notices a candidate that replaces a clock or a comparison. In its own process that gains it
    nothing, but it is how generated kernels cheat other harnesses. Make this before it loads."""

    def __init__(self) -> None:
        ours = {
            module: [name for name, value in vars(module).items() if type(value) is FunctionType]
            for package, module in list(sys.modules.items())
            if package.startswith("parity.")
        }
        self._before = {
            (owner, name): vars(owner).get(name)
            for owner, names in (_WATCHED | ours).items()
            for name in names
        }

    def replaced(self, patches: Mapping[tuple[Any, str], Any]) -> list[str]:
        """`patches` are those that hold only while the candidate runs."""
        return [
            f"{owner.__name__}.{name}"
            for (owner, name), value in self._before.items()
            if vars(owner).get(name) is not value or (owner, name) in patches
        ]


def _python_of(environment: str, field: str) -> Path:
    path = Path(environment)
    for python in (path, path / "bin" / "python"):
        if python.is_file() and os.access(python, os.X_OK):
            return python
    raise SpecError.at(field, f"{path} is neither a Python nor a folder that has bin/python.")


class _Opened:
    """The side as it was built in the other process."""

    def __init__(self, factory: Factory, weights: Weights, settings: dict[str, Any]) -> None:
        if settings:
            sys.path += [entry for entry in settings["path"] if entry not in sys.path]
            torch.set_num_threads(settings["threads"])
            devices.slot = settings["slot"]
        self._watch = Watch() if settings else None
        self.runner, self._example = factory()
        load_parameters(self.runner.plain, weights, "environment", "the job's environment")

    def environment(self) -> dict[str, Any]:
        return describe_environment().model_dump(mode="json")

    def run(self, runner: Runner, request: Request) -> Result:
        if self._watch is None:
            request = replace(
                request, example=replace(request.example, select=self._example.select)
            )
        result = runner.run(request)
        if self._watch:
            patches = self.runner.instance().patches if self.runner.abilities.modules else {}
            result.tampered = self._watch.replaced(patches)
        return result


def _runner_of(opened: _Opened) -> Runner:
    return opened.runner


def _with_fields(runner: Runner, fields: dict[str, Any]) -> Runner:
    same = all(getattr(runner, name) == value for name, value in fields.items())
    return runner if same else replace(runner, **fields)


def _traits(runner: Runner) -> tuple[dict[str, bool], bool, bool]:
    return asdict(runner.abilities), runner.implementation.costly, runner.part_of_large


@dataclass(kw_only=True, eq=False)
class ProcessRunner(Runner):
    peer: Peer
    opened: Remote
    #: The runner there, before any of this one's fields were replaced.
    carried: Remote
    carried_abilities: Abilities
    #: The weights that were last sent. The runner there reuses a build while they stay the same.
    _sent: tuple[Weights, Remote] | None = field(default=None, init=False)

    @classmethod
    def start(cls, local: Runner, factory: Factory, environment: str | None) -> "ProcessRunner":
        """The counterpart of `local`, with its parameters, in this or another `environment`."""
        python = _python_of(environment, f"{local.role}.environment") if environment else None
        weights = {name: tensor.detach() for name, tensor in local.plain.named_parameters()}
        settings = {"path": sys.path, "threads": torch.get_num_threads(), "slot": devices.slot}
        peer = Peer(local.progress, local.role, local.device, python)
        with Runner.running(local, "build"):
            opened = peer.make(_Opened, factory, weights, {} if python else settings)
            carried = peer.make(_runner_of, opened)
            able = Abilities(**peer.call(_traits, carried)[0])
            there = Environment.model_validate(opened.environment()) if python else None
        return cls(
            **replace(local, environment=there).common_fields(),
            peer=peer,
            opened=opened,
            carried=carried,
            # Not the other process's claim: a candidate could use that to skip the backward check.
            carried_abilities=replace(able, gradients=local.abilities.gradients),
        )

    @property
    def abilities(self) -> Abilities:
        able, same_python = self.carried_abilities, self.environment is None
        return replace(
            able,
            function=False,
            modules=False,
            completions=False,
            remote_modules=able.modules and same_python,
            inner_values=able.inner_values and same_python,
        )

    @cached_property
    def _there(self) -> Remote:
        names = "role", "train", "dropout", "full_precision", "contract"
        return self.peer.make(_with_fields, self.carried, {n: getattr(self, n) for n in names})

    def _sendable(self, argument: Any) -> Any:
        return self._sent[1] if self._sent and argument is self._sent[0] else argument

    def call(self, function: Callable[..., Made], *arguments: Any) -> Made:
        if self.environment:  # Another Python cannot be sent just any argument.
            return function(self, *arguments)
        return cast(Made, self.peer.call(function, self._there, *map(self._sendable, arguments)))

    def make(self, function: Callable[..., Made], *arguments: Any) -> Made:
        return cast(Made, self.peer.make(function, self._there, *map(self._sendable, arguments)))

    def derive(self, function: Callable[..., Runner], *arguments: Any, plain: nn.Module) -> Runner:
        carried = cast(Remote, self.make(function, *arguments))
        able, costly, part_of_large = self.peer.call(_traits, carried)
        return replace(
            self,
            plain=plain,
            implementation=replace(self.implementation, costly=bool(costly)),
            part_of_large=bool(part_of_large),
            carried=carried,
            carried_abilities=replace(Abilities(**able), gradients=self.abilities.gradients),
        )

    @cached_property
    def weight_map(self) -> WeightMap:
        if self.environment:
            return WeightMap()
        return _WEIGHT_MAP.validate_python(self.call(lambda side: asdict(side.weight_map)))

    def forget(self) -> None:
        self._there.forget()

    def notes(self) -> list[str]:
        try:
            return [str(note) for note in self._there.notes()]
        except Exception:  # Its process has ended, which the case's error says.
            return []

    def close(self) -> None:
        self.peer.close()

    def optimizer_steps(self, settings: OptimizerSettings, dtype: torch.dtype) -> Steps:
        steps = self.make(lambda side: side.optimizer_steps(settings, dtype))
        return lambda gradients: self.call(lambda _, step: step(gradients), steps)

    def _run(self, request: Request) -> Result:
        stage = "backward" if request.backward else "forward"
        if self.environment:
            request = replace(request, example=self._for_another_python(request))
        with self.running(f"float64 {stage}" if request.dtype == torch.float64 else stage):
            if request.weights and self._sendable(request.weights) is request.weights:
                detached = {name: tensor.detach() for name, tensor in request.weights.items()}
                self._sent = request.weights, self.peer.make(dict, detached)
            sent = replace(request, weights=self._sendable(request.weights))
            result: Result = self.opened.run(self._there, sent)
        return result

    def _for_another_python(self, request: Request) -> Example:
        example = request.example
        if request.backward:
            # Drawn here, because another version of torch may draw other numbers.
            outputs = self._run(replace(request, grad=False, backward=False, trace=False)).outputs
            upstream = {
                name: upstream_gradient(name, output, example, self.seed, self.dtype)
                for name, output in outputs.items()
                if output.is_floating_point()
            }
            example = replace(example, upstream=upstream)
        # `select` may be a closure, whose code suits only this Python. That process has its own.
        # Its torch may not know this one's accelerator.
        host = torch.device("cpu")
        upstream = {name: tensor.to(host) for name, tensor in example.upstream.items()}
        return replace(example.to(host), select=Example.select, upstream=upstream)


_WEIGHT_MAP = TypeAdapter(WeightMap)
