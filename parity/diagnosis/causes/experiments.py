"""Runs the reference under an alteration, and measures what is left of its gap to the candidate."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parity.diagnosis.failure import Failure, Results, first_tensor
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import Distance
from parity.sides.request import ModuleCall, Request
from parity.sides.result import Key
from parity.sides.torch.alterations import BOUNDARIES, Alteration, Op, altered, listing
from parity.sides.torch.calls import MAIN, ROOT, Invocation, layer_pattern
from parity.sides.torch.formulas import FORMULAS
from parity.sides.torch.instance import Instance
from parity.sides.torch.observers.module_log import Values
from parity.sides.torch.observers.sketches import Sketch, sketch

# The share of the gap that a cause may leave. Near misses leave far more: an output scaled in the
# place of an epsilon leaves a tenth. A candidate that cannot run in float64 is allowed more.
_LEFT = 1e-3
_LEFT_THROUGH_ROUNDING, _LEFT_AS_ONE_ROUNDING = 1 / 20, 1 / 5
# Rounding errors are as good as random, so to predict 7/8 of them is to have found their source.
_LEFT_OF_ROUNDING = 1 / 8
# A constant that one side rounds to float32 leaves this much whatever the cause.
_CONSTANTS = 2 * rounding_unit(torch.float32)
#: With fewer numbers than this to explain, a fitted value could close the gap by chance.
FEWEST = 8
# The most operations that are tried one at a time.
_SITES = 40
_OUTPUT = Key("output", "output")


class Hypothesis(NamedTuple):
    #: What the candidate does, as a clause. Accepted files store it, so it must not change.
    text: str
    alteration: Alteration


Hypotheses = Iterator[tuple[str, Alteration]]


@dataclass(frozen=True)
class Site:
    """Where an alteration is applied: a choice among the operations that it matches."""

    matches: Callable[[Op], bool]
    numbers: frozenset[int] | None
    #: The first of them, without the values of its activations.
    op: Op
    #: Such as " in attn.norm"; empty for the module at fault itself.
    where: str
    #: Such as "its mul in mlp (number 2 of the reference's 3)".
    title: str

    def alter(self, apply: Callable[..., Any], *arguments: Any) -> Alteration:
        """Each operation here gives `apply(*arguments, op)`."""
        return Alteration(self.matches, partial(apply, *arguments), self.numbers)


@dataclass(eq=False)
class Experiments:
    failure: Failure
    instance: Instance
    #: The call at fault, and all the calls in which alterations apply.
    culprit: ModuleCall = ROOT
    scope: Collection[ModuleCall] = (ROOT,)
    #: Fused norms and activations run as their formulas.
    in_steps: bool = False
    #: Alterations change gradients, and leave values as they were.
    backward_only: bool = False
    #: To run only the module at fault: its request, and the candidate's output on those inputs.
    alone: tuple[Request, Sketch] | None = None
    #: The values that `fit` has found.
    fitted: list[float] = field(default_factory=list)
    #: From an accepted file: the text of the one hypothesis to find, and its fitted value.
    wanted: str | None = None
    known_value: float | None = None

    def __post_init__(self) -> None:
        self._modules = dict(self.instance.module.named_modules())
        self._last: tuple[Alteration, Tensor] | None = None
        self.module = self._modules[self.culprit.name]

    def changed(self, **fields: Any) -> "Experiments":
        """For fields that do not affect the unaltered run, which is then not made again."""
        other = copy.copy(self)
        vars(other).update(fields, _last=None)
        return other

    def on_culprit_alone(self, counterpart: nn.Module) -> "Experiments":
        """Each run then takes a fraction of the time. `counterpart` is the candidate's module."""
        failure, call, given = self.failure, self.culprit, Values()
        for grad in (False, failure.grad):  # Under no_grad a fast path may skip the module.
            request = replace(failure.request(self.instance), grad=grad, record=[call])
            if recorded := self.instance.run(request).module_inputs:
                break
        example = replace(recorded[call], select=first_tensor)
        invocation = Invocation(call, self.module, example.args, {**example.kwargs}, self.module)
        invocation.with_inputs(lambda key, tensor: given.setdefault((call, "input", key), tensor))
        log, _ = failure.record(failure.candidate, {call.name: counterpart}, given=given)
        alone = Request(example=example, module=call.name), log.calls[call].tensors["output"][MAIN]
        first = ModuleCall(call.name)
        return replace(self, culprit=first, scope=[first], alone=alone)

    @cached_property
    def _target(self) -> Results:
        if self.alone:
            return Results({_OUTPUT: self.alone[1]})
        failure = self.failure
        return failure.results(failure.comparison.candidate.result(failure.grad, failure.dtype))

    def _run(
        self, alteration: Alteration, scope: Collection[ModuleCall], *, with_places: bool = False
    ) -> Results:
        failure, in_scope = self.failure, {call.name: self._modules[call.name] for call in scope}
        with altered(self._modules if with_places else in_scope, scope, alteration, self.in_steps):
            result = failure.run(self.instance, self.alone[0] if self.alone else None)
        if not self.alone:
            return failure.results(result).comparable_with(self._target)
        output = result[_OUTPUT]
        return Results({_OUTPUT: sketch(output, failure.layout.real(output.shape))})

    @cached_property
    def _unaltered(self) -> tuple[list[Op], Results]:
        ops: list[Op] = []
        return ops, self._run(listing(ops), [self.culprit], with_places=True)

    @property
    def ops(self) -> list[Op]:
        """What the module at fault does in the reference."""
        return self._unaltered[0]

    def sites(
        self, matches: Callable[[Op], bool], *, together: bool = True, again: bool = False
    ) -> Iterator[Site]:
        """All matching operations `together`, then the same one in every layer, then each alone.
        In steps, those outside fused functions were tried before, and come only with `again`."""
        found = [op for op in self.ops if matches(op)]
        if together and len(found) > 1:
            yield self._site(matches, None, found[0], {op.place for op in found})
        groups, seen = defaultdict[object, list[int]](list), Counter[object]()
        for number, op in enumerate(found):
            seen[op.place, op.name] += 1
            groups[layer_pattern(op.place), op.name, seen[op.place, op.name]].append(number)
        shared = [each for each in groups.values() if 1 < len(each) < len(found) + (not together)]
        for numbers in [*shared, *([number] for number in range(len(found)))][:_SITES]:
            places = {found[n].place for n in numbers if found[n].name not in BOUNDARIES}
            if again or not self.in_steps or found[numbers[0]].place.split(" ")[0] in FORMULAS:
                yield self._site(matches, frozenset(numbers), found[numbers[0]], places)

    def _site(
        self,
        matches: Callable[[Op], bool],
        numbers: frozenset[int] | None,
        op: Op,
        places: set[str],
    ) -> Site:
        names = places if len(places) == 1 else set(map(layer_pattern, places))
        where = f" in {min(names)}" if len(names) == 1 and names != {self.culprit.name} else ""
        like = [id(other) for other in self.ops if (other.name, other.place) == (op.name, op.place)]
        which = f" (number {like.index(id(op)) + 1} of the reference's {len(like)})"
        return Site(matches, numbers, op, where, f"its {op.name}{where}{which if like[1:] else ''}")

    def at_each_site(
        self,
        matches: Callable[[Op], bool],
        changes: Mapping[str, Callable[[Op], Any]],
        *,
        together: bool = True,
    ) -> Hypotheses:
        """`changes` are by their text, which may hold `{where}`, `{title}` and `{name}`."""
        for site in self.sites(matches, together=together):
            for text, apply in changes.items():
                words = {"where": site.where, "title": site.title, "name": site.op.name}
                yield text.format(**words), site.alter(apply)

    def _residual(self, results: Results) -> Tensor:
        """All tensors' differences from the candidate's, each relative to its size, as one vector
        whose norm is a relative error."""
        parts = []
        for key, scale in self._scales.items():
            first = self._unaltered[1].tensors[key]
            both = [each.tensors.get(key) for each in (results, self._target)]
            if any(s and (s.shape != first.shape or s.non_finite > first.non_finite) for s in both):
                return torch.full((1,), math.inf)
            one, other = (s.values.cpu() if s else torch.zeros(first.values.shape) for s in both)
            parts.append((one - other).flatten() / (scale * math.sqrt(max(1, one.numel())) or 1))
        return torch.cat(parts) if parts else torch.zeros(0)

    @cached_property
    def _scales(self) -> Mapping[Key, float]:
        found = self._unaltered[1].scales()
        if self.failure.kind == "logic" or not self.failure.backward:
            return found
        # Without float64, a gradient that is nearly zero is all rounding.
        return {key: scale + max(found.values()) / 100 for key, scale in found.items()}

    def residual(self, alteration: Alteration | None) -> Tensor:
        if alteration is None:
            return self._residual(self._unaltered[1])
        if self._last is None or self._last[0] is not alteration:
            applied = alteration.in_backward_only() if self.backward_only else alteration
            results = self._run(applied, [ROOT] if alteration.everywhere else self.scope)
            self._last = alteration, self._residual(results)
        return self._last[1]

    def left(self, alteration: Alteration | None) -> float:
        return float(self.residual(alteration).norm())

    def closes(self, alteration: Alteration) -> bool:
        return self.left(alteration) <= self.tolerated

    @cached_property
    def gap(self) -> float:
        return self.left(None)

    @property
    def usable(self) -> bool:
        return 0 < self.gap < math.inf and self.residual(None).numel() >= FEWEST

    @cached_property
    def tolerated(self) -> float:
        """The most that may be left of the gap."""
        if self.instance.dtype != torch.float64 or self.failure.kind == "precision":
            return self.gap * _LEFT_OF_ROUNDING
        if self.failure.kind == "logic":
            return max(self.gap * _LEFT, min(_CONSTANTS, self.gap / 30))
        # What is left has to be the candidate's rounding, and so of the size that it may have.
        tensors = math.sqrt(len(self._scales))
        noise = self.failure.precision_limit(Distance(1, 1), Distance()).rms * tensors
        # A kernel that rounds only its result leaves under one unit, however small the fault.
        unit = rounding_unit(self.failure.rounding) * tensors
        return max(
            self.gap * _LEFT,
            min(self.gap * _LEFT_THROUGH_ROUNDING, noise),
            min(self.gap * _LEFT_AS_ONE_ROUNDING, unit),
        )

    @cached_property
    def differing(self) -> dict[Key, tuple[Sketch, Sketch | None]]:
        """The tensors that the gap is in: the reference's and the candidate's."""
        both = {k: (s, self._target.tensors.get(k)) for k, s in self._unaltered[1].tensors.items()}
        return {
            key: (reference, candidate)
            for key, (reference, candidate) in both.items()
            if reference.distance(candidate).rms > self._scales[key] * self.tolerated
        }
