"""Names the module where a failure starts.

A module is at fault if it is wrong although it was given the reference's values, and its children's
results were the reference's too. That error shows either in its own results or in what it hands to
a child. Of such modules, the first to matter in the order of the pass is named.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from parity.core.errors import SideError
from parity.diagnosis.module_errors import ModuleErrors
from parity.diagnosis.run_log import Boundary
from parity.judge.rule import LOGIC_LIMIT
from parity.report.diagnosis import ModuleError
from parity.sides.request import ModuleCall
from parity.sides.torch.calls import MAIN

# An error this many times smaller than the largest is not where the failure comes from. In float64
# one fault varies that much from layer to layer; in the job's dtype rounding is close behind it.
_MINOR = {"logic": 1000.0, "precision": 4.0, "opaque": 4.0, "budget": 1.0}
# A module's error may be this many times smaller than what later layers make of it.
_DILUTED = 30.0
# Float64's rounding through a deep model, as a share of the logic limit.
_NOISE = 1e-5
_CHART_POSITIONS = 64


@dataclass(frozen=True)
class WrongCall:
    culprit: ModuleCall
    ratio: float
    #: The boundary at which it shows.
    call: ModuleCall
    boundary: Boundary


@dataclass
class Location:
    errors: ModuleErrors
    #: The candidate raised when given the reference's values, so it is judged on its own.
    unforced: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        try:
            self.unforced = not self.errors.forced.candidate.records.keys() >= {*self.errors.calls}
        except SideError:
            self.unforced = True

    def _is_forced(self, call: ModuleCall) -> bool:
        return not self.unforced and call in self.errors.forced_calls

    def _own_error(self, call: ModuleCall) -> float | None:
        """The error of a call's results that is its own; None where that cannot be told."""
        errors = self.errors
        logs = errors.forced if self._is_forced(call) else errors.observed
        if logs.candidate.records[call].detaches:
            return errors.error(call, logs).ratio
        tracked = [side.records[call].input_is_tracked for side in (logs.reference, logs.candidate)]
        if errors.failure.backward and tracked == [True, False]:
            return None  # The graph was cut before it.
        incoming = [triple for _, triple in errors.tensors(call, errors.incoming, logs)]
        if any(oracle and not candidate for oracle, _, candidate in incoming):
            return None  # No gradient reached it.
        if (
            not self._is_forced(call)
            and errors.boundary_error(call, errors.incoming, logs).ratio > 1
        ):
            return None
        return errors.error(call, logs).ratio

    def _input_error(self, call: ModuleCall, *, main: bool = False) -> float:
        """The error of what its parent gives to a call."""
        if not self._is_forced(call) or self.errors.parents[call] is None:
            return 0.0
        if self.errors.forced.candidate.records[call].detaches:
            return 0.0
        return self.errors.boundary_error(
            call, self.errors.incoming, self.errors.forced, main=main
        ).ratio

    @cached_property
    def _least_ratio(self) -> float:
        """The least error over limit that counts. In float64 it follows the failure down: a fault
        that fails only the gradients may stay under the limit all through forward."""
        if self.errors.failure.kind != "logic":
            return 1.0
        return min(1.0, max(self.errors.gap / LOGIC_LIMIT / _DILUTED, _NOISE))

    @cached_property
    def _suspects(self) -> list[ModuleCall]:
        """Calls whose error reaches the end. One that is gone by the time that an enclosing module
        returns only means that the two sides draw their inner boundaries differently."""
        errors = self.errors
        if errors.failure.kind == "precision":
            return errors.calls
        wrong = {call for call in errors.calls if errors.error(call).ratio > self._least_ratio}
        if errors.failure.backward:
            return [call for call in errors.calls if call in wrong or self._input_error(call) > 1]
        wrong |= {call for call in errors.calls if errors.parents[call] is None}
        found: list[ModuleCall] = []
        for call in errors.calls:
            if call in wrong and wrong.issuperset(errors.ancestors(call)):
                found.append(call)
            elif call not in wrong and self._compensates_for_previous_module(call):
                found = [each for each in found if errors.parents[each] != errors.parents[call]]
        return found

    def _compensates_for_previous_module(self, call: ModuleCall) -> bool:
        """It expects another input than the reference's module does, and is right on that input."""
        other_input = self.errors.boundary_error(call, "input", self.errors.observed, main=True)
        return (
            other_input.ratio > 1
            and (self._own_error(call) or 0) > 1
            and self._input_error(call) <= 1
        )

    def _all_wrong_calls(self) -> Iterator[WrongCall]:
        seen: set[WrongCall] = set()
        for call in self._suspects:
            found = list(self._wrong_inputs(call, main=True))
            if (own := self._own_error(call) or 0.0) > self._least_ratio:
                found.append(WrongCall(call, own, call, self.errors.outgoing))
            # A mask or a table may come in another form, so it is blamed only for a first
            # difference that nothing else explains.
            if not found and not seen and self.errors.failure.kind != "precision":
                found = list(self._wrong_inputs(call, main=False))
            yield from (each for each in found if each not in seen)
            seen.update(found)

    def _wrong_inputs(self, call: ModuleCall, *, main: bool) -> Iterator[WrongCall]:
        """Errors in what the modules around a call hand to the next one in, from the top."""
        errors = self.errors
        for inner in reversed([call, *errors.ancestors(call)]):
            error = self._input_error(inner, main=main)
            if error > self._least_ratio and (parent := errors.parents[inner]):
                yield WrongCall(parent, error, inner, errors.incoming)

    @cached_property
    def wrong_calls(self) -> list[WrongCall]:
        """In the order of the pass, without what is minor."""
        found = list(self._all_wrong_calls())
        top = max((each.ratio for each in found), default=0)
        # Under a budget every module may be inexact, and the one that adds most is wanted.
        failure = self.errors.failure
        minor = _MINOR["budget" if failure.pair.rule.budget else failure.kind]
        least = max(top / minor, min(1, top / _MINOR["precision"]))
        return [each for each in found if each.ratio >= least]

    @cached_property
    def culprits(self) -> list[ModuleCall]:
        """Every call that is wrong by itself, however little."""
        return list(dict.fromkeys(each.culprit for each in self._all_wrong_calls()))

    @cached_property
    def changes_input(self) -> ModuleCall | None:
        """A call that overwrites a tensor which its caller still needs. Forcing hides that, since
        it hands out copies."""
        errors, logs = self.errors, self.errors.observed
        for call in errors.calls:
            candidate, reference = logs.candidate.records[call], logs.reference.records[call]
            parent = errors.parents[call]
            if candidate.changes_input and not reference.changes_input and parent in self._suspects:
                return call
        return None

    @cached_property
    def culprit(self) -> ModuleCall | None:
        errors = self.errors
        if self.wrong_calls:
            first = self.wrong_calls[0]
            parent = errors.parents[first.culprit]
            # If its parent is wrong with this one put right, the parent may be making up for it.
            if (
                parent
                and first.boundary == "output"
                and any(
                    e.culprit == parent or self._is_folded(e.culprit, first.culprit)
                    for e in self.wrong_calls
                )
            ):
                return parent
            return first.culprit
        if errors.failure.kind != "logic":
            return None
        if self.changes_input:
            return self.changes_input
        for call in self._suspects[:1]:
            for each in (call, *errors.ancestors(call)):
                if errors.boundary_error(each, errors.incoming, errors.observed).ratio <= 1:
                    return each
        return errors.calls[-1] if errors.calls else None

    def _is_folded(self, call: ModuleCall, into: ModuleCall) -> bool:
        """A sibling that has lost its weights, as a batch norm does to its convolution."""
        errors = self.errors
        reference, candidate = (
            list(side[call.name].parameters())
            for side in (errors.in_reference, errors.in_candidate)
        )
        siblings = call != into and errors.parents[call] == errors.parents[into]
        return siblings and bool(reference) and not candidate

    def chart(self) -> list[ModuleError]:
        errors = self.errors
        own = {call: self._own_error(call) for call in errors.calls}
        for call in errors.calls:
            if (parent := errors.parents[call]) and (known := own[parent]) is not None:
                own[parent] = max(known, self._input_error(call, main=True))
        for each in self.wrong_calls:
            own[each.culprit] = max(own[each.culprit] or 0.0, each.ratio)
        return [
            ModuleError(
                name=call.name,
                stage=errors.failure.stage,
                relative=_short(errors.error(call).relative),
                ratio=_short(errors.error(call).ratio),
                own_ratio=None if (ratio := own[call]) is None else _short(ratio),
                by_position=self._by_position(call),
            )
            for call in errors.calls
        ]

    def _by_position(self, call: ModuleCall) -> list[float]:
        errors = self.errors
        oracle, reference, candidate = errors.observed.at(call, errors.outgoing, MAIN)
        if (
            not oracle
            or not candidate
            or oracle.shape != candidate.shape
            or not oracle.values.numel()
        ):
            return []
        axis = errors.failure.layout.position_axis(oracle.shape)
        if axis is None or oracle.values.shape[axis] != oracle.shape[axis]:
            return []
        error = (
            (candidate.values.to(oracle.values.device) - oracle.values).movedim(axis, 0).flatten(1)
        )
        limit = errors.allowed(oracle, reference).rms
        return binned(error.square().mean(1).sqrt() / limit, _CHART_POSITIONS) if limit else []


def binned(values: torch.Tensor, count: int) -> list[float]:
    """At most `count` values, each the largest of its bin, so that a lone spike survives."""
    if len(values) > count:
        values = torch.nn.functional.adaptive_max_pool1d(values[None], count)[0]
    return [_short(value) for value in values.tolist()]


def _short(value: float) -> float:
    return float(f"{value:.3g}")
