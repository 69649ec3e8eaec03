"""Runs the exported graph in the place of the module."""

from typing import Any

import torch
from torch import nn

from parity.candidates.building import kept_for, put_tensors
from parity.candidates.export.capture import FlatCall, exporting
from parity.sides.torch.context import Context
from parity.sides.torch.internals import exporting_ones_as_dynamic


class Exported(nn.Module):
    def __init__(self, module: nn.Module, context: Context) -> None:
        super().__init__()
        self.model = module
        options, graphs = context.options, kept_for(context)

        def graph_for(call: FlatCall) -> tuple[Any, Any]:
            signature = call.signature
            if signature not in graphs:
                graphs[signature] = _export(call, options)
            found: tuple[Any, Any] = graphs[signature]
            return found

        self._graph_for = graph_for

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = FlatCall(self.model, args, kwargs)
        graph, outline = self._graph_for(call)
        with torch.profiler.record_function("exported program"):
            return put_tensors(outline, graph(*call.weights.values(), *call.inputs))


def _export(call: FlatCall, options: Any) -> tuple[Any, Any]:
    function, outlines = call.function()
    ones = options.dynamic and any(1 in tensor.shape for tensor in call.inputs)
    with exporting(), exporting_ones_as_dynamic(ones):
        shapes = call.dynamic_shapes() if options.dynamic else None
        program = torch.export.export(function, call.examples(), dynamic_shapes=shapes)
        graph = (program.run_decompositions() if options.decompose else program).module()
    return graph, outlines[-1]


def build(module: nn.Module, context: Context) -> nn.Module:
    exported = Exported(module, context)
    exported._graph_for(FlatCall(module, context.example.args, dict(context.example.kwargs)))
    return exported
