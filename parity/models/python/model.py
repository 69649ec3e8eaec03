"""Calls the user's functions."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.inputs_function import InputsFunction, is_inputs_function
from parity.comparison.model import Model
from parity.core.errors import Refusal, SpecError
from parity.core.user_code import load_function
from parity.sides.example import Example
from parity.sides.torch.arguments import example_of
from parity.sides.torch.context import Context
from parity.sides.torch.copying import as_module
from parity.sides.torch.patches import Patches, apply, captured
from parity.spec.schema import PythonModel as PythonModelSpec

_PATCHES: dict[Callable[..., Any], Patches] = {}


def build(module: nn.Module, context: Context) -> Any:
    with captured(module) as patches:
        function = load_function(context.options.target, "python")
        built = function(module)
    # We undo patches, and code that patches on import or only once would not make them again.
    apply(patches := _PATCHES.get(function, {}) | patches)
    if patches:
        _PATCHES[function] = patches
    return built


class PythonModel(Model):
    def _call(self, overrides: Mapping[str, Any]) -> tuple[nn.Module, Example]:
        assert isinstance(self.case.spec.model, PythonModelSpec)
        function = load_function(self.case.spec.model.python, "model.python")
        torch.manual_seed(self.case.spec.seed)  # Loading the file may have drawn or reseeded.
        made = function({**self.case.spec.config, **overrides}, dict(self.case.spec.inputs))
        if not isinstance(made, tuple | list) or len(made) not in (2, 3) or not callable(made[0]):
            raise Refusal(
                f"the model's function returned {type(made).__name__}; "
                "it must return (module, args), (module, kwargs) or (module, args, kwargs)"
            )
        module, args = as_module(made[0]), made[1]
        kwargs = dict(made[2]) if len(made) == 3 else {}
        if is_inputs_function(args):
            self.inputs_function = InputsFunction(args, self.case.spec.seed, kwargs)
            args, kwargs = self.inputs_function.given()
        if isinstance(args, Mapping):
            kwargs |= args
            args = ()
        return module, example_of(module, (args,) if isinstance(args, Tensor) else args, kwargs)

    @cached_property
    def _made(self) -> tuple[nn.Module, Example]:
        torch.manual_seed(self.case.spec.seed)
        return self._call({})

    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        return (self._call(overrides) if overrides else self._made)[0]

    def example(self, inputs: Any) -> Example:
        return self._made[1]

    def vary(self, changes: Mapping[str, Any]) -> Any:
        raise SpecError.at("inputs", "What the user's model accepts is not known.")
