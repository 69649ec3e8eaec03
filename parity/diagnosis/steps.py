"""The steps of one diagnosis. Any of them may fail or run out of time, and the rest go on."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.scope import FailedModule, Scope, judge_modules
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError, describe
from parity.diagnosis.causes.search import find_cause
from parity.diagnosis.clock import Clock, OutOfTime
from parity.diagnosis.compiled import narrow_by_backend, ran_compiled
from parity.diagnosis.dropout import other_dropout
from parity.diagnosis.effects import locate_effect
from parity.diagnosis.failure import Failure, Pass, choose_failure
from parity.diagnosis.inner_values import inner_values, locate_by_values
from parity.diagnosis.location import Location
from parity.diagnosis.module_errors import ModuleErrors
from parity.diagnosis.nan import first_nan
from parity.diagnosis.pattern import find_pattern
from parity.diagnosis.smallest import find_smallest
from parity.diagnosis.tokens import token_agreement
from parity.evaluate.trial import evaluate
from parity.probes.behaviour import movement
from parity.report.base import Verdict
from parity.report.diagnosis import ModuleError
from parity.report.schema import Finding
from parity.sides.example import Example
from parity.sides.request import ModuleCall, Request
from parity.sides.torch.internals import uncompiled

log = logging.getLogger(__name__)

# A failure has survived instrumentation if at least this share of its gap is still there.
_SURVIVES = 0.25
_STAGES: tuple[Pass, ...] = ("forward", "backward")
_NO_ONE_MODULE = "No one module is less accurate than the reference's."


class Investigation:
    def __init__(self, whole: Pair, module: FailedModule | None, clock: Clock) -> None:
        """With a `module`, only that is studied."""
        self._whole, self._module = whole, module
        self.pair, self.clock = (pair := module.pair if module else whole), clock
        #: The fields of the `Diagnosis`.
        self.found: dict[str, Any] = {}
        self.notes: list[str] = []
        self._location: Location | None = None
        #: A cause was found, and there is a reason not to state it.
        self._doubted = False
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
        failure = None
        with self.step("the failing pass"):
            failure = choose_failure(self.pair, comparison, self.clock)
        if failure is None:
            return
        self.found |= {"stage": failure.stage, "agrees_in_float64": failure.kind == "precision"}
        if failure.failed_rows and all(row.kind == "buffer" for row in failure.failed_rows):
            # The outputs agree, so the module that holds a wrong buffer is itself wrong.
            first = next(row for row in comparison.rows if row.verdict == Verdict.FAIL)
            self.found["module"] = first.name.rpartition(".")[0]
            return
        with self.step("the effect on tokens"):
            if not failure.backward:
                self.found["tokens"] = token_agreement(
                    self.pair, failure.comparison, grad=failure.grad
                )
        opaque = self._has_modules and failure.kind == "opaque"
        apart = (
            self.pair.reference.abilities.modules and self.pair.candidate.abilities.remote_modules
        )
        # Each experiment on a large model takes seconds, and on one module a moment.
        if alone_first := (apart or (opaque and self.pair.reference.is_large)) and not self._module:
            with self.step("the module"):
                self._study_alone(comparison)
            if self.found.get("module"):
                return
        if self._has_modules:
            with self.step("the module"):
                failure = self._locate(failure.timed(self.clock.share(0.6))).timed(self.clock)
        # A JAX function is a torch module with nothing in it.
        calls_jax = self._has_modules and "jax" in self._whole.original.candidate.events
        shows_values = calls_jax or self.pair.candidate.abilities.inner_values
        if shows_values and self.pair.reference.abilities.modules:
            with self.step("the module"):
                self._locate_by_values(failure.timed(self.clock.share(0.6)))
        elif not (apart or self._has_modules):
            self.notes.append(
                "A side is not a torch module in this process, so no module is named."
            )
        with self.step("the error's pattern"):
            nan = first_nan(failure) if self._has_modules else None
            self.found["pattern"] = nan or find_pattern(failure, self._location)
        if self.pair.reference.abilities.modules:
            compiled = self._location is not None and self._location.errors.compiled
            with self.step("the cause"), nullcontext() if compiled else uncompiled():
                self._explain(failure.timed(self.clock.share(0.6 if shrink else 1)))
        if opaque and not alone_first and not self.found.get("cause"):
            with self.step("the module"):
                self._study_alone(comparison)
        if self._has_modules and not list(self.pair.reference.plain.children()):
            self.found["module"] = ""  # There is no other place.
        if (
            shrink
            and self.pair.reference.abilities.function
            and self.pair.candidate.abilities.function
        ):
            with self.step("the smallest case"):
                self._shrink(failure, comparison)

    def place_in(self, module: FailedModule) -> None:
        """The pair was this one module of the model, and none of those inside it had failed."""
        self.found["module"] = module.name
        # The verdict may have asked a finer question of it than the chart does.
        worst = max(row.ratio for row in module.pair.original.rows)
        own = {"name": module.name, "ratio": worst, "own_ratio": worst}
        self.found["modules"] = [
            each.model_copy(update={"name": f"{module.name}.{each.name}"} if each.name else own)
            for each in self.found.get("modules", ())
        ]
        self.found.pop("tokens", None)
        with self.step("the effect on tokens"):
            whole = self._whole
            forward = replace(module.trial, gradients=False, no_grad=True)
            comparison = whole.compare(forward) if forward.probe else whole.original
            self.found["tokens"] = token_agreement(whole, comparison, grad=False)
        self.notes[:] = [note for note in self.notes if note != _NO_ONE_MODULE]

    def locate_effect(self, trial: Trial, finding: Finding) -> None:
        # It was seen directly, so it needs no experiment.
        kind = "memory" if finding.check == "inputs" else "state"
        self.found |= {"cause": re.split("[,;:]", finding.message)[0], "cause_kind": kind}
        with self.step("the module"):
            if self.pair.reference.abilities.modules and self.pair.candidate.abilities.parts:
                self.found["module"] = locate_effect(self.pair, trial, finding, self.clock)

    def locate_state(self) -> None:
        """The first input now fails. State is the cause if a new copy of the candidate passes."""
        pair, failure = self.pair, None
        with self.step("the failing pass"):
            comparison = pair.compare(Trial(example=pair.example, probe="history"))
            failure = choose_failure(pair, comparison, self.clock) if comparison.failed else None
        if failure and self._has_modules:
            with self.step("the module"):
                # Widened copies have seen other calls than the real one.
                self._locate(replace(failure, kind="opaque", in_float32=False))
        with self.step("the cause"):
            first = pair.original.candidate.result(False).outputs
            fresh = pair.candidate.run(Request(example=pair.example, fresh=True)).outputs
            if movement(pair, first, fresh)[0] <= 1:
                self.found |= {"cause": "it keeps state from earlier calls", "cause_kind": "state"}

    def refine(self, change: Change) -> str | None:
        """A more exact trigger."""
        pair, clock = self._whole, self.clock.share(0.5)

        def fails(other: Change) -> bool:
            clock.check()
            try:
                trial = other.apply(Trial(example=pair.example)).of("diagnosis")
                return evaluate(pair, trial, closely=pair is not self.pair).failed
            except SideError as error:
                raise NotApplicable(str(error)) from None

        with self.step("the exact trigger"):
            return change.refine(fails) if change.refine and not pair.costly else None
        return None

    def locate_dropout(self) -> None:
        with self.step("the module"):
            self.found["module"] = other_dropout(self.pair)

    def profile(self) -> None:
        pair = self.pair
        failure = Failure(
            pair=pair, comparison=pair.original, kind="budget", stage="forward", clock=self.clock
        )
        with self.step("the effect on tokens"):
            self.found["tokens"] = token_agreement(pair, pair.original, grad=failure.grad)
        if self._has_modules:
            with self.step("the error by module"), uncompiled():
                self.found["modules"] = Location(ModuleErrors(failure)).chart()

    def _locate(self, failure: Failure) -> Failure:
        with uncompiled():
            errors = ModuleErrors(failure)
            if survived := self._survives(failure, errors):
                failure = self._read(errors)
        if survived:
            return failure
        if not ran_compiled(failure):
            how = "in one call" if failure.trial.calls else "with its modules watched"
            if list(self.pair.reference.plain.children()):
                self.notes.append(f"The failure does not show {how}, so no module is named.")
            return failure
        self.notes.append("The failure is gone when the candidate runs uncompiled, to be watched.")
        errors = ModuleErrors(failure, compiled=True)
        if len(errors.calls) > 1 and self._survives(failure, errors):
            failure = self._read(errors)
        self.notes.append(narrow_by_backend(failure))
        return failure

    def _locate_by_values(self, failure: Failure) -> None:
        if self.found.get("module") or not (values := inner_values(failure)):
            return
        if failure.kind == "budget" or (found := locate_by_values(failure, values)) is None:
            self.notes.append("No one module stands out among the candidate's inner values.")
            return
        self.found["module"], value = found
        if value:
            self.notes.append(f"In the candidate, the first wrong value is {value}.")

    def _study_alone(self, comparison: Comparison) -> None:
        """Through 16-bit rounding, a module alone shows a fault, and its cause, more surely."""
        self.clock.check()
        scope = judge_modules(self.pair, comparison) if self.pair.rule.is_automatic else Scope()
        failed = scope.failed
        if failed and "modules" not in self.found:
            self.found["modules"] = [
                ModuleError(
                    name=each.name, stage=stage, relative=math.nan, ratio=ratio, own_ratio=ratio
                )
                for stage in _STAGES
                for each in scope.results
                if (ratio := getattr(each, stage)) is not None
            ]
        if failed and not f"{self.found.get('module')}.".startswith(f"{failed.name}."):
            self.found["module"] = failed.name
            self.notes[:] = [note for note in self.notes if note != _NO_ONE_MODULE]
        if failed and failed.name == self.found["module"] and not self._doubted:
            alone = Investigation(self.pair, failed, self.clock.share(0.7))
            if failure := choose_failure(alone.pair, alone.pair.original, alone.clock):
                with self.step("the cause"), uncompiled():
                    alone._explain(failure)
                    self.found |= alone.found

    def _survives(self, failure: Failure, errors: ModuleErrors) -> bool:
        return errors.gap > 0 and errors.gap >= _SURVIVES * min(failure.observed_gap, 1.0)

    def _read(self, errors: ModuleErrors) -> Failure:
        location = Location(errors)
        if errors.failure.backward and errors.failure.kind != "logic":
            # Gradients may be the first to show what forward lost to rounding.
            ahead = Location(
                ModuleErrors(errors.failure.changed(stage="forward"), compiled=errors.compiled)
            )
            location = ahead if ahead.culprit else location
        self._location, culprit = location, location.culprit
        self.found |= {
            "stage": location.errors.failure.stage,
            "module": culprit.name if culprit else None,
            "modules": location.chart(),
        }
        self._remark(location)
        return location.errors.failure

    def _remark(self, location: Location) -> None:
        culprit = location.culprit
        if culprit is None:
            self.notes.append(_NO_ONE_MODULE)
            return
        if culprit == location.changes_input:
            self.notes.append(f"{culprit.name} changes its input in place, unlike the reference's.")
        if culprit.number:
            name = culprit.name or "The model"
            self.notes.append(f"{name} first goes wrong in its call {culprit.number + 1}.")
        others = [each.culprit.name for each in location.wrong_calls]
        if others := [name for name in dict.fromkeys(others) if name and name != culprit.name]:
            more = f" and {len(others) - 3} more" if others[3:] else ""
            self.notes.append(f"Also wrong on their own: {', '.join(others[:3])}{more}.")

    def _explain(self, failure: Failure) -> None:
        explanation = find_cause(failure, self._location, self._given())
        self._doubted = bool(explanation and (explanation.rival or explanation.doubt))
        if explanation and explanation.rival:
            self.notes.append(
                f"Two causes fit equally well: {explanation.rival}; or {explanation.text}."
            )
        elif explanation and explanation.doubt:
            self.notes.append(explanation.doubt.format(explanation.text))
        elif explanation:
            self.found |= {"cause": explanation.text, "cause_kind": explanation.kind}

    def _given(self) -> Example:
        """What the pair gets from the user's own inputs."""
        example = self._whole.example
        if not (self._module and self._module.name):
            return example
        request = Request(example=example, record=[call := ModuleCall(self._module.name)])
        recorded = self._whole.reference.run(request).module_inputs.get(call)
        own = self.pair.example
        return (
            replace(own, args=recorded.args, kwargs=recorded.kwargs, upstream={})
            if recorded
            else own
        )

    def _shrink(self, failure: Failure, checked: Comparison) -> None:
        if failure.comparison is not checked:  # It was studied on moved weights.
            trial = replace(failure.trial, probe="moved-weights")
            failure = replace(failure, comparison=self.pair.compare(trial))
        if found := find_smallest(failure, self._location):
            self.found["smallest"], finished = found
            if not finished:
                raise OutOfTime
