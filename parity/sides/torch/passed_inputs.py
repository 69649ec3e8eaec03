"""What one pass does to the arguments that it is given."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from parity.judge.statistics import identical
from parity.sides import tree
from parity.sides.aliases import find_aliases
from parity.sides.example import Example
from parity.sides.narrow_floats import decoded
from parity.sides.result import Key, Result
from parity.sides.torch.internals import is_view_of


class PassedInputs:
    def __init__(self, inputs: Example, *, returned: bool) -> None:
        """With `returned`, some of them are the outputs, and writing to those is no side effect."""
        self._tensors, self._returned = inputs.tensors(), returned
        self._before = {name: decoded(t.detach()).clone() for name, t in self._tensors.items()}
        self._graphs = {name: tensor.grad_fn for name, tensor in self._tensors.items()}
        sources = (
            leaf for leaf in inputs.arguments().values() if isinstance(leaf, torch.Generator)
        )
        self._generators = [(source, source.get_state()) for source in sources]
        self._results: set[str] = set()

    @property
    def drew_random(self) -> bool:
        return any(not torch.equal(each.get_state(), state) for each, state in self._generators)

    def _changed(self, name: str) -> bool:
        return not identical(decoded(self._tensors[name].detach()), self._before[name])

    def without_stale_graphs(
        self, outputs: Mapping[str, Tensor], returned: object
    ) -> dict[str, Tensor]:
        """A kernel writes through a pointer, so autograd still takes that tensor for the input."""
        if self._returned:
            results = {id(tensor) for tensor in tree.tensors(returned).values()}
            self._results = {name for name, t in self._tensors.items() if id(t) in results}

        def is_stale(output: Tensor) -> bool:
            is_own = isinstance(output.grad_fn, BackwardCFunction)
            return (
                output.requires_grad
                and not is_own
                and any(
                    is_view_of(output, tensor)
                    and tensor.grad_fn is self._graphs[name]
                    and (name in self._results or self._changed(name))
                    for name, tensor in self._tensors.items()
                )
            )

        return {name: t.detach() if is_stale(t) else t for name, t in outputs.items()}

    def note_effects(self, result: Result, outputs: Mapping[str, Tensor]) -> None:
        others = {name: t for name, t in self._tensors.items() if name not in self._results}
        result.aliases = find_aliases(others, outputs)
        for name in filter(self._changed, others):
            result.changed_inputs.append(name)
            result.tensors[Key("input", name)] = decoded(others[name].detach())
