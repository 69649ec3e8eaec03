"""`args` as a function of sizes. It returns only valid calls, so the search makes no others."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from parity.comparison.trial import NotApplicable
from parity.core.errors import SpecError, describe, is_crash
from parity.sides.devices import seed_generators
from parity.sides.example import Example
from parity.sides.torch.arguments import example_of


def is_inputs_function(args: object) -> bool:
    return inspect.isroutine(args) or isinstance(args, partial)


@dataclass(frozen=True)
class InputsFunction:
    function: Callable[..., Any]
    seed: int
    #: Keywords that every call gets as well.
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        every = inspect.signature(self.function).parameters.values()
        named = [each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if lacking := [each.name for each in named if each.default is each.empty]:
            raise SpecError.at(
                "args",
                f"It is a function, and {lacking[0]} has no default. Give each parameter one; or, "
                "to pass the function itself as an argument, put it in a tuple.",
            )
        return {each.name: each.default for each in named}

    def spelt(self, values: Mapping[str, Any]) -> str:
        """The call, as it would be written."""
        name = getattr(self.function, "__name__", "").strip("<>").replace("lambda", "") or "args"
        return (
            f"{name}({', '.join(f'{k}={v!r}' for k, v in (self.defaults | dict(values)).items())})"
        )

    def _call(self, values: Mapping[str, Any], seed: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        seed_generators(seed, torch.device("cpu"))
        made = self.function(**values)
        if isinstance(made, Mapping):
            return (), {**self.kwargs, **made}
        return tuple(made) if isinstance(made, tuple | list) else (made,), dict(self.kwargs)

    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords at its defaults."""
        call = self.spelt({})
        try:
            return self._call({}, self.seed)
        except Exception as error:
            raise SpecError.at("args", f"{call} raised {describe(error)}") from error

    def example(
        self, values: Mapping[str, Any], module: nn.Module, given: Example, draw: int = 0
    ) -> Example:
        """Cast as the `given` one was. Raises `NotApplicable` if the function raises."""
        try:
            made = example_of(module, *self._call(values, self.seed + draw))
        except Exception as error:
            if is_crash(error):
                raise
            raise NotApplicable(f"{self.spelt(values)} raised {describe(error)[:120]}") from None
        before, tensors = given.tensors(), made.tensors()
        made = made.map(
            lambda name, t: t.to(before[name].dtype) if self._is_cast(name, t, given) else t
        )
        # Which inputs hold data is told from their values, of which a small call has too few.
        data = [n for n in tensors if (n in given.data if n in before else n in made.data)]
        return replace(made, data=tuple(data), results=given.results, select=given.select)

    def _is_cast(self, name: str, tensor: torch.Tensor, given: Example) -> bool:
        own = any(isinstance(value, torch.dtype) for value in self.defaults.values())
        return tensor.is_floating_point() and name in given.tensors() and not own
