"""The runner for a graph in ONNX Runtime. It has no gradients, and no modules to look into."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.sides.inner_values import inner_values_to
from parity.sides.inputs import private_inputs
from parity.sides.request import Request, Weights
from parity.sides.result import Result
from parity.sides.runner import Abilities, Runner
from parity.sides.tracing import Trace, traced


@dataclass(kw_only=True, eq=False)
class OnnxRunner(Runner):
    #: From a dtype and replaced weights, to a function that is called as the model is.
    load: Callable[[torch.dtype | None, Weights], Callable[..., Any]]
    #: False for a finished file, which holds its own weights.
    takes_weights: bool
    #: A session takes long to open, so those for the original and the last weights are kept.
    _loaded: dict[object, tuple[Weights, Callable[..., Any]]] = field(
        default_factory=dict, init=False
    )

    @property
    def abilities(self) -> Abilities:
        return Abilities(
            gradients=False,
            float64=False,
            new_weights=self.takes_weights,
            function=True,
            inner_values=True,
        )

    def function(self) -> Callable[..., Any]:
        return self._function(None, {})

    def _function(self, dtype: torch.dtype | None, weights: Weights) -> Callable[..., Any]:
        if weights and not self.takes_weights:
            raise self.cannot("take other weights")
        key = dtype, bool(weights)
        if key not in self._loaded or (weights and self._loaded[key][0] is not weights):
            with self.running("build"):
                self._loaded[key] = weights, self.load(dtype, weights)
        return self._loaded[key][1]

    def _run(self, request: Request) -> Result:
        function, result = self._function(request.dtype, request.weights), Result()
        inputs, _ = private_inputs(request.example.to(self.device, request.dtype))
        tracing = traced() if request.trace else nullcontext(Trace())
        watching = inner_values_to(result.inner_values if request.inner_values else None)
        with tracing as trace, watching, self.running("forward"), torch.no_grad():
            result.add_outputs(request.call(function, inputs))
        result.events = trace.events
        return result
