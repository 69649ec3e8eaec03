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
from parity.diagnosis.survey import Survey
from parity.diagnosis.tape import Port
from parity.judge.rule import LOGIC_LIMIT
from parity.report.diagnosis import ModuleError
from parity.runners.request import ModuleCall
from parity.runners.torch.calls import MAIN

# An error this many times smaller than the largest is not where the failure comes from. In float64
# one fault varies that much from layer to layer; in the job's dtype rounding is close behind it.
_MINOR = {"logic": 1000.0, "precision": 4.0, "opaque": 4.0, "budget": 1.0}
# A module's error may be this many times smaller than what later layers make of it.
_DILUTED = 30.0
# Float64's rounding through a deep model, as a share of the logic limit.
_NOISE = 1e-5
_CHART_POSITIONS = 64


@dataclass(frozen=True)
class Evidence:
    culprit: ModuleCall
    ratio: float
    #: The boundary at which it shows.
    call: ModuleCall
    port: Port


@dataclass
class Location:
    survey: Survey
    #: Forcing outgoing the candidate raise, so modules are judged as they were observed.
    unforced: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        try:
            self.unforced = not self.survey.forced.candidate.records.keys() >= {*self.survey.calls}
        except SideError:
            self.unforced = True

    def _is_forced(self, call: ModuleCall) -> bool:
        return not self.unforced and call in self.survey.forced_calls

    def _result(self, call: ModuleCall) -> float | None:
        """The error of a call's results that is its own; None where that cannot be told."""
        survey = self.survey
        view = survey.forced if self._is_forced(call) else survey.observed
        if view.candidate.records[call].detaches:
            return survey.error(call, view).ratio
        incoming = [triple for _, triple in survey.tensors(call, survey.incoming, view)]
        if any(truth and not theirs for truth, _, theirs in incoming):
            return None  # No gradient reached it.
        if not self._is_forced(call) and survey.port_error(call, survey.incoming, view).ratio > 1:
            return None
        return survey.error(call, view).ratio

    def _handed(self, call: ModuleCall, *, main: bool = False) -> float:
        """The error of what its parent gives to a call."""
        if not self._is_forced(call) or self.survey.parents[call] is None:
            return 0.0
        if self.survey.forced.candidate.records[call].detaches:
            return 0.0
        return self.survey.port_error(
            call, self.survey.incoming, self.survey.forced, main=main
        ).ratio

    @cached_property
    def _faint(self) -> float:
        """The least error over limit that counts. In float64 it follows the failure down: a fault
        that fails only the gradients may stay under the limit all through forward."""
        if self.survey.scene.regime != "logic":
            return 1.0
        return min(1.0, max(self.survey.gap / LOGIC_LIMIT / _DILUTED, _NOISE))

    @cached_property
    def _suspects(self) -> list[ModuleCall]:
        """Calls whose error reaches the end. One that is gone by the time that an enclosing module
        returns only means that the two sides draw their inner boundaries differently."""
        survey = self.survey
        if survey.scene.regime == "precision":
            return survey.calls
        wrong = {call for call in survey.calls if survey.error(call).ratio > self._faint}
        if survey.scene.backward:
            return [call for call in survey.calls if call in wrong or self._handed(call) > 1]
        wrong |= {call for call in survey.calls if survey.parents[call] is None}
        found: list[ModuleCall] = []
        for call in survey.calls:
            if call in wrong and wrong.issuperset(survey.ancestors(call)):
                found.append(call)
            elif call not in wrong and self._completes_a_sibling(call):
                found = [each for each in found if survey.parents[each] != survey.parents[call]]
        return found

    def _completes_a_sibling(self, call: ModuleCall) -> bool:
        """It is right on its own side's input, which is not ours, and wrong on ours."""
        other_input = self.survey.port_error(call, "input", self.survey.observed, main=True)
        return other_input.ratio > 1 and (self._result(call) or 0) > 1 and self._handed(call) <= 1

    def _evidence(self) -> Iterator[Evidence]:
        seen: set[Evidence] = set()
        for call in self._suspects:
            found = list(self._handed_down(call, main=True))
            if (own := self._result(call) or 0.0) > self._faint:
                found.append(Evidence(call, own, call, self.survey.outgoing))
            # A mask or a table may come in another form, so it is blamed only for a first
            # difference that nothing else explains.
            if not found and not seen and self.survey.scene.regime != "precision":
                found = list(self._handed_down(call, main=False))
            yield from (each for each in found if each not in seen)
            seen.update(found)

    def _handed_down(self, call: ModuleCall, *, main: bool) -> Iterator[Evidence]:
        """Errors in what the modules around a call hand to the next one in, from the top."""
        survey = self.survey
        for inner in reversed([call, *survey.ancestors(call)]):
            error = self._handed(inner, main=main)
            if error > self._faint and (parent := survey.parents[inner]):
                yield Evidence(parent, error, inner, survey.incoming)

    @cached_property
    def evidence(self) -> list[Evidence]:
        """In the order of the pass, without what is minor."""
        found = list(self._evidence())
        top = max((each.ratio for each in found), default=0)
        least = max(top / _MINOR[self.survey.scene.regime], min(1, top / _MINOR["precision"]))
        return [each for each in found if each.ratio >= least]

    @cached_property
    def culprits(self) -> list[ModuleCall]:
        """Every call that is wrong by itself, however little."""
        return list(dict.fromkeys(each.culprit for each in self._evidence()))

    @cached_property
    def changes_input(self) -> ModuleCall | None:
        """A call that overwrites a tensor which its caller still needs. Forcing hides that, since
        it hands out copies."""
        survey, view = self.survey, self.survey.observed
        for call in survey.calls:
            theirs, ours = view.candidate.records[call], view.reference.records[call]
            parent = survey.parents[call]
            if theirs.changes_input and not ours.changes_input and parent in self._suspects:
                return call
        return None

    @cached_property
    def culprit(self) -> ModuleCall | None:
        survey = self.survey
        if self.evidence:
            first = self.evidence[0]
            parent = survey.parents[first.culprit]
            # If its parent is wrong with this one put right, the parent may be making up for it.
            if (
                parent
                and first.port == "output"
                and any(
                    e.culprit == parent or self._is_folded(e.culprit, first.culprit)
                    for e in self.evidence
                )
            ):
                return parent
            return first.culprit
        if survey.scene.regime != "logic":
            return None
        if self.changes_input:
            return self.changes_input
        for call in self._suspects[:1]:
            for each in (call, *survey.ancestors(call)):
                if survey.port_error(each, survey.incoming, survey.observed).ratio <= 1:
                    return each
        return survey.calls[-1] if survey.calls else None

    def _is_folded(self, call: ModuleCall, into: ModuleCall) -> bool:
        """A sibling that has lost its weights, as a batch norm does to its convolution."""
        survey = self.survey
        ours, theirs = (list(side[call.name].parameters()) for side in (survey.ours, survey.theirs))
        siblings = call != into and survey.parents[call] == survey.parents[into]
        return siblings and bool(ours) and not theirs

    def chart(self) -> list[ModuleError]:
        survey = self.survey
        own = {call: self._result(call) for call in survey.calls}
        for call in survey.calls:
            if (parent := survey.parents[call]) and (known := own[parent]) is not None:
                own[parent] = max(known, self._handed(call, main=True))
        for each in self.evidence:
            own[each.culprit] = max(own[each.culprit] or 0.0, each.ratio)
        return [
            ModuleError(
                name=call.name,
                stage=survey.scene.stage,
                relative=_short(survey.error(call).relative),
                ratio=_short(survey.error(call).ratio),
                own_ratio=None if (ratio := own[call]) is None else _short(ratio),
                by_position=self._by_position(call),
            )
            for call in survey.calls
        ]

    def _by_position(self, call: ModuleCall) -> list[float]:
        survey = self.survey
        truth, ours, theirs = survey.observed.at(call, survey.outgoing, MAIN)
        if not truth or not theirs or truth.shape != theirs.shape or not truth.values.numel():
            return []
        axis = survey.scene.layout.position_axis(truth.shape)
        if axis is None or truth.values.shape[axis] != truth.shape[axis]:
            return []
        error = (theirs.values.to(truth.values.device) - truth.values).movedim(axis, 0).flatten(1)
        limit = survey.allowed(truth, ours).rms
        return binned(error.square().mean(1).sqrt() / limit, _CHART_POSITIONS) if limit else []


def binned(values: torch.Tensor, count: int) -> list[float]:
    """At most `count` values, each the largest of its bin, so that a lone spike survives."""
    if len(values) > count:
        values = torch.nn.functional.adaptive_max_pool1d(values[None], count)[0]
    return [_short(value) for value in values.tolist()]


def _short(value: float) -> float:
    return float(f"{value:.3g}")
