"""Makes a task's model and a solution's as KernelBench does: each after the same seed."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import nn

from parity.core.errors import SpecError, unknown_name
from parity.core.user_code import load_file, load_function
from parity.models.python.model import PythonModel
from parity.sides.devices import seed_generators
from parity.sides.example import Example
from parity.sides.isolation import switched
from parity.sides.runner import Runner, running
from parity.sides.torch.arguments import example_of
from parity.sides.torch.patches import captured, patched
from parity.sides.torch.runner import ModuleRunner
from parity.sides.torch.weights.mapping import establish
from parity.spec.schema import KernelBenchModel

_FIELD = "model.kernelbench"


class Task(PythonModel):
    @property
    def _file(self) -> str:
        assert isinstance(self.case.spec.model, KernelBenchModel)
        return self.case.spec.model.kernelbench

    def _named(self, name: str) -> Callable[..., Any]:
        return load_function(f"{self._file}:{name}", _FIELD)

    @contextmanager
    def _constants(self, overrides: Mapping[str, Any]) -> Iterator[None]:
        task, changes = load_file(self._file, _FIELD), {**self.case.spec.config, **overrides}
        known = [n for n, v in vars(task).items() if isinstance(v, int | float | tuple | list)]
        for name in changes.keys() - known:
            raise SpecError.at(f"config.{name}", unknown_name("constant of the task", name, known))
        with patched({(task, name): value for name, value in changes.items()}):
            yield

    def _seed(self, offset: int = 0) -> None:
        seed = self.case.spec.seed + offset
        seed_generators(seed, torch.device("cpu"))
        random.seed(seed)
        numpy.random.seed(seed % 2**32)

    def made(self, kind: Callable[..., nn.Module], overrides: Mapping[str, Any]) -> nn.Module:
        with self._constants(overrides):
            self._seed()
            arguments = self._named("get_init_inputs")()
            self._seed()
            return kind(*arguments)

    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        self._module = self.made(self._named("Model"), overrides)
        return self._module

    def example(self, inputs: Any) -> Example:
        with self._constants({}):
            self._seed(1)
            return example_of(self._module, self._named("get_inputs")(), {})


def solution_runner(task: Task, plain: Runner, file: str) -> Runner:
    """`plain` would run the task's own model."""
    with (
        running(plain.progress, plain.role, "build"),
        switched({}) as switches,
        captured(plain.plain) as patches,
    ):
        kind = load_function(f"{file}:ModelNew", f"{plain.role}.kernelbench")
        module = task.made(kind, {}).to(plain.dtype)
    return ModuleRunner(
        **plain.common_fields(),
        module=module,
        map=establish(plain.plain, module, []),
        switches=switches,
        patches=patches,
    )
