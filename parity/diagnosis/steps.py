"""The steps of one diagnosis. Any of them may fail or run out of time, and the rest go on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.core.errors import describe
from parity.diagnosis.causes.search import find_cause
from parity.diagnosis.clock import Clock, OutOfTime
from parity.diagnosis.compiled import narrow_by_backend, ran_compiled
from parity.diagnosis.dropout import other_dropout
from parity.diagnosis.location import Location
from parity.diagnosis.nan import first_nan
from parity.diagnosis.pattern import find_pattern, token_agreement
from parity.diagnosis.scene import Scene, set_scene
from parity.diagnosis.smallest import find_smallest
from parity.diagnosis.survey import Survey
from parity.report.base import Verdict
from parity.runners.torch.internals import uncompiled

log = logging.getLogger(__name__)

# A failure has survived instrumentation if at least this share of its gap is still there.
_SURVIVES = 0.25


class Investigation:
    def __init__(self, pair: Pair, clock: Clock) -> None:
        self.pair, self.clock = pair, clock
        #: The fields of the `Diagnosis`.
        self.found: dict[str, Any] = {}
        self.notes: list[str] = []
        self._location: Location | None = None
        self._has_modules = pair.reference.abilities.modules and pair.candidate.abilities.modules

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            self.notes.append(f"Diagnosis ran out of time while looking for {what}.")
        except Exception as error:
            log.debug("Diagnosis could not look for %s", what, exc_info=True)
            self.notes.append(f"Diagnosis could not look for {what}: {describe(error)[:200]}")

    def run(self, comparison: Comparison, *, shrink: bool) -> None:
        scene = None
        with self.step("the failing pass"):
            scene = set_scene(self.pair, comparison, self.clock)
        if scene is None:
            return
        self.found["stage"] = scene.stage
        if scene.failed_rows and all(row.kind == "buffer" for row in scene.failed_rows):
            # Result agree, so no module inherited anything: each buffer's owner is wrong itself.
            first = next(row for row in comparison.rows if row.verdict == Verdict.FAIL)
            self.found["module"] = first.name.rpartition(".")[0]
            return
        with self.step("the effect on tokens"):
            if not scene.backward:
                self.found["tokens"] = token_agreement(scene.comparison, grad=scene.grad)
        if self._has_modules:
            with self.step("the module"):
                scene = self._locate(scene.timed(self.clock.share(0.6))).timed(self.clock)
        else:
            self.notes.append(
                "A side is not a torch module in this process, so no module is named."
            )
        with self.step("the error's pattern"):
            nan = first_nan(scene) if self._has_modules else None
            self.found["pattern"] = nan or find_pattern(scene, self._location)
        if self.pair.reference.abilities.modules:
            compiled = self._location is not None and self._location.survey.compiled
            with self.step("the cause"), nullcontext() if compiled else uncompiled():
                self._explain(scene.timed(self.clock.share(0.6 if shrink else 1)))
        if (
            shrink
            and self.pair.reference.abilities.function
            and self.pair.candidate.abilities.function
        ):
            with self.step("the smallest case"):
                self._shrink(scene, comparison)

    def locate_dropout(self) -> None:
        with self.step("the module"):
            self.found["module"] = other_dropout(self.pair)

    def profile(self) -> None:
        pair = self.pair
        scene = Scene(
            pair=pair, comparison=pair.original, regime="budget", stage="forward", clock=self.clock
        )
        with self.step("the effect on tokens"):
            self.found["tokens"] = token_agreement(pair.original, grad=scene.grad)
        if self._has_modules:
            with self.step("the error by module"), uncompiled():
                self.found["modules"] = Location(Survey(scene)).chart()

    def _locate(self, scene: Scene) -> Scene:
        with uncompiled():
            survey = Survey(scene)
            if survived := self._survives(scene, survey):
                scene = self._read(survey)
        if survived:
            return scene
        if not ran_compiled(scene):
            how = "in one call" if scene.trial.calls else "with its modules watched"
            self.notes.append(f"The failure does not show {how}, so no module is named.")
            return scene
        self.notes.append("The failure is gone when the candidate runs uncompiled, to be watched.")
        survey = Survey(scene, compiled=True)
        if len(survey.calls) > 1 and self._survives(scene, survey):
            scene = self._read(survey)
        self.notes.append(narrow_by_backend(scene))
        return scene

    def _survives(self, scene: Scene, survey: Survey) -> bool:
        return survey.gap > 0 and survey.gap >= _SURVIVES * min(scene.failure, 1.0)

    def _read(self, survey: Survey) -> Scene:
        location = Location(survey)
        if survey.scene.backward and survey.scene.regime != "logic":
            # Gradients may be the first to show what forward lost to rounding.
            ahead = Location(Survey(survey.scene.at("forward"), compiled=survey.compiled))
            location = ahead if ahead.culprit else location
        self._location, culprit = location, location.culprit
        self.found |= {
            "stage": location.survey.scene.stage,
            "module": culprit.name if culprit else None,
            "modules": location.chart(),
        }
        self._remark(location)
        return location.survey.scene

    def _remark(self, location: Location) -> None:
        culprit = location.culprit
        if culprit is None:
            self.notes.append("No one module is less accurate than the reference's.")
            return
        if culprit == location.changes_input:
            self.notes.append(f"{culprit.name} changes its input in place, unlike the reference's.")
        if culprit.number:
            name = culprit.name or "The model"
            self.notes.append(f"{name} first goes wrong in its call {culprit.number + 1}.")
        others = [each.culprit.name for each in location.evidence]
        if others := [name for name in dict.fromkeys(others) if name and name != culprit.name]:
            more = f" and {len(others) - 3} more" if others[3:] else ""
            self.notes.append(f"Also wrong on their own: {', '.join(others[:3])}{more}.")

    def _explain(self, scene: Scene) -> None:
        explanation = find_cause(scene, self._location)
        if explanation and explanation.complete:
            self.found |= {"cause": explanation.text, "cause_kind": explanation.kind}
        elif explanation:
            self.notes.append(
                f"That module's own gap closes if {explanation.text}, but the model's does not."
            )

    def _shrink(self, scene: Scene, failure: Comparison) -> None:
        if scene.comparison is not failure:  # It was studied on moved weights.
            trial = replace(scene.trial, probe="moved-weights")
            scene = replace(scene, comparison=self.pair.compare(trial))
        if found := find_smallest(scene, self._location):
            self.found["smallest"], finished = found
            if not finished:
                raise OutOfTime
