"""Tries each known cause, and reports the first that closes the gap."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch

from parity.core.descriptors import Cause
from parity.core.errors import SideError
from parity.core.registry import CAUSES, load
from parity.diagnosis.causes.lab import Hypothesis, Lab, ModuleLab
from parity.diagnosis.causes.widening import widened
from parity.diagnosis.location import Location
from parity.diagnosis.scene import Scene
from parity.runners.request import ModuleCall
from parity.runners.torch.calls import ROOT, layer_pattern


@dataclass(frozen=True)
class Explanation:
    kind: str
    text: str
    #: False if it closes the gap of the module at fault, and something else remains.
    complete: bool = True


def find_cause(scene: Scene, location: Location | None) -> Explanation | None:
    culprit = (location and location.culprit) or ROOT
    scopes = _scopes(culprit, location.culprits if location else [])

    @cache
    def labs(rounding: bool) -> tuple[Lab, Lab] | None:
        """One to try hypotheses in, and one to confirm them in."""
        instance = scene.reference if rounding else scene.oracle
        if not rounding and instance.dtype != torch.float64:
            return None
        whole = screen = Lab(scene, instance, culprit, scopes[0])
        if location and culprit.name and not scene.backward:
            with suppress(SideError, LookupError):  # Its arguments may refuse to be copied.
                part = ModuleLab(scene, instance, culprit, location.survey.theirs[culprit.name])
                screen = part if part.usable and part.gap > 1e-9 else whole
        return (screen, whole) if screen.usable else None

    partial = None
    for cause in CAUSES.values():
        if not _suits(cause, scene) or (both := labs(cause.rounding)) is None:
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
    if location and not location.survey.compiled and scene.regime != "budget" and not scene.dtype:
        with suppress(SideError):
            if text := widened(scene):
                return Explanation("narrow-dtype", text)
    return None


def _suits(cause: Cause, scene: Scene) -> bool:
    if scene.regime == "budget" or (cause.backward and not scene.backward):
        return False
    if scene.in_float32:
        return not cause.rounding
    return scene.regime == "opaque" or cause.rounding == (scene.regime == "precision")


def _scopes(culprit: ModuleCall, culprits: list[ModuleCall]) -> list[frozenset[ModuleCall]]:
    """Where the same fault may be: in its like, in all that are wrong, or anywhere."""
    alike = [call for call in culprits if layer_pattern(call.name) == layer_pattern(culprit.name)]
    options = ([culprit, *alike], [culprit, *culprits], [ROOT], [culprit])
    return list(dict.fromkeys(map(frozenset, options)))


def _closing(cause: Cause, lab: Lab) -> Iterator[Hypothesis]:
    suffix = ""
    if lab.scene.backward and not (cause.backward or cause.rounding):
        lab, suffix = lab.in_backward_only(), ", in backward only"
    # An alteration that does not fit this model may raise anything, and is then no cause.
    with suppress(Exception):
        for hypothesis in load(cause.run)(lab):
            with suppress(SideError):
                if lab.closes(hypothesis.alteration):
                    yield replace(hypothesis, text=hypothesis.text + suffix)


def _confirmed(hypothesis: Hypothesis, whole: Lab, scopes: list[frozenset[ModuleCall]]) -> bool:
    if not 0 < whole.gap < float("inf"):
        return False
    for scope in scopes:
        with suppress(SideError):
            if whole.within(scope).closes(hypothesis.alteration):
                return True
    return False
