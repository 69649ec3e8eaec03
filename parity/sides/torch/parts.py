"""The candidate's modules under the reference's names, in the process where the candidate is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.request import ModuleCall, Request, Weights
from parity.sides.result import held_tensors, named_outputs
from parity.sides.runner import Runner
from parity.sides.torch.fingerprints import fingerprint, own_fingerprint
from parity.sides.torch.internals import without_modes
from parity.sides.torch.pairing import paired_modules
from parity.sides.torch.runner import ModuleRunner
from parity.sides.torch.submodules import module_runner, record_calls
from parity.sides.torch.weights.mapping import identity_map
from parity.spec.contract import Contract


class SeenCall(TypedDict):
    """One call of a module, as data that can leave the candidate's process."""

    inputs: dict[str, Tensor]
    #: The tensors inside a cache that it was given.
    cached: dict[str, Tensor]
    data: tuple[str, ...]
    #: The shape of each; None if it is not floating point.
    outputs: dict[str, tuple[int, ...] | None]


class Matching(NamedTuple):
    """How the candidate's call of a module lines up with the reference's."""

    #: By the candidate's name for it, the reference's.
    inputs: Mapping[str, str]
    #: By the reference's name for it, the candidate's.
    outputs: Mapping[str, str]
    #: Of the reference's arguments, before any widening.
    dtypes: Mapping[str, torch.dtype]
    #: Where the candidate has the same rows in another shape: its names for those inputs, and the
    #: reference's shape of those outputs.
    reshaped: Collection[str]
    shapes: Mapping[str, Sequence[int]]
    #: The tensors of its cache that take the reference's values.
    cached: Collection[str]


class Parts:
    def __init__(self, side: Runner, reference: Runner | None, weights: Weights) -> None:
        """Where the `reference` is in another process, the side's plain module gives the names."""
        if reference is None:
            fields = replace(side, role="reference", contract=Contract()).common_fields()
            reference = ModuleRunner(**fields, module=side.plain, map=identity_map(side.plain))
        self.instance = side.instance(None, weights)
        self.plain, self.own = paired_modules(reference.instance(None, weights), self.instance)
        self._arguments: dict[ModuleCall, Example] = {}

    def names(self) -> list[str]:
        return list(self.own)

    def record(self, request: Request, names: Sequence[str]) -> dict[ModuleCall, SeenCall]:
        """Make the pass, and return the calls of those modules that are not inside one another."""
        calls = record_calls(self.instance, request, {name: self.own[name] for name in names})
        self._arguments |= {call: each.arguments for call, each in calls.items()}
        return {
            call: SeenCall(
                inputs=each.arguments.tensors(),
                cached=held_tensors(each.arguments),
                data=each.arguments.data,
                outputs={
                    name: tuple(tensor.shape) if tensor.is_floating_point() else None
                    for name, tensor in each.outputs.items()
                },
            )
            for call, each in calls.items()
        }

    def has_same_code(self, name: str, patches: bool = True) -> bool:
        """With `patches`, any patch to a class or a function counts as other code."""
        same = own_fingerprint(self.plain[name]) == own_fingerprint(self.own[name])
        return same and not (patches and self.instance.patches)

    def has_same_parts(self, name: str) -> bool:
        same = fingerprint(self.plain[name]) == fingerprint(self.own[name])
        return same and not self.instance.patches

    def alike(self, name: str) -> list[str]:
        """The modules that were changed in the same way as this one, whatever their sizes."""

        def kind(each: str) -> object:
            return [_code_and_factors(modules[each]) for modules in (self.plain, self.own)]

        return [each for each in self.own if kind(each) == kind(name)]

    def one_of_each_kind(self, names: Sequence[str]) -> list[str]:
        kinds = {fingerprint(self.own[name]): name for name in reversed(names) if name in self.own}
        return [name for name in names if name in kinds.values()]

    def call(self, call: ModuleCall, matching: Matching, module: Any, given: Example) -> Any:
        """Call the candidate's module with its own recorded arguments, holding `given` values."""
        values = given.tensors()
        widened = next((t.dtype for n, t in values.items() if t.dtype != matching.dtypes[n]), None)

        def fill(name: str, tensor: Tensor) -> Tensor:
            source = values[matching.inputs[name]] if name in matching.inputs else tensor
            source = source.reshape(tensor.shape) if name in matching.reshaped else source
            layouts = {(t.dtype, t.device, t.stride()) for t in (source, tensor)}
            if source.shape != tensor.shape:
                return source.to(tensor)
            return source if len(layouts) == 1 else torch.empty_like(tensor).copy_(source)

        with without_modes():
            arguments = private_inputs(self._arguments[call].to(dtype=widened))[0].map(fill)
            own, cached = held_tensors(arguments), held_tensors(given)
            for name in matching.cached:
                own[name].detach().copy_(cached[name])
        outputs = selected(matching.outputs, module(*arguments.args, **arguments.kwargs))
        return outputs | {n: outputs[n].reshape(shape) for n, shape in matching.shapes.items()}


def part_runner(side: Runner, parts: Parts, name: str) -> Runner:
    return module_runner(side, parts.instance, parts.own[name], parts.plain[name])


def selected(names: Mapping[str, str], returned: Any) -> dict[str, Any]:
    outputs = named_outputs(returned)
    return {name: outputs[own] for name, own in names.items()}


def _code_and_factors(module: nn.Module) -> object:
    forward = getattr(module.forward, "func", module.forward)
    factors = {name: value for name, value in vars(module).items() if isinstance(value, float)}
    return type(module), getattr(forward, "__code__", None), factors
