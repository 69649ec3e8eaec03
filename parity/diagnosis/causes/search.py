"""Tries each known cause, and reports the first that closes the gap."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from parity.core.descriptors import Cause
from parity.core.errors import SideError
from parity.core.registry import CAUSES, load
from parity.diagnosis.causes.experiments import Experiments, Hypothesis, ModuleExperiments
from parity.diagnosis.causes.widening import widened
from parity.diagnosis.failure import Failure
from parity.diagnosis.location import Location
from parity.runners.request import ModuleCall
from parity.runners.torch.calls import ROOT, layer_pattern


@dataclass(frozen=True)
class Explanation:
    kind: str
    text: str
    #: False if it closes the gap of the module at fault, and something else remains.
    complete: bool = True


def find_cause(failure: Failure, location: Location | None) -> Explanation | None:
    culprit = (location and location.culprit) or ROOT
    scopes = _scopes(culprit, location.culprits if location else [])

    @cache
    def experiments_for(rounding: bool) -> tuple[Experiments, Experiments] | None:
        """One to try hypotheses in, and one to confirm them in."""
        instance = failure.reference if rounding else failure.oracle
        if not rounding and instance.dtype != torch.float64:
            return None
        whole = screen = Experiments(failure, instance, culprit, scopes[0])
        if location and culprit.name and not failure.backward:
            with suppress(SideError, LookupError):  # Its arguments may refuse to be copied.
                part = ModuleExperiments(
                    failure, instance, culprit, location.errors.in_candidate[culprit.name]
                )
                screen = part if part.usable and part.gap > 1e-9 else whole
        return (screen, whole) if screen.usable else None

    partial = None
    for cause in CAUSES.values():
        if not _suits(cause, failure) or (both := experiments_for(cause.rounding)) is None:
            continue
        screen, whole = both
        for hypothesis in _closing(cause, screen):
            # Roundings that follow one another amplify the least difference, so that one is
            # predictable only within its module.
            if screen is whole or cause.rounding or _confirmed(hypothesis, whole, scopes):
                return Explanation(cause.name, hypothesis.text)
            partial = partial or Explanation(cause.name, hypothesis.text, complete=False)
        if partial:
            return partial
    if location and not location.errors.compiled and failure.kind != "budget" and not failure.dtype:
        with suppress(SideError):
            if text := widened(failure):
                return Explanation("narrow-dtype", text)
    return None


def _suits(cause: Cause, failure: Failure) -> bool:
    if failure.kind == "budget" or (cause.backward and not failure.backward):
        return False
    if failure.in_float32:
        return not cause.rounding
    return failure.kind == "opaque" or cause.rounding == (failure.kind == "precision")


def _scopes(culprit: ModuleCall, culprits: list[ModuleCall]) -> list[frozenset[ModuleCall]]:
    """Where the same fault may be: in its like, in all that are wrong, or anywhere."""
    alike = [call for call in culprits if layer_pattern(call.name) == layer_pattern(culprit.name)]
    options = ([culprit, *alike], [culprit, *culprits], [ROOT], [culprit])
    return list(dict.fromkeys(map(frozenset, options)))


def _closing(cause: Cause, experiments: Experiments) -> Iterator[Hypothesis]:
    suffix = ""
    if experiments.failure.backward and not (cause.backward or cause.rounding):
        experiments, suffix = experiments.in_backward_only(), ", in backward only"
    # An alteration that does not fit this model may raise anything, and is then no cause.
    with suppress(Exception):
        for hypothesis in load(cause.run)(experiments):
            with suppress(SideError):
                if experiments.closes(hypothesis.alteration):
                    yield replace(hypothesis, text=hypothesis.text + suffix)


def _confirmed(
    hypothesis: Hypothesis, whole: Experiments, scopes: list[frozenset[ModuleCall]]
) -> bool:
    if not 0 < whole.gap < float("inf"):
        return False
    for scope in scopes:
        with suppress(SideError):
            if whole.within(scope).closes(hypothesis.alteration):
                return True
    return False
