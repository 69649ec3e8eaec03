"""Names the module where a failure starts, and charts the error by module.

The sides are run twice. In the *free* runs, a module inherits the errors before it. In the *forced*
runs, each module is given the reference's inputs and passes on the reference's results (in
backward, its gradients). An error that is left is then a module's own: it shows either in its
results or in what it hands to a child. The first such module in the order of the pass is named.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from parity.core.errors import SideError
from parity.diagnosis.failure import GRADIENT_FLOOR, Failure, Results
from parity.judge.dtypes import rounding_unit
from parity.judge.rule import LOGIC_LIMIT, Rule, is_zero_gradient, typical_size
from parity.judge.statistics import Distance, Limit, ratio
from parity.report.diagnosis import ModuleError
from parity.sides.request import ModuleCall
from parity.sides.result import Key
from parity.sides.torch.calls import MAIN
from parity.sides.torch.observers import module_log
from parity.sides.torch.observers.module_log import Boundary, CallLog, Values
from parity.sides.torch.observers.sketches import Sketch
from parity.sides.torch.pairing import outside_compiled, paired_modules

# An error this many times smaller than the largest is not where the failure comes from. In float64
# one fault varies that much from layer to layer; in the job's dtype rounding is close behind it.
_MINOR = {"logic": 1000.0, "precision": 4.0, "no float64": 4.0, "budget": 1.0}
# A module's error may be this many times smaller than what later layers make of it.
_DILUTED = 30.0
# Float64's rounding through a deep model, as a share of the logic limit.
_NOISE = 1e-5
_CHART_POSITIONS = 64
Triple = tuple[Sketch | None, Sketch | None, Sketch | None]


class Error(NamedTuple):
    #: Divided by its limit.
    ratio: float = 0.0
    relative: float = 0.0


class Run(NamedTuple):
    calls: Mapping[ModuleCall, CallLog]
    results: Results


class Runs(NamedTuple):
    oracle: Run
    reference: Run
    candidate: Run

    def at(self, call: ModuleCall, boundary: Boundary, key: str = MAIN) -> Triple:
        oracle, reference, candidate = (
            run.calls[call].tensors[boundary].get(key) if call in run.calls else None
            for run in self
        )
        return oracle, reference, candidate

    def shared(self, call: ModuleCall, boundary: Boundary) -> Iterator[tuple[str, Triple]]:
        """By key, what is at a boundary, for each argument or output that both sides have."""
        side: Boundary = "input" if boundary.startswith("input") else "output"
        for key, first in self.reference.calls[call].tensors[side].items():
            other = self.at(call, side, key)[2]
            if other and (first.shape, first.floating) == (other.shape, other.floating):
                yield key, self.at(call, boundary, key)


class Wrong(NamedTuple):
    culprit: ModuleCall
    ratio: float
    #: Where it shows.
    call: ModuleCall
    boundary: Boundary


class Location:
    def __init__(self, failure: Failure, *, compiled: bool = False) -> None:
        """With `compiled`, the candidate's compiled parts are watched only from outside."""
        self.failure, self.compiled = failure, compiled
        self.in_reference, self.in_candidate = paired_modules(failure.reference, failure.candidate)
        if compiled:
            self.in_candidate = outside_compiled(self.in_candidate, failure.candidate.module)
            self.in_reference = {name: self.in_reference[name] for name in self.in_candidate}
        #: What a module is given and what it makes, in the direction of the failing pass.
        self._in: Boundary = "output_grad" if failure.backward else "input"
        self._out: Boundary = "input_grad" if failure.backward else "output"
        self._kept, results = failure.record(
            failure.reference, self.in_reference, keep=lambda _: True
        )
        self.free = self._runs(Run(self._kept.calls, results), {})
        #: Between the two free runs.
        self.gap = results.gap(self.free.candidate.results)
        self._errors: dict[object, Error] = {}

    def _runs(self, reference: Run, given: Values) -> Runs:
        failure, oracle = self.failure, reference
        log, results = failure.record(failure.candidate, self.in_candidate, given=given)
        candidate = Run(log.calls, results)
        if failure.oracle is not failure.reference:
            modules = {
                n: m for n, m in failure.oracle.module.named_modules() if n in self.in_reference
            }
            log, results = failure.record(failure.oracle, modules, given=given)
            oracle = Run(log.calls, results)
        return Runs(oracle, reference, candidate)

    @cached_property
    def calls(self) -> dict[ModuleCall, list[ModuleCall]]:
        """Those that mean the same on both sides, in the order that the failing pass finishes
        them. With each, such calls around it, innermost first."""
        reference, candidate = self.free.reference.calls, self.free.candidate.calls
        counts = [Counter(call.name for call in each) for each in (reference, candidate)]
        alike = {
            call: log
            for call, log in reference.items()
            if call in candidate
            and (
                not log.callers
                or (counts[0][call.name] == counts[1][call.name] and self._alike(call))
            )
        }
        by_start = sorted(alike, key=lambda call: -alike[call].start)
        order = by_start if self.failure.backward else list(alike)
        return {call: [each for each in alike[call].callers if each in alike] for call in order}

    def _parent(self, call: ModuleCall) -> ModuleCall | None:
        return next(iter(self.calls[call]), None)

    def _alike(self, call: ModuleCall) -> bool:
        given, made = (
            [s and s.shape for s in self.free.at(call, b)[1:]] for b in ("input", "output")
        )
        if given[0] != given[1] or made[0] != made[1] or made[0] is None:
            return False
        if self.failure.backward and not self.free.candidate.calls[call].grad_enabled:
            return False
        # Where the model's outputs agree in float64, a module whose output does not has another
        # meaning on each side: a scale was folded into its weights, say. Weights that were derived
        # in the job's dtype explain a few roundings.
        oracle, _, wide = self._in_float64.at(call, "output") if self._in_float64 else [None] * 3
        most = max(LOGIC_LIMIT, 8 * rounding_unit(self.failure.pair.dtype))
        return not oracle or oracle.distance(wide).rms <= most * oracle.size.rms

    @cached_property
    def _in_float64(self) -> Runs | None:
        """Runs in float64, if the model's outputs agree there."""
        failure = self.failure
        if failure.kind != "precision":
            return self.free if failure.kind == "logic" and failure.backward else None
        wide = failure.pair.candidate.instance(torch.float64, failure.trial.weights)
        modules = paired_modules(failure.reference, wide)[1]
        log, results = replace(failure, stage="forward").record(wide, modules)
        return self.free._replace(candidate=Run(log.calls, results))

    def _nearest_that_fit(self) -> set[ModuleCall]:
        """The calls whose tensors fit in memory, nearest to the first difference first."""
        first = self.first_difference or list(self.calls)[-1]
        path, chosen, room = {first, *self.calls[first]}, set(), module_log.KEPT_BYTES
        for call in sorted(self.calls, key=lambda call: len({call, *self.calls[call]} ^ path)):
            tensors = self.free.reference.calls[call].tensors
            count = sum(s.shape.numel() for b in (self._in, self._out) for s in tensors[b].values())
            if (size := count * (self.failure.dtype or torch.float32).itemsize) <= room:
                chosen.add(call)
                room -= size
        return chosen

    @cached_property
    def _forced(self) -> dict[ModuleCall, Runs]:
        """The forced runs, under each call that was forced. Empty if the candidate refuses them."""
        failure, chosen, values = self.failure, set(self.calls), self._kept.values
        self._kept.values = {}
        with suppress(SideError):
            if self._kept.overflowed:
                values.clear()
                keep = (chosen := self._nearest_that_fit()).__contains__
                values = failure.record(failure.reference, self.in_reference, keep=keep)[0].values
            values = {at: t for at, t in values.items() if at[0] in chosen and self.calls[at[0]]}
            runs = self._runs(self.free.reference, values)
            if runs.candidate.calls.keys() >= self.calls.keys():
                return dict.fromkeys(chosen, runs)
        return {}

    def _limit(self, oracle: Sketch, reference: Sketch | None) -> Limit:
        failure, largest = self.failure, self.free.oracle.results.largest_gradient
        if failure.kind == "logic":
            return Rule.logic_limit(oracle.size, largest, Distance(), torch.float64)
        if failure.kind == "budget":
            size = Distance(oracle.size.rms + largest / 100, 1)
            return Limit(Distance(self._budget, math.inf), size)
        zero = is_zero_gradient(oracle.size.rms, largest, torch.float64)
        size, error = typical_size(largest) if zero else oracle.size, oracle.distance(reference)
        return failure.precision_limit(size, error if error.finite else Distance())

    @cached_property
    def _budget(self) -> float:
        """The relative error that the budget allows. One on predictions, such as a KL divergence,
        is taken to grow with the square of that error."""
        if (budget := self.failure.pair.rule.budget) and budget.min_snr_db is not None:
            return Rule.snr_limit(budget.min_snr_db)
        rows = [row for row in self.failure.comparison.rows if row.kind == "output" and row.ratio]
        return min((row.relative / math.sqrt(row.ratio) for row in rows), default=1.0)

    def _measure(
        self, oracle: Sketch | None, reference: Sketch | None, candidate: Sketch | None
    ) -> Error:
        largest = self.free.oracle.results.largest_gradient
        if oracle is None:  # A gradient that the reference stops.
            flows = (
                self.failure.backward and candidate and candidate.size.rms > largest * LOGIC_LIMIT
            )
            return Error(1 / LOGIC_LIMIT, math.inf) if flows else Error()
        error, limit = oracle.distance(candidate), self._limit(oracle, reference)
        worst = max(ratio(error.rms, limit.rms), ratio(error.largest, limit.largest))
        return Error(worst, ratio(error.rms, oracle.size.rms + GRADIENT_FLOOR * largest))

    def _error_at(
        self, call: ModuleCall, boundary: Boundary, forced: bool = False, first_only: bool = False
    ) -> Error:
        if (asked := (call, boundary, forced, first_only)) not in self._errors:
            shared = (self._forced[call] if forced else self.free).shared(call, boundary)
            errors = (self._measure(*each) for key, each in shared if key == MAIN or not first_only)
            self._errors[asked] = max(errors, default=Error())
        return self._errors[asked]

    @cached_property
    def _weights(self) -> Mapping[ModuleCall, list[Key]]:
        """Each weight's gradient belongs to the nearest module that holds it and was called."""
        owners, found = {call.name: call for call in self.calls}, defaultdict(list)
        for key in self.free.reference.results.tensors:
            if key.kind == "param_grad" and self.free.candidate.results.knows(key):
                steps = key.name.split(".")
                names = (".".join(steps[:n]) for n in reversed(range(len(steps))))
                found[next(owners[name] for name in names if name in owners)].append(key)
        return found

    def _error(self, call: ModuleCall, forced: bool = False) -> Error:
        """Of what the call makes: its outputs, or the gradients of its inputs and weights."""
        runs = self._forced[call] if forced else self.free
        if runs.candidate.calls[call].detaches and runs.at(call, self._in)[0]:
            return Error(1 / LOGIC_LIMIT, 1.0)
        weights = ([run.results.tensors.get(key) for run in runs] for key in self._weights[call])
        return max([self._error_at(call, self._out, forced), *(self._measure(*w) for w in weights)])

    @property
    def first_difference(self) -> ModuleCall | None:
        return next((call for call in self.calls if self._error(call).ratio > 1), None)

    def _own_error(self, call: ModuleCall) -> float | None:
        """The error of a call's results that is its own; None where that cannot be told."""
        forced, runs = call in self._forced, self._forced.get(call, self.free)
        reference, candidate = runs.reference.calls[call], runs.candidate.calls[call]
        cut_before = self.failure.backward and reference.input_requires_grad
        cut_before = cut_before and not candidate.input_requires_grad
        unreached = any(each[0] and not each[2] for _, each in runs.shared(call, self._in))
        inherited = not forced and self._error_at(call, self._in).ratio > 1
        unknown = not candidate.detaches and (cut_before or unreached or inherited)
        return None if unknown else self._error(call, forced).ratio

    def _given_error(self, call: ModuleCall, *, first_only: bool = False) -> float:
        """The error of what its parent's own code hands to a call."""
        runs = self._forced.get(call)
        if not (runs and self.calls[call]) or runs.candidate.calls[call].detaches:
            return 0.0
        return self._error_at(call, self._in, forced=True, first_only=first_only).ratio

    @cached_property
    def _least_ratio(self) -> float:
        """The least error over limit that counts. In float64 it is lower for a small failure: a
        fault that fails only the gradients may stay under the limit all through forward."""
        scaled = min(1.0, max(self.gap / LOGIC_LIMIT / _DILUTED, _NOISE))
        return scaled if self.failure.kind == "logic" else 1.0

    @cached_property
    def _suspects(self) -> list[ModuleCall]:
        """Calls whose error reaches the end. One that is gone when an enclosing module returns
        only means that the two sides divide the work among their modules differently."""
        if self.failure.kind == "precision":
            return list(self.calls)
        wrong = {call for call in self.calls if self._error(call).ratio > self._least_ratio}
        if self.failure.backward:
            return [call for call in self.calls if call in wrong or self._given_error(call) > 1]
        wrong |= {call for call, callers in self.calls.items() if not callers}
        found: list[ModuleCall] = []
        for call, callers in self.calls.items():
            if wrong.issuperset([call, *callers]):
                found.append(call)
            elif call not in wrong and self._makes_up_for_siblings(call):
                found = [each for each in found if self._parent(each) != self._parent(call)]
        return found

    def _makes_up_for_siblings(self, call: ModuleCall) -> bool:
        """It expects another input than the reference's module does, and is right on that input."""
        other_input = self._error_at(call, "input", first_only=True).ratio > 1
        return other_input and (self._own_error(call) or 0) > 1 and self._given_error(call) <= 1

    def _wrongly_given(self, call: ModuleCall, *, first_only: bool) -> Iterator[Wrong]:
        """Errors in what the modules around a call hand to the next one in, from the top."""
        for inner in reversed([call, *self.calls[call]]):
            if (error := self._given_error(inner, first_only=first_only)) > self._least_ratio:
                yield Wrong(self.calls[inner][0], error, inner, self._in)

    @cached_property
    def all_wrong(self) -> list[Wrong]:
        """Each error that is a module's own, however small, in the order of the pass."""
        found: list[Wrong] = []
        for call in self._suspects:
            found += self._wrongly_given(call, first_only=True)
            if (own := self._own_error(call) or 0.0) > self._least_ratio:
                found.append(Wrong(call, own, call, self._out))
            # A mask or a table may come in another form, so a further argument is blamed only for
            # a first difference that nothing else explains.
            if not found and self.failure.kind != "precision":
                found += self._wrongly_given(call, first_only=False)
        return list(dict.fromkeys(found))

    @cached_property
    def wrong(self) -> list[Wrong]:
        """Those of `all_wrong` that are not minor. Under a budget, only the largest."""
        top = max((each.ratio for each in self.all_wrong), default=0)
        minor = _MINOR["budget" if self.failure.pair.rule.budget else self.failure.kind]
        least = max(top / minor, min(1, top / _MINOR["precision"]))
        return [each for each in self.all_wrong if each.ratio >= least]

    @cached_property
    def changes_input(self) -> ModuleCall | None:
        """A call that overwrites a tensor which its caller still needs. The forced runs hide that,
        since they hand out copies."""
        reference, candidate = self.free.reference.calls, self.free.candidate.calls
        writers = (c for c in self.calls if candidate[c].changes_input)
        new = (call for call in writers if not reference[call].changes_input)
        return next((call for call in new if self._parent(call) in self._suspects), None)

    @cached_property
    def culprit(self) -> ModuleCall | None:
        if self.wrong:
            first, parent = self.wrong[0].culprit, self._parent(self.wrong[0].culprit)
            # If the parent or a folded sibling is wrong too, that may be making up for this one.
            shared = any(
                e.culprit == parent or self._is_folded(e.culprit, first) for e in self.wrong
            )
            return parent if parent and shared and self.wrong[0].boundary == "output" else first
        if self.failure.kind != "logic" or not self.calls:
            return None
        around = (each for call in self._suspects[:1] for each in (call, *self.calls[call]))
        given_right = (call for call in around if self._error_at(call, self._in).ratio <= 1)
        return self.changes_input or next(given_right, list(self.calls)[-1])

    def _is_folded(self, call: ModuleCall, into: ModuleCall) -> bool:
        """Whether it is a sibling that has lost its weights, as a batch norm to its convolution."""
        had, has = (list(s[call.name].parameters()) for s in (self.in_reference, self.in_candidate))
        return call != into and self._parent(call) == self._parent(into) and bool(had) and not has

    def chart(self) -> list[ModuleError]:
        own = {call: ratio for call in self.calls if (ratio := self._own_error(call)) is not None}
        for call in self.calls:
            if (parent := self._parent(call)) and parent in own:
                own[parent] = max(own[parent], self._given_error(call, first_only=True))
        for each in self.wrong:
            own[each.culprit] = max(own.get(each.culprit, 0.0), each.ratio)
        return [
            ModuleError(
                name=call.name,
                stage=self.failure.stage,
                relative=_short(self._error(call).relative),
                ratio=_short(self._error(call).ratio),
                own_ratio=_short(own[call]) if call in own else None,
                by_position=self._by_position(call),
            )
            for call in self.calls
        ]

    def _by_position(self, call: ModuleCall) -> list[float]:
        oracle, reference, candidate = self.free.at(call, self._out)
        if not (oracle and candidate and oracle.shape == candidate.shape and oracle.values.numel()):
            return []
        axis = self.failure.layout.position_axis(oracle.shape)
        limit = self._limit(oracle, reference).rms
        if axis is None or oracle.values.shape[axis] != oracle.shape[axis] or not limit:
            return []
        error = (candidate.values.to(oracle.values.device) - oracle.values).movedim(axis, 0)
        return binned(error.flatten(1).square().mean(1).sqrt() / limit, _CHART_POSITIONS)


def binned(values: torch.Tensor, count: int) -> list[float]:
    """At most `count` values, each the largest of its bin, so that a lone spike survives."""
    if len(values) > count:
        values = torch.nn.functional.adaptive_max_pool1d(values[None], count)[0]
    return [_short(value) for value in values.tolist()]


def _short(value: float) -> float:
    return float(f"{value:.3g}")
