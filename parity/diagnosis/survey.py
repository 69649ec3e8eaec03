"""The error at each module: as it arises in a run, and when given the reference's values."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from parity.diagnosis import tape as tapes
from parity.diagnosis.scene import GRADIENT_FLOOR, Scene
from parity.diagnosis.sketch import Sketch
from parity.diagnosis.tape import Port, Tape, Values, record
from parity.judge.dtypes import rounding_unit
from parity.judge.rule import LOGIC_LIMIT, Limit, Rule, is_zero_gradient, typical_size
from parity.judge.statistics import Gap, ratio
from parity.runners.request import ModuleCall
from parity.runners.result import Key
from parity.runners.torch.calls import MAIN
from parity.runners.torch.instance import Instance
from parity.runners.torch.pairing import outside_compiled, paired_modules

Triple = tuple[Sketch | None, Sketch | None, Sketch | None]


@dataclass(frozen=True, order=True)
class Error:
    #: Divided by its limit.
    ratio: float = 0.0
    relative: float = 0.0


@dataclass(frozen=True)
class View:
    """Three runs that met the same values at every forced boundary."""

    truth: Tape
    reference: Tape
    candidate: Tape

    def at(self, call: ModuleCall, port: Port, key: str) -> Triple:
        truth, ours, theirs = (
            tape.records[call].ports[port].get(key) if call in tape.records else None
            for tape in (self.truth, self.reference, self.candidate)
        )
        return truth, ours, theirs


class Survey:
    def __init__(self, scene: Scene, *, compiled: bool = False) -> None:
        """With `compiled`, the candidate's compiled parts are watched only from outside."""
        self.scene, self.compiled = scene, compiled
        self.ours, self.theirs = paired_modules(scene.reference, scene.candidate)
        if compiled:
            self.theirs = outside_compiled(self.theirs, scene.candidate.module)
            self.ours = {name: self.ours[name] for name in self.theirs}
        reference = record(scene, scene.reference, self.ours, keep=True)
        candidate = record(scene, scene.candidate, self.theirs)
        self.observed = View(self._truth(reference, None), reference, candidate)
        #: What a module is given and what it makes, in the direction of the scene's pass.
        self.incoming: Port = "output_grad" if scene.backward else "input"
        self.outgoing: Port = "input_grad" if scene.backward else "output"
        self._errors: dict[tuple[int, ModuleCall, Port, bool], Error] = {}

    def _truth(self, reference: Tape, forced: Values | None) -> Tape:
        if self.scene.oracle is self.scene.reference:
            return reference
        return record(self.scene, self.scene.oracle, self._in(self.scene.oracle), forced=forced)

    def _in(self, instance: Instance) -> dict[str, nn.Module]:
        return {n: m for n, m in instance.module.named_modules() if n in self.ours}

    @property
    def gap(self) -> float:
        """Between the two instrumented runs."""
        return self.observed.reference.gap(self.observed.candidate)

    @cached_property
    def calls(self) -> list[ModuleCall]:
        """Those that both sides make alike, in the order that their pass finishes them."""
        ours, theirs = self.observed.reference.records, self.observed.candidate.records
        counts = [Counter(call.name for call in records) for records in (ours, theirs)]
        calls = [
            call
            for call, entry in ours.items()
            if call in theirs
            and (entry.parent is None or counts[0][call.name] == counts[1][call.name])
            and (entry.parent is None or self._alike(call))
        ]
        return sorted(calls, key=lambda call: -ours[call].start) if self.scene.backward else calls

    def _alike(self, call: ModuleCall) -> bool:
        view = self.observed
        for port in ("input", "output"):
            _, ours, theirs = view.at(call, port, MAIN)
            if (ours and ours.shape) != (theirs and theirs.shape) or (
                port == "output" and not ours
            ):
                return False
        if self.scene.backward and not view.candidate.records[call].tracked:
            return False
        # Where the logic of forward is known to agree, a boundary at which it does not has another
        # meaning on each side: a scale that was folded into the weights, say.
        if self._exact is not None:
            truth, _, theirs = self._exact.at(call, "output", MAIN)
            return not truth or truth.distance(theirs).rms <= self._folded * truth.size.rms
        return True

    @cached_property
    def _exact(self) -> View | None:
        scene = self.scene
        if scene.regime != "precision":
            return self.observed if scene.regime == "logic" and scene.backward else None
        wide = scene.pair.candidate.instance(torch.float64, scene.trial.weights)
        modules = paired_modules(scene.reference, wide)[1]
        return replace(self.observed, candidate=record(scene.at("forward"), wide, modules))

    @property
    def _folded(self) -> float:
        """The relative error up to which weights that were derived in the job's dtype explain."""
        return max(LOGIC_LIMIT, 8 * rounding_unit(self.scene.pair.dtype))

    @cached_property
    def parents(self) -> dict[ModuleCall, ModuleCall | None]:
        alike, tape = set(self.calls), self.observed.reference
        return {
            call: next((each for each in tape.ancestors(call) if each in alike), None)
            for call in self.calls
        }

    def ancestors(self, call: ModuleCall) -> Iterator[ModuleCall]:
        while (parent := self.parents[call]) is not None:
            yield (call := parent)

    @cached_property
    def forced_calls(self) -> frozenset[ModuleCall]:
        """As many as fit in memory, nearest to the first difference first."""
        tape = self.observed.reference
        if not tape.overflowed:
            return frozenset(self.calls)
        first = next((c for c in self.calls if self.error(c).ratio > 1), self.calls[-1])
        line = [first, *self.ancestors(first)]

        def distance(call: ModuleCall) -> int:
            own = [call, *self.ancestors(call)]
            return len(set(own) ^ set(line))

        chosen, room = set(), tapes.KEPT_BYTES
        width = self.scene.dtype.itemsize if self.scene.dtype else 4
        for call in sorted(self.calls, key=distance):
            ports = tape.records[call].ports
            size = sum(
                s.shape.numel() for p in (self.incoming, self.outgoing) for s in ports[p].values()
            )
            if size * width <= room:
                chosen.add(call)
                room -= size * width
        return frozenset(chosen)

    @cached_property
    def forced(self) -> View:
        """Each module gets the reference's inputs, or its upstream gradients, and passes on the
        reference's results: whatever error then shows is its own."""
        scene, reference, chosen = self.scene, self.observed.reference, self.forced_calls
        values, reference.values = reference.values, {}
        if reference.overflowed:
            values.clear()
            values = record(scene, scene.reference, self.ours, keep=chosen).values
        values = {
            place: tensor
            for place, tensor in values.items()
            if place[0] in chosen and self.parents[place[0]] is not None
        }
        candidate = record(scene, scene.candidate, self.theirs, forced=values)
        return View(self._truth(reference, values), reference, candidate)

    def error(self, call: ModuleCall, view: View | None = None) -> Error:
        """Of what the call makes: its outputs, or the gradients of its inputs and weights."""
        view = view or self.observed
        error = self.port_error(call, self.outgoing, view)
        if not self.scene.backward:
            return error
        if view.candidate.records[call].detaches and view.at(call, self.incoming, MAIN)[0]:
            return Error(1 / LOGIC_LIMIT, 1.0)
        tapes_ = (view.truth, view.reference, view.candidate)
        weights = (
            self._measure(*(tape.final.get(key) for tape in tapes_))
            for key in self._weights.get(call, ())
        )
        return max([error, *weights])

    def port_error(self, call: ModuleCall, port: Port, view: View, *, main: bool = False) -> Error:
        cached = (id(view), call, port, main)
        if cached not in self._errors:
            errors = (self._measure(*triple) for _, triple in self.tensors(call, port, view, main))
            self._errors[cached] = max(errors, default=Error())
        return self._errors[cached]

    def tensors(
        self, call: ModuleCall, port: Port, view: View, main: bool = False
    ) -> Iterator[tuple[str, Triple]]:
        """Those that both sides have at a boundary, by key."""
        carrier: Port = "input" if port.startswith("input") else "output"
        for key in [MAIN] if main else view.reference.records[call].ports[carrier]:
            _, ours, theirs = view.at(call, carrier, key)
            if ours and theirs and (ours.shape, ours.floating) == (theirs.shape, theirs.floating):
                yield key, view.at(call, port, key)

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
        final: Iterable[Sketch] = self.observed.truth.final.values() if self.scene.backward else ()
        return max((each.size.rms for each in final), default=0.0)

    def allowed(self, truth: Sketch, ours: Sketch | None) -> Limit:
        if self.scene.regime == "logic":
            return Rule.logic_limit(truth.size, self._greatest, Gap())
        if self.scene.regime == "budget":
            return Limit(
                Gap(self.scene.budget, math.inf), Gap(truth.size.rms + self._greatest / 100, 1)
            )
        zero = is_zero_gradient(truth.size.rms, self._greatest, torch.float64)
        size, error = typical_size(self._greatest) if zero else truth.size, truth.distance(ours)
        return self.scene.precision_limit(
            size, error if error.finite else Gap(), gradient=self.scene.backward
        )

    def _measure(self, truth: Sketch | None, ours: Sketch | None, theirs: Sketch | None) -> Error:
        if truth is None:  # A gradient that the reference stops.
            passes = (
                self.scene.backward and theirs and theirs.size.rms > self._greatest * LOGIC_LIMIT
            )
            return Error(1 / LOGIC_LIMIT, math.inf) if passes else Error()
        error, allowed = truth.distance(theirs), self.allowed(truth, ours)
        worst = max(ratio(error.rms, allowed.rms), ratio(error.largest, allowed.largest))
        return Error(worst, ratio(error.rms, truth.size.rms + GRADIENT_FLOOR * self._greatest))
