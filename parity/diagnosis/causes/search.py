"""Tries each known cause. One is reported only if it closes the gap, on a second input too, and no
rival that predicts something else closes it as well."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from parity.comparison.trial import NotApplicable
from parity.core.descriptors import Cause
from parity.core.errors import SideError
from parity.core.registry import CAUSES, load
from parity.diagnosis.causes.experiments import Experiments, Hypothesis, ModuleExperiments
from parity.diagnosis.causes.memory import memory_cause
from parity.diagnosis.causes.non_finite import non_finite_cause
from parity.diagnosis.causes.widening import widened
from parity.diagnosis.clock import OutOfTime
from parity.diagnosis.failure import Failure
from parity.diagnosis.location import Location
from parity.probes.values import other_values
from parity.runners.request import ModuleCall
from parity.runners.torch.calls import ROOT, layer_pattern

# Two predictions this near, as a share of the gap, are the same: fitted values have 3 to 7 digits.
_ALIKE = 1e-3
# What a right cause leaves is rounding. A rival that leaves this many times as much leaves more.
_CLEARLY_BETTER = 1.5
# From one input to the next, by this factor at most.
_NOISE_VARIES = 2.0


@dataclass(frozen=True)
class Explanation:
    kind: str
    text: str
    #: False if it closes the gap of the module at fault, and something else remains.
    complete: bool = True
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
    def __init__(self, failure: Failure, location: Location | None) -> None:
        self.failure, self.location = failure, location
        self.culprit = (location and location.culprit) or ROOT
        self.scopes = _scopes(self.culprit, location.culprits if location else [])
        self.fits: list[_Fit] = []
        self.partial: Explanation | None = None
        self._experiments = cache(self._make_experiments)

    def _make_experiments(self, rounding: bool) -> tuple[Experiments, Experiments] | None:
        """One to try hypotheses in, and one to confirm them in."""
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

    @cached_property
    def _second_input(self) -> Failure | None:
        failure, trial = self.failure, self.failure.trial
        if trial.calls or not failure.pair.reference.abilities.new_inputs:
            return None
        with suppress(NotApplicable):
            example = other_values(trial.example, failure.pair.seed + 1)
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

    def try_cause(self, cause: Cause) -> None:
        if not _suits(cause, self.failure) or (both := self._experiments(cause.rounding)) is None:
            return
        screen, whole = both
        for hypothesis, residual in _closing(cause, screen):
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
                self.partial = self.partial or replace(fit.explanation, complete=False)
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


def find_cause(failure: Failure, location: Location | None) -> Explanation | None:
    rows = failure.failed_rows
    if failure.kind == "budget" or any(
        r.question == "structure" for r in rows if r.kind == "output"
    ):
        return None
    if text := memory_cause(failure):
        return Explanation("memory", text)
    search = _Search(failure, location)
    not_finite = rows and rows[0].question == "finite"
    if not_finite and (text := non_finite_cause(failure, list(search.scopes[0]))):
        return Explanation("non-finite", text)
    try:
        for cause in sorted(CAUSES.values(), key=lambda cause: cause.general):
            # In float64, all that close the gap on two inputs are one change in other words.
            settled = search.fits and (cause.general or failure.kind == "logic")
            if not (settled or (search.partial and not search.fits)):
                search.try_cause(cause)
    except OutOfTime:
        if not search.fits:
            raise
    if search.fits or search.partial:
        return search.winner() if search.fits else search.partial
    if location and not location.errors.compiled and not failure.dtype:
        with suppress(SideError):
            if text := widened(failure):
                return Explanation("narrow-dtype", text)
    return None


def _suits(cause: Cause, failure: Failure) -> bool:
    if cause.backward and not failure.backward:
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


def _closing(cause: Cause, experiments: Experiments) -> Iterator[tuple[Hypothesis, Tensor]]:
    """Each hypothesis that closes the gap, with what it leaves."""
    only_backward = experiments.failure.backward and not (cause.backward or cause.rounding)
    experiments = experiments.in_backward_only() if only_backward else experiments
    # An alteration that does not fit this model may raise anything, and is then no cause.
    with suppress(Exception):
        for hypothesis in load(cause.run)(experiments):
            with suppress(SideError):
                if not experiments.closes(alteration := hypothesis.alteration):
                    continue
                residual = experiments.residual(alteration)
                if only_backward:
                    told = "gradient" in hypothesis.text
                    text = hypothesis.text + ("" if told else ", in backward only")
                    hypothesis = Hypothesis(text, alteration.in_backward_only())
                yield hypothesis, residual


def _confirmed(
    hypothesis: Hypothesis, whole: Experiments, scopes: list[frozenset[ModuleCall]]
) -> Experiments | None:
    """The experiments, in the first scope in which it closes the whole model's gap."""
    for scope in scopes if 0 < whole.gap < math.inf else ():
        with suppress(SideError):
            if (within := whole.within(scope)).closes(hypothesis.alteration):
                return within
    return None
