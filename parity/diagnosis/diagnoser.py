"""Adds a diagnosis to a checked case, within a limit of time."""

import time

from parity.checks.case import Checked, summarised
from parity.comparison.pair import Pair
from parity.comparison.trial import Trial
from parity.diagnosis.clock import Clock
from parity.diagnosis.difference import measure_difference
from parity.diagnosis.dump_cause import with_cause
from parity.diagnosis.steps import Investigation
from parity.probes.history import DEPENDS
from parity.probes.sizes.parameters import with_parameters
from parity.report.base import Verdict
from parity.report.diagnosis import Diagnosis
from parity.report.progress import Provisional
from parity.report.schema import CaseReport
from parity.sides.memory import available

# A tenth of a job's default time limit, and enough for BERT-base on one core.
CASE_SECONDS = 60.0
# A sweep's later failures mostly repeat its first ones. Past the first figure they get no smallest
# case and a few seconds each, which names the module; past the second, nothing.
_SWEEP_SECONDS, _LATE_CASE_SECONDS = (90.0, 240.0), 5.0
# For measuring the difference under each probe, which may also take as long as the diagnosis did.
_LEAST_MEASURING_SECONDS = 15.0
# For each weight: both sides and their gradients in float64, and an experiment's copy.
_BYTES = 6 * 8


def _fits(pair: Pair) -> bool:
    side = pair.reference
    return not side.is_streamed or side.weight_count * _BYTES <= available(side.device)


class Diagnoser:
    """One serves a whole job, whose cases share its time."""

    def __init__(self, *, shrink: bool = True) -> None:
        self._shrink, self._spent = shrink, 0.0

    def diagnose(self, checked: Checked) -> CaseReport:
        """The report with its diagnosis. Raises nothing, and never changes the verdict."""
        pair, report, outcome = checked.pair, checked.report, checked.failure
        if report.dump and report.diagnosis:
            start = time.perf_counter()
            found = with_cause(pair, report.diagnosis, Clock(CASE_SECONDS / 3))
            found = found.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})
            return summarised(report.model_copy(update={"diagnosis": found}))
        # A server's check makes its own.
        if report.diagnosis or report.dump or pair.candidate.progress.device_failed:
            return report
        if not outcome and not (pair.rule.budget and report.verdict == Verdict.PASS):
            return report
        progress = pair.candidate.progress
        if outcome:
            progress.probe = progress.first_verdict = None
            progress.expect(None)
            progress.announce(None, "diagnosis")
            if progress.provisional:
                progress.listener(Provisional(**dict(report)))
        cut_down = outcome is not None and outcome.pair is not None
        pair = (outcome and outcome.pair) or pair
        start, early = time.perf_counter(), not outcome or self._spent < _SWEEP_SECONDS[0]
        failed = [each for each in outcome.findings if each.verdict == "fail"] if outcome else []
        has_state = any(each.message.startswith(DEPENDS) for each in failed[:1])
        effects = [each for each in failed if each.check in ("inputs", "history")]
        module = outcome.failed_module if outcome and not has_state else None
        clock = Clock(CASE_SECONDS if early else _LATE_CASE_SECONDS)
        investigation = Investigation(pair, module, clock)
        pair, trigger = investigation.pair, report.trigger
        if not outcome:
            investigation.profile()  # Within a budget, users still want the error by module.
        elif self._spent >= _SWEEP_SECONDS[1]:
            investigation.notes.append(
                "The job's time for diagnosis is spent; run this case alone."
            )
        elif not _fits(pair):
            investigation.notes.append("It is too large to be studied further in this memory.")
        elif any(each.check == "dropout" for each in failed):
            investigation.locate_dropout()
        elif has_state:
            investigation.locate_state()
        elif effects and not outcome.failure:
            investigation.locate_effect(outcome.trial or Trial(example=pair.example), effects[0])
        elif outcome.failure or pair.plan.checks.keys() & {"forward", "backward"}:
            # With no failing tensor, a finding failed, and no smaller case is known to show it.
            shrink = self._shrink and early and outcome.failure is not None and not module
            shrink = shrink and not (
                cut_down or pair.candidate.contract.shapes or pair.plan.accepted
            )
            investigation.run(outcome.failure or pair.original, shrink=shrink)
        if outcome and outcome.change and early:
            trigger = investigation.refine(outcome.change) or trigger
        elif (
            outcome
            and outcome.failure
            and early
            and checked.pair.inputs
            and not outcome.trial
            and not trigger
        ):
            trigger = investigation.refine(with_parameters(checked.pair, {}))
        if module and module.name:
            investigation.place_in(module)
        seconds, difference = round(time.perf_counter() - start, 3), None
        if outcome and self._spent < _SWEEP_SECONDS[1] and _fits(pair):
            with investigation.step("the size of the difference"):
                clock = Clock(max(seconds, _LEAST_MEASURING_SECONDS) if early else 0)
                difference = measure_difference(
                    checked.pair, outcome, report.model, investigation.found, clock
                )
        self._spent += time.perf_counter() - start if outcome else 0
        diagnosis = Diagnosis(**investigation.found, notes=investigation.notes, seconds=seconds)
        update = {"diagnosis": diagnosis, "trigger": trigger, "difference": difference}
        return summarised(report.model_copy(update=update))
