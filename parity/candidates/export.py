"""A module as a pure function of its weights and input tensors, ready for an exporter.

The weights are inputs so that one export serves every probe's weights, and gradients reach the
module's own parameters. An export has one signature, so a call with other arguments, such as a
mask where there was None, is exported anew; one with other shapes or values never is.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.candidates.building import kept_for, put_tensors, take_tensors
from parity.core.errors import Refusal
from parity.sides import tree
from parity.sides.torch.compilers import exporting, with_tensors
from parity.sides.torch.context import Context

_CONSTANTS = (int, float, str, torch.dtype, type(None))


class FlatCall:
    """One call of a module, with its tensors set apart from its other arguments."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.weights: dict[str, Tensor] = dict(module.named_parameters())
        self.weights |= dict(module.named_buffers())
        self.arguments, self.inputs = take_tensors((args, dict(sorted(kwargs.items()))))
        for name, leaf in tree.leaves(self.arguments):
            if not isinstance(leaf, _CONSTANTS):
                raise Refusal(
                    f"an exported model takes tensors and constants, and {name.partition('.')[2]} "
                    f"is a {type(leaf).__name__}"
                )

    @property
    def signature(self) -> Hashable:
        """All that an export depends on, but for values and the inputs' sizes."""
        settings = [
            (name, type(part), {k: v for k, v in vars(part).items() if isinstance(v, _CONSTANTS)})
            for name, part in self.module.named_modules()
        ]
        weights = [(name, t.shape, t.dtype, t.device) for name, t in self.weights.items()]
        inputs = [(t.ndim, t.dtype) for t in self.inputs]
        return repr((settings, weights, inputs, list(tree.leaves(self.arguments))))

    def export(self, exporter: Callable[..., Any]) -> tuple[Any, Any]:
        """The graph from `exporter(function, examples)`, and the outline of the module's result.
        The function takes `weights` and then `inputs`, and returns a tuple of tensors."""
        module, arguments = self.module, self.arguments
        stored = [id(tensor) for tensor in self.weights.values()]
        outlines: list[Any] = []

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                args, kwargs = put_tensors(arguments, tensors[len(stored) :])
                with with_tensors(module, dict(zip(stored, tensors, strict=False))):
                    outline, outputs = take_tensors(module(*args, **kwargs))
                outlines.append(without_objects(outline))
                return tuple(outputs)

        examples = tuple(t.detach().contiguous() for t in (*self.weights.values(), *self.inputs))
        return exporter(Flat().train(module.training), examples), outlines[-1]

    def dynamic_shapes(self) -> Any:
        # A mask's axes of 1 for heads and queries are broadcast, which a free axis cannot be.
        free = [
            {
                axis: torch.export.Dim.AUTO
                for axis, size in enumerate(t.shape)
                if not (t.ndim == 4 and axis in (1, 2) and size == 1)
            }
            for t in self.inputs
        ]
        return ((*[None] * len(self.weights), *free),)


def without_objects(outline: Any) -> Any:
    """Drops objects such as a cache, which would hold the tensors of the call that was traced."""
    return tree.map_leaves(lambda _, x: x if isinstance(x, _CONSTANTS) else None, outline)


def once_per_signature(
    make: Callable[[FlatCall], Any], kept: dict[Any, Any]
) -> Callable[[FlatCall], Any]:
    def find(call: FlatCall) -> Any:
        if (signature := call.signature) not in kept:
            kept[signature] = make(call)
        return kept[signature]

    return find


class Exported(nn.Module):
    """Runs the exported graph in the place of the module."""

    def __init__(self, module: nn.Module, context: Context) -> None:
        super().__init__()
        self.model, options = module, context.options

        def export(call: FlatCall) -> tuple[Any, Any]:
            ones = options.dynamic and any(1 in tensor.shape for tensor in call.inputs)
            shapes = call.dynamic_shapes() if options.dynamic else None
            with exporting(ones_are_dynamic=ones):
                program, outline = call.export(partial(torch.export.export, dynamic_shapes=shapes))
                program = program.run_decompositions() if options.decompose else program
                return program.module(), outline

        self._graph_for = once_per_signature(export, kept_for(context))
        self._graph_for(FlatCall(module, context.example.args, dict(context.example.kwargs)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = FlatCall(self.model, args, kwargs)
        graph, outline = self._graph_for(call)
        with torch.profiler.record_function("exported program"):
            return put_tensors(outline, graph(*call.weights.values(), *call.inputs))
