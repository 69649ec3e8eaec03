"""Runs the reference under an alteration, and measures what is left of the gap."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.operations import (
    DISCRETE_INPUT,
    INPUT,
    OUTPUT,
    Alteration,
    Op,
    altered,
)
from parity.diagnosis.failure import Failure, comparable, scales, sketches
from parity.diagnosis.run_log import Values, record
from parity.diagnosis.sketch import Sketch, sketch
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import Distance
from parity.sides import tree
from parity.sides.request import ModuleCall, Request
from parity.sides.result import Key, Result
from parity.sides.torch.calls import MAIN, ROOT, Invocation, layer_pattern
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import without_dispatch

# What may be left of the gap. Near misses leave far more: an output scaled in the place of an
# epsilon leaves a tenth. Through rounding, less can be asked.
_LEFT = 1e-3
_LEFT_THROUGH_ROUNDING, _LEFT_AS_ONE_ROUNDING = 1 / 20, 1 / 5
# Rounding errors are as good as random, so to predict 7/8 of them is to have found their source.
_LEFT_OF_ROUNDING = 1 / 8
# A constant that one side rounds to float32 leaves this much whatever the cause.
_CONSTANTS = 2 * rounding_unit(torch.float32)
# With fewer numbers than this to explain, a fitted value could close the gap by chance.
FEWEST = 8
# Operations that are tried one at a time.
_SITES = 40
_BOUNDARIES = (INPUT, DISCRETE_INPUT, OUTPUT)

UNALTERED = Alteration(lambda op: False, Op.run)


@dataclass(frozen=True)
class Hypothesis:
    #: What the candidate does, as a clause.
    text: str
    alteration: Alteration


@dataclass(frozen=True)
class Site:
    """Where an alteration is applied: a choice among the operations that it matches."""

    numbers: frozenset[int] | None
    #: The first of them, with empty tensors in the place of its activations.
    op: Op
    #: Such as " in attn.norm"; empty for the module at fault itself.
    where: str


class Experiments:
    """Experiments on the whole model."""

    def __init__(
        self,
        failure: Failure,
        instance: Instance,
        culprit: ModuleCall,
        scope: Collection[ModuleCall],
    ) -> None:
        self.failure, self.instance, self.culprit, self.scope = failure, instance, culprit, scope
        self.module = instance.module.get_submodule(culprit.name)
        self._last: tuple[Alteration | None, Tensor] | None = None
        self._backward_only = self._opened = False
        #: The values that `fit` has found; and one that it is to give, without fitting.
        self.fitted: list[float] = []
        self.known_value: float | None = None

    @cached_property
    def target(self) -> Mapping[Key, Sketch]:
        return self._sketches(self._candidate_result)

    def _sketches(self, results: Result) -> dict[Key, Sketch]:
        failure = self.failure
        found = sketches(results, failure.trial, gradients=failure.backward)
        outputs = sketches(results, failure.trial, gradients=False) if failure.whole_pass else {}
        return found | outputs

    @cached_property
    def _candidate_result(self) -> Result:
        return self.failure.comparison.candidate.result(self.failure.grad, self.failure.dtype)

    def _run(self, alteration: Alteration, places: bool) -> Mapping[Key, Sketch]:
        scope = [ROOT] if alteration.everywhere else self.scope
        names = {call.name for call in scope}
        modules = {n: m for n, m in self.instance.module.named_modules() if places or n in names}
        with altered(modules, scope, alteration, opened=self._opened):
            results = self.failure.run(self.instance)
        found = self._sketches(results)
        return {key: each for key, each in found.items() if comparable(key, self._candidate_result)}

    @cached_property
    def _unaltered(self) -> tuple[list[Op], Mapping[Key, Sketch]]:
        ops: list[Op] = []

        def light(value: Any) -> Any:
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                meta = torch.empty(value.shape, dtype=value.dtype, device="meta")
                return meta.requires_grad_(value.requires_grad)
            return None if isinstance(value, list | tuple) and tree.tensors(value) else value

        def note(op: Op) -> Any:
            with without_dispatch():
                kwargs = {name: light(value) for name, value in op.kwargs.items()}
                args, earlier = map(light, op.args), ((what, light(t)) for what, t in op.earlier)
                ops.append(replace(op, args=tuple(args), kwargs=kwargs, earlier=tuple(earlier)))
            return op.run()

        scope, self.scope = self.scope, [self.culprit]
        try:
            return ops, self._run(replace(UNALTERED, others=note), places=True)
        finally:
            self.scope = scope

    @property
    def ops(self) -> list[Op]:
        """What the module at fault does in the reference."""
        return self._unaltered[0]

    def sites(self, matches: Callable[[Op], bool], *, together: bool = True) -> Iterator[Site]:
        """All matching operations `together`, then those of each kind of module, then each."""
        found = [op for op in self.ops if matches(op)]
        if together and len(found) > 1:
            yield Site(None, found[0], self._within({op.place for op in found}))
        groups: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        seen: dict[tuple[str, str], int] = defaultdict(int)
        for number, op in enumerate(found):
            seen[op.place, op.name] += 1
            groups[layer_pattern(op.place), op.name, seen[op.place, op.name]].append(number)
        shared = [
            group for group in groups.values() if 1 < len(group) < len(found) + (not together)
        ]
        for numbers in [*shared, *([number] for number in range(len(found)))][:_SITES]:
            places = {found[n].place for n in numbers if found[n].name not in _BOUNDARIES}
            yield Site(frozenset(numbers), found[numbers[0]], self._within(places))

    def _within(self, places: set[str]) -> str:
        names = places if len(places) == 1 else {layer_pattern(place) for place in places}
        return f" in {min(names)}" if len(names) == 1 and names != {self.culprit.name} else ""

    def _residual(self, results: Mapping[Key, Sketch]) -> Tensor:
        """All tensors' differences from the candidate's, each relative to its size, as one vector
        whose norm is a relative error."""
        parts = []
        for key, scale in self._scales.items():
            first = self._unaltered[1][key]
            reference, candidate = (each.get(key) for each in (results, self.target))
            if any(
                s and (s.shape != first.shape or s.non_finite > first.non_finite)
                for s in (reference, candidate)
            ):
                return torch.full((1,), math.inf)
            one, other = (
                s.values.cpu() if s else torch.zeros(first.values.shape)
                for s in (reference, candidate)
            )
            parts.append((one - other).flatten() / (scale * math.sqrt(max(1, one.numel())) or 1))
        return torch.cat(parts) if parts else torch.zeros(0)

    @cached_property
    def _scales(self) -> Mapping[Key, float]:
        found = scales(self._unaltered[1])
        if self.failure.kind == "logic" or not self.failure.backward:
            return found
        # Through rounding, a gradient that is nearly zero is all noise.
        return {key: scale + max(found.values()) / 100 for key, scale in found.items()}

    def residual(self, alteration: Alteration | None) -> Tensor:
        if alteration is None:
            return self._residual(self._unaltered[1])
        if self._last is None or self._last[0] is not alteration:
            applied = alteration.in_backward_only() if self._backward_only else alteration
            self._last = alteration, self._residual(self._run(applied, places=False))
        return self._last[1]

    @cached_property
    def gap(self) -> float:
        return float(self.residual(None).norm())

    @property
    def usable(self) -> bool:
        return 0 < self.gap < math.inf and self.residual(None).numel() >= FEWEST

    @cached_property
    def differing(self) -> list[Key]:
        """The tensors that the gap is in."""
        reference = self._unaltered[1]
        return [
            key
            for key, scale in self._scales.items()
            if reference[key].distance(self.target.get(key)).rms > scale * self.tolerated
        ]

    @cached_property
    def tolerated(self) -> float:
        """The most that may be left of the gap."""
        if self.instance.dtype != torch.float64 or self.failure.kind == "precision":
            return self.gap * _LEFT_OF_ROUNDING
        if self.failure.kind == "logic":
            return max(self.gap * _LEFT, min(_CONSTANTS, self.gap / 30))
        # What is left has to be the candidate's rounding, and so of the size that it may have.
        limit = self.failure.precision_limit(Distance(1, 1), Distance())
        noise = limit.rms * math.sqrt(len(self._scales))
        # A kernel that rounds only its result leaves under one unit, however small the fault.
        unit = rounding_unit(self.failure.rounding) * math.sqrt(len(self._scales))
        return max(
            self.gap * _LEFT,
            min(self.gap * _LEFT_THROUGH_ROUNDING, noise),
            min(self.gap * _LEFT_AS_ONE_ROUNDING, unit),
        )

    def closes(self, alteration: Alteration) -> bool:
        return float(self.residual(alteration).norm()) <= self.tolerated

    def within(self, scope: Collection[ModuleCall]) -> "Experiments":
        other = copy.copy(self)
        other.scope, other._last = scope, None
        return other

    def on(self, failure: Failure) -> "Experiments":
        """Experiments on the whole model, in this scope, with another trial of the same weights."""
        other = Experiments(failure, self.instance, self.culprit, self.scope)
        other._opened = self._opened
        return other

    def opened(self) -> "Experiments":
        """The same, with norms and activations in steps."""
        other = self.within(self.scope)
        other._opened = True
        vars(other).pop("_unaltered", None)
        return other

    def in_backward_only(self) -> "Experiments":
        """Experiments in which alterations change gradients, and leave values as they were."""
        other = self.within(self.scope)
        other._backward_only = True
        return other

    @cached_property
    def first_position(self) -> int | None:
        """The first position at which an output differs."""
        for key in self.differing:
            reference, candidate = self._unaltered[1][key], self.target.get(key)
            if candidate and len(reference.shape) > 2:
                axis = self.failure.layout.position_axis(reference.shape)
                error = (reference.values.cpu() - candidate.values.cpu()).abs()
                error = error.movedim(-2 if axis is None else axis, 0).flatten(1).amax(1)
                return int((error > error.max() / 100).byte().argmax())
        return None


class ModuleExperiments(Experiments):
    """Experiments on one call of the module at fault, which take a fraction of the time."""

    def __init__(
        self, failure: Failure, instance: Instance, culprit: ModuleCall, candidate: nn.Module
    ) -> None:
        super().__init__(failure, instance, culprit, [ModuleCall(culprit.name)])
        self._counterpart = candidate
        # Under no_grad a fast path may skip the module.
        for grad in (False, failure.grad):
            request = replace(failure.request(instance), grad=grad, record=[culprit])
            if recorded := instance.run(request).module_inputs:
                break
        self._example = replace(recorded[culprit], select=_first_tensor)
        self._forced: Values = {}

        def keep(key: str, tensor: Tensor) -> Tensor:
            return self._forced.setdefault((culprit, "input", key), tensor)

        args, kwargs = self._example.args, dict(self._example.kwargs)
        Invocation(culprit, self.module, args, kwargs, self.module).with_inputs(keep)

    @cached_property
    def target(self) -> Mapping[Key, Sketch]:
        modules = {self.culprit.name: self._counterpart}
        log = record(self.failure, self.failure.candidate, modules, forced=self._forced)
        return {_RESULT: log.records[self.culprit].boundaries["output"][MAIN]}

    def _run(self, alteration: Alteration, places: bool) -> Mapping[Key, Sketch]:
        self.failure.clock.check()
        name = self.culprit.name
        modules = dict(self.module.named_modules(prefix=name)) if places else {name: self.module}
        with altered(modules, [ModuleCall(name)], alteration, opened=self._opened):
            output = self.instance.run(Request(example=self._example, module=name)).outputs
        result = output[_RESULT.name]
        return {_RESULT: sketch(result, self.failure.layout.real(result.shape))}


_RESULT = Key("output", "output")


def _first_tensor(result: Any) -> Tensor:
    return next(iter(tree.tensors(result).values()))
