"""Tries each known cause. One is reported only if it closes the gap, on a second input too, and no
rival that predicts something else closes it as well."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from parity.comparison.trial import NotApplicable, Trial
from parity.core.descriptors import Cause
from parity.core.errors import SideError
from parity.core.registry import CAUSES, load
from parity.diagnosis.causes.experiments import FEWEST, Experiments, Hypothesis, ModuleExperiments
from parity.diagnosis.causes.memory import memory_cause, state_cause
from parity.diagnosis.causes.non_finite import non_finite_cause
from parity.diagnosis.causes.opened import FORMULAS
from parity.diagnosis.causes.widening import widened
from parity.diagnosis.clock import OutOfTime
from parity.diagnosis.compiled import ran_compiled
from parity.diagnosis.failure import Failure
from parity.diagnosis.location import Location
from parity.probes.integers import other_inputs
from parity.sides.example import Example
from parity.sides.request import ModuleCall
from parity.sides.torch.calls import ROOT, layer_pattern

# Two predictions this near, as a share of the gap, are the same: fitted values have 3 to 7 digits.
_ALIKE = 1e-3
# What a right cause leaves is rounding. A rival that leaves this many times as much leaves more.
_CLEARLY_BETTER = 1.5
# From one input to the next, by this factor at most.
_NOISE_VARIES = 2.0
_ANOTHER_FAULT = "That module's own gap closes if {}, but the model's does not."
_ONE_INPUT = "On this input the gap closes if {}, but that is not so on the one that you gave."
# A wrong count, of rows or of targets, is a factor too, but another one on each input.
_FACTORS = ("output-scale", "factor", "gradient")


@dataclass(frozen=True)
class Explanation:
    kind: str
    text: str
    #: Why it is not stated although it closes the gap of the module at fault.
    doubt: str | None = None
    #: Another cause that fits as well, so that neither is stated.
    rival: str | None = None


@dataclass(frozen=True)
class _Fit:
    """A hypothesis that closes the gap, and what it leaves of it."""

    explanation: Explanation
    residual: Tensor
    experiments: Experiments

    def predicts_as(self, other: "_Fit") -> bool:
        """Then the two are one change in other words, as a factor on scores is one on queries."""
        if self.experiments is not other.experiments:
            return False
        apart, gap = float((self.residual - other.residual).norm()), self.experiments.gap
        return apart <= max(_ALIKE * gap, float(self.residual.norm()) / _CLEARLY_BETTER)


class _Search:
    def __init__(self, failure: Failure, location: Location | None, given: Example) -> None:
        self.failure, self.location, self.given = failure, location, given
        self.culprit = (location and location.culprit) or ROOT
        self.scopes = _scopes(self.culprit, location.culprits if location else [])
        self.fits: list[_Fit] = []
        self.partial: Explanation | None = None
        self.by_chance: Explanation | None = None
        self._experiments = cache(self._make_experiments)

    def _make_experiments(
        self, rounding: bool, opened: bool
    ) -> tuple[Experiments, Experiments] | None:
        """One to try hypotheses in, and one to confirm them in."""
        if opened:
            closed = self._experiments(rounding, False)
            if not closed or not any(op.name in FORMULAS for op in closed[0].ops):
                return None
            screen = closed[0].opened()
            return screen, screen if closed[0] is closed[1] else closed[1].opened()
        failure, culprit = self.failure, self.culprit
        instance = failure.reference if rounding else failure.oracle
        if not rounding and instance.dtype != torch.float64:
            return None
        whole = screen = Experiments(failure, instance, culprit, self.scopes[0])
        if self.location and culprit.name and not failure.backward:
            with suppress(SideError, LookupError):  # Its arguments may refuse to be copied.
                counterpart = self.location.errors.in_candidate[culprit.name]
                part = ModuleExperiments(failure, instance, culprit, counterpart)
                screen = part if part.usable and part.gap > 1e-9 else whole
        return (screen, whole) if screen.usable else None

    @property
    def has_too_few_numbers(self) -> bool:
        """As a loss has. In the forward pass alone."""
        failure = self.failure
        outputs = failure.comparison.reference.result(failure.grad).outputs
        few = sum(tensor.numel() for tensor in outputs.values()) < FEWEST
        return few and failure.stage == "forward" and not self._experiments(False, False)

    @cached_property
    def _second_input(self) -> Failure | None:
        failure, trial = self.failure, self.failure.trial
        if trial.calls or not failure.pair.reference.abilities.new_inputs:
            return None
        with suppress(NotApplicable):
            example = other_inputs(failure.pair, trial.example, failure.pair.seed + 1)
            other = replace(trial, example=example, probe="diagnosis", label="")
            return replace(failure, comparison=failure.pair.compare(other))
        return None

    def _holds_again(self, hypothesis: Hypothesis, experiments: Experiments) -> bool:
        if self._second_input is None:
            return True
        with suppress(SideError):
            again = experiments.on(self._second_input)
            left = float(again.residual(hypothesis.alteration).norm())
            most = _NOISE_VARIES * max(again.tolerated, experiments.tolerated)
            return left <= most or not math.isfinite(again.gap)
        return True

    @cached_property
    def _passing_input(self) -> Failure | None:
        """The user's own input, if the search found the failure on another."""
        failure, trial = self.failure, self.failure.trial
        if trial.calls or trial.example is self.given:
            return None
        other = Trial(example=self.given, weights=trial.weights, probe="diagnosis")
        comparison = failure.pair.compare(other)
        return None if comparison.failed else replace(failure, comparison=comparison)

    def _holds_where_it_passes(self, hypothesis: Hypothesis, experiments: Experiments) -> bool:
        """At one size much fits by chance: at a length of 1, a dropped tail is a lost gradient."""
        with suppress(SideError):
            if self._passing_input is not None:
                there = experiments.on(self._passing_input)
                left = float(there.residual(hypothesis.alteration).norm())
                return left <= _NOISE_VARIES * max(there.gap, experiments.tolerated)
        return True

    def try_cause(self, cause: Cause, *, opened: bool) -> None:
        if not _suits(cause, self.failure):
            return
        if (both := self._experiments(cause.rounding, opened)) is None:
            return
        screen, whole = both
        may_be_chance = self.failure.resized or cause.name in _FACTORS
        for hypothesis, residual in closing_hypotheses(cause, screen):
            fit = _Fit(Explanation(cause.name, hypothesis.text), residual, screen)
            if any(fit.predicts_as(other) for other in self.fits):
                continue
            # Roundings that follow one another amplify the least difference, so that one is
            # predictable only within its module.
            if cause.rounding:
                self.fits.append(fit)
                return
            confirmed = whole if screen is whole else _confirmed(hypothesis, whole, self.scopes)
            if confirmed is None:
                self.partial = self.partial or replace(fit.explanation, doubt=_ANOTHER_FAULT)
            elif may_be_chance and not self._holds_where_it_passes(hypothesis, confirmed):
                self.by_chance = self.by_chance or replace(fit.explanation, doubt=_ONE_INPUT)
            elif self._holds_again(hypothesis, confirmed):
                self.fits.append(fit)
                if self.failure.kind == "logic":
                    return

    def winner(self) -> Explanation | None:
        best, *rivals = sorted(self.fits, key=lambda fit: float(fit.residual.norm()))
        left = float(best.residual.norm())
        close = [r for r in rivals if float(r.residual.norm()) < _CLEARLY_BETTER * left]
        if close:
            return Explanation("", close[0].explanation.text, rival=best.explanation.text)
        return best.explanation


def _order() -> list[tuple[Cause, bool]]:
    """The known causes, then those that fit any formula; then these inside fused functions."""
    whole = sorted(CAUSES.values(), key=lambda cause: cause.general)
    inside = [cause for cause in whole if cause.general or cause.name == "gradient"]
    return [*((cause, False) for cause in whole), *((cause, True) for cause in inside)]


def find_cause(failure: Failure, location: Location | None, given: Example) -> Explanation | None:
    """`given` are the inputs before any probe changed them."""
    rows = failure.failed_rows
    if failure.kind == "budget" or any(
        r.question == "structure" for r in rows if r.kind == "output"
    ):
        return None
    # A compiled candidate may be running uncompiled here, and be right for that reason alone.
    as_it_failed = not ran_compiled(failure)
    if as_it_failed and (text := memory_cause(failure)):
        return Explanation("memory", text)
    if as_it_failed and (text := state_cause(failure)):
        return Explanation("state", text)
    shapes = [[t.shape for t in e.tensors().values()] for e in (failure.trial.example, given)]
    failure = failure.changed(resized=shapes[0] != shapes[1])
    # Any change that ends in zeros would fit. At another size, they suggest a block left out.
    if _returns_only_zeros(failure) and not failure.resized:
        return Explanation("zeros", "it returns only zeros")
    search = _Search(failure, location, given)
    if search.has_too_few_numbers and failure.comparison.candidate.backward:
        search = _Search(failure.changed(stage="backward", whole_pass=True), location, given)
    not_finite = rows and rows[0].question == "finite"
    if not_finite and (text := non_finite_cause(failure, list(search.scopes[0]))):
        return Explanation("non-finite", text)
    try:
        for cause, opened in _order():
            # In float64, all that close the gap on two inputs are one change in other words.
            settled = search.fits and (cause.general or opened or failure.kind == "logic")
            if not (settled or (search.partial and not search.fits)):
                search.try_cause(cause, opened=opened)
    except OutOfTime:
        if not search.fits:
            raise
    if search.fits or search.partial or search.by_chance:
        return search.winner() if search.fits else search.partial or search.by_chance
    if location and not location.errors.compiled and not failure.dtype:
        with suppress(SideError):
            if text := widened(failure):
                return Explanation("narrow-dtype", text)
    return None


def _returns_only_zeros(failure: Failure) -> bool:
    outputs = failure.comparison.candidate.result(failure.grad).outputs
    failed = [outputs.get(row.name) for row in failure.failed_rows if row.kind == "output"]
    return bool(failed) and all(t is not None and t.numel() > 1 and not t.any() for t in failed)


def _suits(cause: Cause, failure: Failure) -> bool:
    if cause.backward and (failure.whole_pass or not failure.backward):
        return False
    # With no gradient at all, any step would seem to be ignored in backward.
    if failure.backward and not failure.comparison.candidate.result(True).gradients:
        return cause.backward
    if failure.in_float32:
        return not cause.rounding
    return failure.kind == "opaque" or cause.rounding == (failure.kind == "precision")


def _scopes(culprit: ModuleCall, culprits: list[ModuleCall]) -> list[frozenset[ModuleCall]]:
    """Where the same fault may be: in its like, in all that are wrong, or anywhere."""
    alike = [call for call in culprits if layer_pattern(call.name) == layer_pattern(culprit.name)]
    options = ([culprit, *alike], [culprit, *culprits], [ROOT], [culprit])
    return list(dict.fromkeys(map(frozenset, options)))


def closing_hypotheses(
    cause: Cause, experiments: Experiments, *, text: str | None = None
) -> Iterator[tuple[Hypothesis, Tensor]]:
    """Each hypothesis that closes the gap, with what it leaves; or the one with this `text`."""
    failure = experiments.failure
    only_backward = failure.backward and not (
        cause.backward or cause.rounding or failure.whole_pass
    )
    experiments = experiments.in_backward_only() if only_backward else experiments
    # An alteration that does not fit this model may raise anything, and is then no cause.
    with suppress(Exception):
        for hypothesis in load(cause.run)(experiments):
            alteration = hypothesis.alteration
            if only_backward:
                where = "" if "gradient" in hypothesis.text else ", in backward only"
                hypothesis = Hypothesis(hypothesis.text + where, alteration.in_backward_only())
            with suppress(SideError):
                if hypothesis.text == text if text else experiments.closes(alteration):
                    yield hypothesis, experiments.residual(alteration)


def _confirmed(
    hypothesis: Hypothesis, whole: Experiments, scopes: list[frozenset[ModuleCall]]
) -> Experiments | None:
    """The experiments, in the first scope in which it closes the whole model's gap."""
    for scope in scopes if 0 < whole.gap < math.inf else ():
        with suppress(SideError):
            if (within := whole.within(scope)).closes(hypothesis.alteration):
                return within
    return None
