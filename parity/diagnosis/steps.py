"""The steps of one diagnosis. Any of them may fail or run out of time, and the rest go on."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.scope import FailedModule, judge_modules
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError, describe
from parity.diagnosis.causes.search import find_cause
from parity.diagnosis.effects import locate_dropout, locate_effect
from parity.diagnosis.failure import Clock, Failure, OutOfTime, choose_failure
from parity.diagnosis.inner_values import inner_values, locate_by_values
from parity.diagnosis.location import Location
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
from parity.sides.torch.observers.module_log import eagerly

log = logging.getLogger(__name__)

# A failure still shows with its modules watched if at least this share of its gap is there.
_STILL_SHOWS = 0.25
_NO_ONE_MODULE = "No one module is less accurate than the reference's."
# Each back end of `torch.compile` does what the one before it does, and more.
_BACKENDS = {
    "eager": "it is in what dynamo captures",
    "aot_eager": "it comes from AOT autograd's tracing or decompositions",
}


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
    def step(self, what: str, share_of_time: float = 1.0) -> Iterator[None]:
        try:
            with self.clock.share(share_of_time):
                yield
        except OutOfTime:
            self.notes.append(f"Diagnosis ran out of time while looking for {what}.")
        except Exception as error:
            log.debug("Diagnosis could not look for %s", what, exc_info=True)
            self.notes.append(f"Diagnosis could not look for {what}: {describe(error)[:200]}")

    def run(self, comparison: Comparison, *, shrink: bool, has_state: bool = False) -> None:
        reference, candidate = self.pair.reference.abilities, self.pair.candidate.abilities
        failure = None
        with self.step("the failing pass"):
            failure = choose_failure(self.pair, comparison, self.clock)
        if failure is None:
            return
        self.found |= {"stage": failure.stage, "agrees_in_float64": failure.kind == "precision"}
        if {row.kind for row in failure.failed_rows} == {"buffer"}:
            # The outputs agree, so the module that holds a wrong buffer is itself wrong.
            first = next(row for row in comparison.rows if row.verdict == Verdict.FAIL)
            self.found["module"] = first.name.rpartition(".")[0]
            return
        if not failure.backward:
            with self.step("the effect on tokens"):
                self.found["tokens"] = token_agreement(self.pair, failure.comparison, failure.grad)
        rounded = self._has_modules and failure.kind == "no float64"
        remote = reference.modules and candidate.remote_modules
        # Each experiment on a large model takes seconds, and on one module a moment.
        if (
            alone_first := (remote or (rounded and self.pair.reference.is_large))
            and not self._module
        ):
            self._judge_modules_alone(comparison)
            if self.found.get("module"):
                return
        if self._has_modules:
            with self.step("the module", 0.6):
                failure = self._locate(failure)
                if has_state and not self.found.get("module"):
                    self._locate_as_run(failure)
        # A JAX function is a torch module with nothing in it.
        calls_jax = self._has_modules and "jax" in self._whole.original.candidate.events
        if reference.modules and (calls_jax or candidate.inner_values):
            self._locate_by_values(failure)
        elif not (remote or self._has_modules):
            self.notes.append(
                "A side is not a torch module in this process, so no module is named."
            )
        with self.step("the error's pattern"):
            self.found["pattern"] = find_pattern(failure, self._location)
        if reference.modules:
            with self.step("the cause", 0.6 if shrink else 1):
                self._explain(failure)
        if rounded and not alone_first and not self.found.get("cause"):
            self._judge_modules_alone(comparison)
        if self._has_modules and not list(self.pair.reference.plain.children()):
            self.found["module"] = ""  # There is no other place.
        if shrink and reference.function and candidate.function:
            with self.step("the smallest case"):
                if failure.comparison is not comparison:  # It was studied on moved weights.
                    failure = failure.on(self.pair.compare(failure.trial.of("moved-weights")))
                self.found["smallest"] = find_smallest(failure, self._location, self.notes)

    def _name(self, module: str) -> None:
        self.found["module"] = module
        self.notes[:] = [note for note in self.notes if note != _NO_ONE_MODULE]

    def place_in(self, module: FailedModule) -> None:
        """The pair was this one module of the model, and none of those inside it had failed."""
        self._name(module.name)
        # The verdict may have asked a finer question of it than the chart does.
        worst = max(row.ratio for row in module.pair.original.rows)
        own = {"name": module.name, "ratio": worst, "own_ratio": worst}
        self.found["modules"] = [
            each.model_copy(update={"name": f"{module.name}.{each.name}"} if each.name else own)
            for each in self.found.get("modules", ())
        ]
        whole, forward = self._whole, replace(module.trial, gradients=False, no_grad=True)
        self.found.pop("tokens", None)
        with self.step("the effect on tokens"):
            comparison = whole.compare(forward) if forward.probe else whole.original
            self.found["tokens"] = token_agreement(whole, comparison, grad=False)

    def explain_effect(self, trial: Trial, finding: Finding) -> None:
        # It was seen directly, so it needs no experiment.
        kind = "memory" if finding.check == "inputs" else "state"
        self.found |= {"cause": re.split("[,;:]", finding.message)[0], "cause_kind": kind}
        with self.step("the module"):
            if self.pair.reference.abilities.modules and self.pair.candidate.abilities.parts:
                self.found["module"] = locate_effect(self.pair, trial, finding, self.clock)

    def _locate_as_run(self, failure: Failure) -> None:
        """For a candidate with state, whose widened copies have seen other calls than it has."""
        self.notes.clear()
        self._locate(replace(failure, kind="no float64", in_float32=False))

    def explain_state(self) -> None:
        """The first input now fails. State is the cause if a new copy of the candidate passes."""
        pair = self.pair
        with self.step("the module"):
            comparison = pair.compare(Trial(example=pair.example, probe="history"))
            wanted = self._has_modules and comparison.failed
            if wanted and (failure := choose_failure(pair, comparison, self.clock)):
                self._locate_as_run(failure)
        with self.step("the cause"):
            first = pair.original.candidate.result(False).outputs
            fresh = pair.candidate.run(Request(example=pair.example, fresh=True)).outputs
            if movement(pair, first, fresh)[0] <= 1:
                self.found |= {"cause": "it keeps state from earlier calls", "cause_kind": "state"}

    def explain_dropout(self) -> None:
        with self.step("the module"):
            self.found["module"] = locate_dropout(self.pair)

    def refine(self, change: Change) -> str | None:
        """A more exact trigger."""
        pair = self._whole

        def fails(other: Change) -> bool:
            self.clock.check()
            try:
                trial = other.apply(Trial(example=pair.example)).of("diagnosis")
                return evaluate(pair, trial, closely=pair is not self.pair).failed
            except SideError as error:
                raise NotApplicable(str(error)) from None

        with self.step("the exact trigger", 0.5):
            return change.refine(fails) if change.refine and not pair.costly else None
        return None

    def chart_within_budget(self) -> None:
        pair = self.pair
        failure = Failure(pair=pair, comparison=pair.original, kind="budget", clock=self.clock)
        with self.step("the effect on tokens"):
            self.found["tokens"] = token_agreement(pair, pair.original, failure.grad)
        if self._has_modules:
            with self.step("the error by module"), eagerly():
                self.found["modules"] = Location(failure).chart()

    def _locate(self, failure: Failure) -> Failure:
        """Returns the failure, in the pass in which it starts."""
        least = _STILL_SHOWS * min(failure.gap, 1.0)
        with eagerly():
            if 0 < (location := Location(failure)).gap >= least:
                return self._report(location)
        if failure.compiled:
            self.notes.append(
                "The failure is gone when the candidate runs uncompiled, to be watched."
            )
            if (
                len((location := Location(failure, compiled=True)).calls) > 1
                and 0 < location.gap >= least
            ):
                failure = self._report(location)
            self.notes.append(_on_other_backends(failure))
        elif list(self.pair.reference.plain.children()):
            how = "in one call" if failure.trial.calls else "with its modules watched"
            self.notes.append(f"The failure does not show {how}, so no module is named.")
        return failure

    def _report(self, location: Location) -> Failure:
        if location.failure.backward and location.failure.kind != "logic":
            # Gradients may be the first to show what forward lost to rounding.
            forward = Location(
                replace(location.failure, stage="forward"), compiled=location.compiled
            )
            location = forward if forward.culprit else location
        self._location, culprit = location, location.culprit
        self.found |= {"stage": location.failure.stage, "modules": location.chart()}
        if culprit is None:
            self.notes.append(_NO_ONE_MODULE)
            return location.failure
        self.found["module"] = name = culprit.name
        if culprit == location.changes_input:
            self.notes.append(f"{name} changes its input in place, unlike the reference's.")
        if culprit.number:
            call = culprit.number + 1
            self.notes.append(f"{name or 'The model'} first goes wrong in its call {call}.")
        wrong = dict.fromkeys(each.culprit.name for each in location.wrong)
        if others := [other for other in wrong if other not in ("", name)]:
            more = f" and {len(others) - 3} more" if others[3:] else ""
            self.notes.append(f"Also wrong on their own: {', '.join(others[:3])}{more}.")
        return location.failure

    def _locate_by_values(self, failure: Failure) -> None:
        with self.step("the module", 0.6):
            if self.found.get("module") or not (values := inner_values(failure)):
                return
            if failure.kind == "budget" or (found := locate_by_values(failure, values)) is None:
                self.notes.append("No one module stands out among the candidate's inner values.")
                return
            self.found["module"], value = found
            if value:
                self.notes.append(f"In the candidate, the first wrong value is {value}.")

    def _judge_modules_alone(self, comparison: Comparison) -> None:
        """As the verdict does. In 16 bits, that shows a fault and its cause more surely."""
        failed = None
        with self.step("the module"):
            self.clock.check()
            if self.pair.rule.is_automatic:
                failed = (scope := judge_modules(self.pair, comparison)).failed
        if failed is None:
            return
        chart = [
            ModuleError(
                name=each.name, stage=stage, relative=math.nan, ratio=ratio, own_ratio=ratio
            )
            for stage in ("forward", "backward")
            for each in scope.results
            if (ratio := getattr(each, stage)) is not None
        ]
        self.found.setdefault("modules", chart)
        if not f"{self.found.get('module')}.".startswith(f"{failed.name}."):
            self._name(failed.name)
        if failed.name == self.found["module"] and not self._doubted:
            alone = Investigation(self.pair, failed, self.clock)
            with self.step("the cause", 0.7):
                if failure := choose_failure(alone.pair, alone.pair.original, self.clock):
                    alone._explain(failure)
                    self.found |= alone.found

    def _explain(self, failure: Failure) -> None:
        with eagerly(not (self._location and self._location.compiled)):
            found = find_cause(failure, self._location, self._given())
        if found and found.kind:
            self.found |= {"cause": found.text, "cause_kind": found.kind}
        elif found:
            self._doubted = True
            self.notes.append(found.text)

    def _given(self) -> Example:
        """What the pair gets from the user's own inputs."""
        if not (self._module and self._module.name):
            return self._whole.example
        request = Request(example=self._whole.example, record=[ModuleCall(self._module.name)])
        for call in self._whole.reference.run(request).module_inputs.values():
            return replace(self.pair.example, args=call.args, kwargs=call.kwargs, upstream={})
        return self.pair.example


def _on_other_backends(failure: Failure) -> str:
    """For a failure that is gone once a compiled candidate runs eagerly."""
    passing: list[str] = []
    for backend, meaning in _BACKENDS.items():
        failure.clock.check()
        with suppress(SideError), torch.compiler.set_stance("default", force_backend=backend):
            if failure.pair.compare(failure.trial.of("diagnosis")).failed:
                others = f" and passes with {' and '.join(passing)}" if passing else ""
                return f"It fails with the back end {backend}{others}, so {meaning}."
            passing.append(backend)
    if not passing:
        return "It could not be compiled with another back end."
    return (
        f"It passes with the back end{'s' * (len(passing) > 1)} {' and '.join(passing)}, so the "
        "fault is in its own back end (inductor, unless it names another)."
    )
