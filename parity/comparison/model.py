"""What the engine needs from a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from parity.comparison.inputs_function import InputsFunction
from parity.core.settings import validate
from parity.sides.devices import seed_generators
from parity.sides.example import Example
from parity.spec.cases import Case


class Model(ABC):
    """One case's model: its plain module and its inputs.

    The engine seeds torch before each call, and casts and moves what comes back, so a model
    builds in float32 on the CPU and draws from the global generator.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        #: Said in the report: config keys that have no effect here, for example.
        self.notes: list[str] = []
        #: Set by `example`, if the user's arguments are a function of sizes.
        self.inputs_function: InputsFunction | None = None

    @abstractmethod
    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        """The plain implementation with its weights, under one side's overrides of the config.

        Its parameter names are the names in the report. It is copied with `copy.deepcopy`.
        """

    @abstractmethod
    def example(self, inputs: Any) -> Example:
        """Arguments for the module, from an instance of the family's `inputs` settings.

        Raises `SpecError` for inputs that the model does not accept, such as too many positions.
        """

    def outline(self) -> nn.Module | None:
        """The module on the meta device, so that one that is too large is refused unbuilt."""
        return None

    def facts(self) -> Mapping[str, Any]:
        """Further settings to report for both sides, by dotted key."""
        return {}

    def cast(self, module: nn.Module, dtype: torch.dtype) -> nn.Module:
        """The module in the job's dtype, as its users would put it there."""
        return module.to(dtype)

    def vary(self, changes: Mapping[str, Any]) -> Any:
        """The case's inputs with a probe's `changes`. Raises `SpecError` if they do not apply."""
        stated = self.case.inputs.model_dump(exclude_unset=True)
        return validate(self.case.family.inputs, {**stated, **changes}, "inputs")

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        """Further changes of the inputs worth a probe, by label, beyond lengths and padding."""
        return {}

    def tokenizer(self) -> Any:
        """The checkpoint's, if the model has one. Raises `SpecError` if it does not load."""
        return None

    def speller(self, vocabulary: int) -> Callable[[int], str]:
        """From a token's id to its text, for logits of this width."""
        return str

    def decode(self, module: Callable[..., Any], example: Example, steps: list[int]) -> Any:
        """Feed `example` through the module's cache, in runs of `steps` positions.

        Returns what one full pass over `decoding(example)` returns, after its `select`. A family
        that lists the `decode` check implements both.
        """
        raise NotImplementedError

    def decoding(self, example: Example) -> Example:
        """`example` as the one full, causal pass that cached steps must reproduce."""
        raise NotImplementedError


def draw_example(model: Model, inputs: Any) -> Example:
    # Not the weights' seed, or the inputs would repeat the first weights.
    seed_generators(model.case.spec.seed + 1, torch.device("cpu"))
    return model.example(inputs)
