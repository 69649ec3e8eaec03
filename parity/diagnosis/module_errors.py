"""The error at each module: as it arises in a run, and when given the reference's values."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from parity.diagnosis import run_log
from parity.diagnosis.failure import GRADIENT_FLOOR, Failure
from parity.diagnosis.run_log import Boundary, RunLog, Values, record
from parity.diagnosis.sketch import Sketch
from parity.judge.dtypes import rounding_unit
from parity.judge.rule import LOGIC_LIMIT, Rule, is_zero_gradient, typical_size
from parity.judge.statistics import Distance, Limit, ratio
from parity.sides.request import ModuleCall
from parity.sides.result import Key
from parity.sides.torch.calls import MAIN
from parity.sides.torch.instance import Instance
from parity.sides.torch.pairing import outside_compiled, paired_modules

Triple = tuple[Sketch | None, Sketch | None, Sketch | None]


@dataclass(frozen=True, order=True)
class Error:
    #: Divided by its limit.
    ratio: float = 0.0
    relative: float = 0.0


@dataclass(frozen=True)
class Logs:
    """The logs of three runs. Where values were forced, all three were given the same."""

    oracle: RunLog
    reference: RunLog
    candidate: RunLog

    def at(self, call: ModuleCall, boundary: Boundary, key: str) -> Triple:
        oracle, reference, candidate = (
            log.records[call].boundaries[boundary].get(key) if call in log.records else None
            for log in (self.oracle, self.reference, self.candidate)
        )
        return oracle, reference, candidate


class ModuleErrors:
    def __init__(self, failure: Failure, *, compiled: bool = False) -> None:
        """With `compiled`, the candidate's compiled parts are watched only from outside."""
        self.failure, self.compiled = failure, compiled
        self.in_reference, self.in_candidate = paired_modules(failure.reference, failure.candidate)
        if compiled:
            self.in_candidate = outside_compiled(self.in_candidate, failure.candidate.module)
            self.in_reference = {name: self.in_reference[name] for name in self.in_candidate}
        reference = record(failure, failure.reference, self.in_reference, keep=True)
        candidate = record(failure, failure.candidate, self.in_candidate)
        self.observed = Logs(self._oracle(reference, None), reference, candidate)
        #: What a module is given and what it makes, in the direction of the failing pass.
        self.incoming: Boundary = "output_grad" if failure.backward else "input"
        self.outgoing: Boundary = "input_grad" if failure.backward else "output"
        self._errors: dict[tuple[int, ModuleCall, Boundary, bool], Error] = {}

    def _oracle(self, reference: RunLog, forced: Values | None) -> RunLog:
        if self.failure.oracle is self.failure.reference:
            return reference
        return record(
            self.failure, self.failure.oracle, self._in(self.failure.oracle), forced=forced
        )

    def _in(self, instance: Instance) -> dict[str, nn.Module]:
        return {n: m for n, m in instance.module.named_modules() if n in self.in_reference}

    @property
    def gap(self) -> float:
        """Between the two instrumented runs."""
        return self.observed.reference.gap(self.observed.candidate)

    @cached_property
    def calls(self) -> list[ModuleCall]:
        """Those that both sides make alike, in the order that their pass finishes them."""
        reference, candidate = self.observed.reference.records, self.observed.candidate.records
        counts = [Counter(call.name for call in records) for records in (reference, candidate)]
        calls = [
            call
            for call, entry in reference.items()
            if call in candidate
            and (entry.parent is None or counts[0][call.name] == counts[1][call.name])
            and (entry.parent is None or self._alike(call))
        ]
        return (
            sorted(calls, key=lambda call: -reference[call].start)
            if self.failure.backward
            else calls
        )

    def _alike(self, call: ModuleCall) -> bool:
        logs = self.observed
        for boundary in ("input", "output"):
            _, reference, candidate = logs.at(call, boundary, MAIN)
            if (reference and reference.shape) != (candidate and candidate.shape) or (
                boundary == "output" and not reference
            ):
                return False
        if self.failure.backward and not logs.candidate.records[call].tracked:
            return False
        # Where the logic of forward is known to agree, a boundary at which it does not has another
        # meaning on each side: a scale that was folded into the weights, say.
        if self._exact is not None:
            oracle, _, candidate = self._exact.at(call, "output", MAIN)
            return not oracle or oracle.distance(candidate).rms <= self._folded * oracle.size.rms
        return True

    @cached_property
    def _exact(self) -> Logs | None:
        failure = self.failure
        if failure.kind != "precision":
            return self.observed if failure.kind == "logic" and failure.backward else None
        wide = failure.pair.candidate.instance(torch.float64, failure.trial.weights)
        modules = paired_modules(failure.reference, wide)[1]
        return replace(
            self.observed, candidate=record(failure.changed(stage="forward"), wide, modules)
        )

    @property
    def _folded(self) -> float:
        """The relative error up to which weights that were derived in the job's dtype explain."""
        return max(LOGIC_LIMIT, 8 * rounding_unit(self.failure.pair.dtype))

    @cached_property
    def parents(self) -> dict[ModuleCall, ModuleCall | None]:
        alike, log = set(self.calls), self.observed.reference
        return {
            call: next((each for each in log.ancestors(call) if each in alike), None)
            for call in self.calls
        }

    def ancestors(self, call: ModuleCall) -> Iterator[ModuleCall]:
        while (parent := self.parents[call]) is not None:
            yield (call := parent)

    @cached_property
    def forced_calls(self) -> frozenset[ModuleCall]:
        """As many as fit in memory, nearest to the first difference first."""
        log = self.observed.reference
        if not log.overflowed:
            return frozenset(self.calls)
        first = next((c for c in self.calls if self.error(c).ratio > 1), self.calls[-1])
        line = [first, *self.ancestors(first)]

        def distance(call: ModuleCall) -> int:
            own = [call, *self.ancestors(call)]
            return len(set(own) ^ set(line))

        chosen, room = set(), run_log.KEPT_BYTES
        width = self.failure.dtype.itemsize if self.failure.dtype else 4
        for call in sorted(self.calls, key=distance):
            boundaries = log.records[call].boundaries
            size = sum(
                s.shape.numel()
                for p in (self.incoming, self.outgoing)
                for s in boundaries[p].values()
            )
            if size * width <= room:
                chosen.add(call)
                room -= size * width
        return frozenset(chosen)

    @cached_property
    def forced(self) -> Logs:
        """Each module gets the reference's inputs, or its upstream gradients, and passes on the
        reference's results: whatever error then shows is its own."""
        failure, reference, chosen = self.failure, self.observed.reference, self.forced_calls
        values, reference.values = reference.values, {}
        if reference.overflowed:
            values.clear()
            values = record(failure, failure.reference, self.in_reference, keep=chosen).values
        values = {
            place: tensor
            for place, tensor in values.items()
            if place[0] in chosen and self.parents[place[0]] is not None
        }
        candidate = record(failure, failure.candidate, self.in_candidate, forced=values)
        return Logs(self._oracle(reference, values), reference, candidate)

    def error(self, call: ModuleCall, logs: Logs | None = None) -> Error:
        """Of what the call makes: its outputs, or the gradients of its inputs and weights."""
        logs = logs or self.observed
        error = self.boundary_error(call, self.outgoing, logs)
        if not self.failure.backward:
            return error
        if logs.candidate.records[call].detaches and logs.at(call, self.incoming, MAIN)[0]:
            return Error(1 / LOGIC_LIMIT, 1.0)
        sides = (logs.oracle, logs.reference, logs.candidate)
        weights = (
            self._measure(*(log.final.get(key) for log in sides))
            for key in self._weights.get(call, ())
        )
        return max([error, *weights])

    def boundary_error(
        self, call: ModuleCall, boundary: Boundary, logs: Logs, *, main: bool = False
    ) -> Error:
        cached = (id(logs), call, boundary, main)
        if cached not in self._errors:
            errors = (
                self._measure(*triple) for _, triple in self.tensors(call, boundary, logs, main)
            )
            self._errors[cached] = max(errors, default=Error())
        return self._errors[cached]

    def tensors(
        self, call: ModuleCall, boundary: Boundary, logs: Logs, main: bool = False
    ) -> Iterator[tuple[str, Triple]]:
        """Those that both sides have at a boundary, by key."""
        carrier: Boundary = "input" if boundary.startswith("input") else "output"
        for key in [MAIN] if main else logs.reference.records[call].boundaries[carrier]:
            _, reference, candidate = logs.at(call, carrier, key)
            if (
                reference
                and candidate
                and (reference.shape, reference.floating) == (candidate.shape, candidate.floating)
            ):
                yield key, logs.at(call, boundary, key)

    @cached_property
    def _weights(self) -> Mapping[ModuleCall, list[Key]]:
        """Each weight's gradient belongs to the nearest module that holds it and was called."""
        owners, found = {call.name: call for call in self.calls}, defaultdict(list)
        for key in self.observed.reference.final:
            if key.kind == "param_grad" and key in self.observed.candidate.known:
                steps = key.name.split(".")
                names = (".".join(steps[:n]) for n in reversed(range(len(steps))))
                found[next(owners[name] for name in names if name in owners)].append(key)
        return found

    @cached_property
    def _greatest(self) -> float:
        final: Iterable[Sketch] = (
            self.observed.oracle.final.values() if self.failure.backward else ()
        )
        return max((each.size.rms for each in final), default=0.0)

    def allowed(self, oracle: Sketch, reference: Sketch | None) -> Limit:
        if self.failure.kind == "logic":
            return Rule.logic_limit(oracle.size, self._greatest, Distance(), torch.float64)
        if self.failure.kind == "budget":
            return Limit(
                Distance(self.failure.budget, math.inf),
                Distance(oracle.size.rms + self._greatest / 100, 1),
            )
        zero = is_zero_gradient(oracle.size.rms, self._greatest, torch.float64)
        size, error = (
            typical_size(self._greatest) if zero else oracle.size,
            oracle.distance(reference),
        )
        return self.failure.precision_limit(size, error if error.finite else Distance())

    def _measure(
        self, oracle: Sketch | None, reference: Sketch | None, candidate: Sketch | None
    ) -> Error:
        if oracle is None:  # A gradient that the reference stops.
            passes = (
                self.failure.backward
                and candidate
                and candidate.size.rms > self._greatest * LOGIC_LIMIT
            )
            return Error(1 / LOGIC_LIMIT, math.inf) if passes else Error()
        error, allowed = oracle.distance(candidate), self.allowed(oracle, reference)
        worst = max(ratio(error.rms, allowed.rms), ratio(error.largest, allowed.largest))
        return Error(worst, ratio(error.rms, oracle.size.rms + GRADIENT_FLOOR * self._greatest))
