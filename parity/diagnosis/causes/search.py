"""Tries each known cause. One is reported only if it closes the gap, on a second input too, and no
rival that predicts something else closes it as well."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from parity.comparison.trial import NotApplicable, Trial
from parity.core.descriptors import Cause
from parity.core.errors import SideError
from parity.core.registry import CAUSES, load
from parity.diagnosis.causes.experiments import FEWEST, Experiments, Hypothesis
from parity.diagnosis.causes.non_finite import non_finite_cause
from parity.diagnosis.causes.on_candidate import memory_cause, narrow_cast_cause, state_cause
from parity.diagnosis.failure import Failure, OutOfTime
from parity.diagnosis.location import Location
from parity.probes.integers import other_inputs
from parity.sides.example import Example
from parity.sides.request import ModuleCall
from parity.sides.torch.alterations import Alteration
from parity.sides.torch.calls import ROOT, layer_pattern
from parity.sides.torch.formulas import FORMULAS

# Two predictions this near, as a share of the gap, are the same: fitted values have 3 to 7 digits.
_ALIKE = 1e-3
# A right cause leaves only rounding. A rival that leaves this many times as much is ruled out.
_CLEARLY_BETTER = 1.5
# Rounding varies from one input to the next by this factor at most.
_NOISE_VARIES = 2.0
# These fit a factor. A wrong count of rows or targets looks like one, but changes with the input.
_FACTORS = ("output-scale", "factor", "gradient")
_ANOTHER_FAULT = "That module's own gap closes if {}, but the model's does not."
_ONE_INPUT = "On this input the gap closes if {}, but that is not so on the one that you gave."


class Explanation(NamedTuple):
    #: None if the cause is in doubt. `text` is then a note that says why.
    kind: str | None
    text: str


@dataclass(frozen=True)
class _Fit:
    """A cause that closes the gap, and what it leaves of it."""

    cause: Explanation
    residual: Tensor
    experiments: Experiments

    @property
    def left(self) -> float:
        return float(self.residual.norm())

    def predicts_as(self, other: "_Fit") -> bool:
        """Whether both describe one change, as a factor on scores is one on queries."""
        most = max(_ALIKE * self.experiments.gap, self.left / _CLEARLY_BETTER)
        same_tensors = self.experiments is other.experiments
        return same_tensors and float((self.residual - other.residual).norm()) <= most


class _Search:
    def __init__(self, failure: Failure, location: Location | None, given: Example) -> None:
        self.failure, self.location, self.given = failure, location, given
        self.culprit = (location and location.culprit) or ROOT
        wrong, kind = (
            [each.culprit for each in location.all_wrong] if location else [],
            layer_pattern(self.culprit.name),
        )
        alike = [call for call in wrong if layer_pattern(call.name) == kind]
        # The same fault may be in every layer, in every module that is wrong, or anywhere.
        scopes = ([self.culprit, *alike], [self.culprit, *wrong], [ROOT], [self.culprit])
        self.scopes: list[frozenset[ModuleCall]] = list(dict.fromkeys(map(frozenset, scopes)))
        self.fits: list[_Fit] = []
        #: By the wording of its note, the first cause that is in such doubt.
        self.doubted: dict[str, str] = {}
        self.experiments = cache(self._make_experiments)

    def _make_experiments(
        self, rounding: bool, in_steps: bool
    ) -> tuple[Experiments, Experiments] | None:
        """Quick ones to try hypotheses in, and those on the whole model to confirm them in."""
        if in_steps:
            fused = self.experiments(rounding, False)
            if not fused or not any(op.name in FORMULAS for op in fused[0].ops):
                return None
            quick, whole = (replace(each, in_steps=True) for each in fused)
            return quick, whole if quick.alone else quick
        failure, culprit = self.failure, self.culprit
        instance = failure.reference if rounding else failure.oracle
        if not rounding and instance.dtype != torch.float64:
            return None
        quick = whole = Experiments(failure, instance, culprit, self.scopes[0])
        if self.location and culprit.name and not failure.backward:
            with suppress(SideError, LookupError):  # Its arguments may refuse to be copied.
                alone = whole.on_culprit_alone(self.location.in_candidate[culprit.name])
                quick = alone if alone.usable and alone.gap > 1e-9 else whole
        return (quick, whole) if quick.usable else None

    @cached_property
    def _second_input(self) -> Failure | None:
        pair, trial = self.failure.pair, self.failure.trial
        with suppress(NotApplicable):
            if pair.reference.abilities.new_inputs and not trial.calls:
                example = other_inputs(pair, trial.example, pair.seed + 1)
                other = replace(trial, example=example, probe="diagnosis", label="")
                return self.failure.on(pair.compare(other))
        return None

    @cached_property
    def _passing_input(self) -> Failure | None:
        """The user's own input, if the search found the failure on another."""
        pair, trial = self.failure.pair, self.failure.trial
        with suppress(SideError):
            if trial.example is not self.given and not trial.calls:
                own = Trial(example=self.given, weights=trial.weights, probe="diagnosis")
                comparison = pair.compare(own)
                return None if comparison.failed else self.failure.on(comparison)
        return None

    def _confirmed(self, alteration: Alteration, whole: Experiments) -> Experiments | None:
        """The experiments in the first scope in which it closes the whole model's gap."""
        for scope in self.scopes if 0 < whole.gap < math.inf else ():
            with suppress(SideError):
                if (within := whole.changed(scope=scope)).closes(alteration):
                    return within
        return None

    def try_cause(self, cause: Cause, in_steps: bool) -> None:
        both = self.experiments(cause.rounding, in_steps) if _suits(cause, self.failure) else None
        if both is None:
            return
        quick, whole = both
        # At one size much fits by chance: at a length of 1, a dropped tail is a lost gradient.
        by_chance = self.failure.resized or cause.name in _FACTORS
        for (text, change), residual in closing_hypotheses(cause, quick):
            fit = _Fit(Explanation(cause.name, text), residual, quick)
            if any(fit.predicts_as(other) for other in self.fits):
                continue
            # Later roundings amplify the least difference, so a rounding can be predicted only
            # within its module.
            if cause.rounding:
                self.fits.append(fit)
                return
            found = whole if quick is whole else self._confirmed(change, whole)
            if found is None:
                self.doubted.setdefault(_ANOTHER_FAULT, text)
            elif by_chance and not _holds_on(self._passing_input, change, found, lambda e: e.gap):
                self.doubted.setdefault(_ONE_INPUT, text)
            elif _holds_on(self._second_input, change, found, lambda e: e.tolerated):
                self.fits.append(fit)
                if self.failure.kind == "logic":
                    return

    def run(self) -> Explanation | None:
        """The known causes, then those that fit any formula; then these inside fused functions."""
        causes = sorted(CAUSES.values(), key=lambda cause: cause.general)
        inside = [cause for cause in causes if cause.general or cause.name == "gradient"]
        try:
            for cause, in_steps in [*((c, False) for c in causes), *((c, True) for c in inside)]:
                # In float64, all causes that close the gap on two inputs describe the same change.
                no_rivals = cause.general or in_steps or self.failure.kind == "logic"
                if not (no_rivals if self.fits else _ANOTHER_FAULT in self.doubted):
                    self.try_cause(cause, in_steps)
        except OutOfTime:
            if not self.fits:
                raise
        if not self.fits:
            note = next((n for n in (_ANOTHER_FAULT, _ONE_INPUT) if n in self.doubted), None)
            return Explanation(None, note.format(self.doubted[note])) if note else None
        best, *rivals = sorted(self.fits, key=lambda fit: fit.left)
        if rivals and rivals[0].left < _CLEARLY_BETTER * best.left:
            both = f"{best.cause.text}; or {rivals[0].cause.text}"
            return Explanation(None, f"Two causes fit equally well: {both}.")
        return best.cause


def _holds_on(
    other: Failure | None,
    alteration: Alteration,
    experiments: Experiments,
    allowed: Callable[[Experiments], float],
) -> bool:
    """Whether on another input it leaves about what is `allowed` there. True if that is unknown."""
    with suppress(SideError):
        if other is not None:
            there = replace(experiments, failure=other)
            most = _NOISE_VARIES * max(allowed(there), experiments.tolerated)
            return there.left(alteration) <= most or not math.isfinite(there.gap)
    return True


def find_cause(failure: Failure, location: Location | None, given: Example) -> Explanation | None:
    """`given` are the inputs before any probe changed them."""
    rows, runs = failure.failed_rows, failure.comparison.candidate
    wrong_outputs = [row for row in rows if row.kind == "output"]
    if failure.kind == "budget" or any(row.question == "structure" for row in wrong_outputs):
        return None
    # A compiled candidate may be running uncompiled here, and be right for that reason alone.
    for kind, test in (
        () if failure.compiled else (("memory", memory_cause), ("state", state_cause))
    ):
        if text := test(failure):
            return Explanation(kind, text)
    shapes = [[t.shape for t in e.tensors().values()] for e in (failure.trial.example, given)]
    failure, outputs = replace(failure, resized=shapes[0] != shapes[1]), runs.result(failure.grad)
    # Any change that ends in zeros would fit. At another size, they suggest a block left out.
    wrong = [outputs.outputs.get(row.name) for row in wrong_outputs if not failure.resized]
    if wrong and all(t is not None and t.numel() > 1 and not t.any() for t in wrong):
        return Explanation("zeros", "it returns only zeros")
    search = _Search(failure, location, given)
    # A loss is too few numbers to fit a cause to, so its gradients are used as well.
    expected = failure.comparison.reference.result(failure.grad).outputs
    few = sum(tensor.numel() for tensor in expected.values()) < FEWEST
    if (
        few
        and failure.stage == "forward"
        and runs.backward
        and not search.experiments(False, False)
    ):
        search = _Search(replace(failure, stage="backward", whole_pass=True), location, given)
    not_finite = rows and rows[0].question == "finite"
    if not_finite and (text := non_finite_cause(failure, search.scopes[0])):
        return Explanation("non-finite", text)
    if found := search.run():
        return found
    with suppress(SideError):
        watched = location and not location.compiled
        if watched and not failure.dtype and (text := narrow_cast_cause(failure)):
            return Explanation("narrow-dtype", text)
    return None


def _suits(cause: Cause, failure: Failure) -> bool:
    if cause.backward and (failure.whole_pass or not failure.backward):
        return False
    # With no gradient at all, any step would seem to be ignored in backward.
    if failure.backward and not failure.comparison.candidate.result(True).gradients:
        return cause.backward
    if failure.in_float32:
        return not cause.rounding
    return failure.kind == "no float64" or cause.rounding == (failure.kind == "precision")


def closing_hypotheses(
    cause: Cause, experiments: Experiments
) -> Iterator[tuple[Hypothesis, Tensor]]:
    """Each hypothesis that closes the gap, or else the `wanted` one, with what it leaves."""
    failure, wanted = experiments.failure, experiments.wanted
    if failure.backward and not (cause.backward or cause.rounding or failure.whole_pass):
        experiments = experiments.changed(backward_only=True)
    # An alteration that does not fit this model may raise anything, and is then no cause.
    with suppress(Exception):
        for text, alteration in load(cause.run)(experiments):
            found = Hypothesis(text, alteration)
            if experiments.backward_only:
                where = "" if "gradient" in text else ", in backward only"
                found = Hypothesis(text + where, alteration.in_backward_only())
            with suppress(SideError):
                if found.text == wanted if wanted else experiments.closes(alteration):
                    yield found, experiments.residual(alteration)
