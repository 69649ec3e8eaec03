"""A module as a pure function of its weights and input tensors, ready for an exporter.

The weights are inputs so that one export serves every probe's weights, and gradients reach the
module's own parameters. An export has one signature, so a call with other arguments, such as a
mask where there was None, is exported anew; one with other shapes or values never is.
"""

import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parity.candidates.building import put_tensors, take_tensors
from parity.core.errors import Refusal
from parity.sides import tree
from parity.sides.torch.internals import tensor_registers, without_modes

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

    def function(self) -> tuple[nn.Module, list[Any]]:
        """What to export, from `weights` and then `inputs` to a tuple; and a list that afterwards
        holds the outline of what the module returns."""
        module, arguments = self.module, self.arguments
        stored = [id(tensor) for tensor in self.weights.values()]
        outlines: list[Any] = []

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
                args, kwargs = put_tensors(arguments, tensors[len(stored) :])
                with _holding(module, dict(zip(stored, tensors, strict=False))):
                    outline, outputs = take_tensors(module(*args, **kwargs))
                outlines.append(without_objects(outline))
                return tuple(outputs)

        return Flat().train(module.training), outlines

    def examples(self) -> tuple[Tensor, ...]:
        return tuple(t.detach().contiguous() for t in (*self.weights.values(), *self.inputs))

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


@contextmanager
def _holding(module: nn.Module, replacements: dict[int, Tensor]) -> Iterator[None]:
    """As `functional_call`, which the TorchScript tracer refuses. Tensors are found by `id`."""
    tables = [table for part in module.modules() for table in tensor_registers(part)]
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: replacements.get(id(old), old) for name, old in table.items()})
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            table.update(old)


def without_objects(outline: Any) -> Any:
    """A cache, say, which would hold the tensors of the call that was traced."""
    return tree.map_leaves(lambda _, x: x if isinstance(x, _CONSTANTS) else None, outline)


@contextmanager
def exporting() -> Iterator[None]:
    """Outside any float64 mode, and without the exporters' chatter."""
    with ExitStack() as stack:
        stack.enter_context(without_modes())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # Tracing draws no numbers, but an exporter that runs the model does.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield
