"""Adds a diagnosis to a checked case, within a limit of time."""

import time
from typing import Any

from parity.checks.case import Checked, summarised
from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.trial import Trial
from parity.diagnosis.difference import measure_difference
from parity.diagnosis.dump_cause import with_cause
from parity.diagnosis.failure import Clock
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
        pair, report, start = checked.pair, checked.report, time.perf_counter()
        if report.dump and report.diagnosis:
            found = with_cause(pair, report.diagnosis, Clock(CASE_SECONDS / 3))
            update = {"diagnosis": found.model_copy(update={"seconds": _since(start)})}
        elif report.diagnosis or report.dump or pair.candidate.progress.device_failed:
            return report  # A server's check makes its own.
        elif checked.failure:
            update = self._of_failure(checked, checked.failure, start)
            self._spent += time.perf_counter() - start
        elif pair.rule.budget and report.verdict == Verdict.PASS:
            study = Investigation(pair, None, Clock(CASE_SECONDS))
            study.chart_within_budget()
            update = {
                "diagnosis": Diagnosis(**study.found, notes=study.notes, seconds=_since(start))
            }
        else:
            return report
        return summarised(report.model_copy(update=update))

    def _of_failure(self, checked: Checked, outcome: Outcome, start: float) -> dict[str, Any]:
        report, progress = checked.report, checked.pair.candidate.progress
        progress.probe = progress.first_verdict = None
        progress.expect(None)
        progress.announce(None, "diagnosis")
        if progress.provisional:
            progress.listener(Provisional(**dict(report)))
        early, has_time = (self._spent < seconds for seconds in _SWEEP_SECONDS)
        failed = [each for each in outcome.findings if each.verdict == Verdict.FAIL]
        has_state = any(each.message.startswith(DEPENDS) for each in failed[:1])
        effects = [each for each in failed if each.check in ("inputs", "history")]
        module = None if has_state else outcome.failed_module
        clock = Clock(CASE_SECONDS if early else _LATE_CASE_SECONDS)
        study = Investigation(outcome.pair or checked.pair, module, clock)
        pair, trigger, difference = study.pair, report.trigger, None
        if not has_time:
            study.notes.append("The job's time for diagnosis is spent; run this case alone.")
        elif not _fits(pair):
            study.notes.append("It is too large to be studied further in this memory.")
        elif any(each.check == "dropout" for each in failed):
            study.explain_dropout()
        elif has_state:
            study.explain_state()
        elif effects and not outcome.failure:
            study.explain_effect(outcome.trial or Trial(example=pair.example), effects[0])
        elif outcome.failure or pair.plan.checks.keys() & {"forward", "backward"}:
            # With no failing tensor, a finding failed, and no smaller case is known to show it.
            fixed = module or outcome.pair or pair.candidate.contract.shapes or pair.plan.accepted
            shrink = self._shrink and early and outcome.failure is not None and not fixed
            study.run(
                outcome.failure or pair.original,
                shrink=shrink,
                has_state=any(each.check == "history" for each in failed),
            )
        if early and outcome.change:
            trigger = study.refine(outcome.change) or trigger
        elif early and outcome.failure and checked.pair.inputs and not (outcome.trial or trigger):
            trigger = study.refine(with_parameters(checked.pair, {}))
        if module and module.name:
            study.place_in(module)
        seconds = _since(start)
        if has_time and _fits(pair):
            with study.step("the size of the difference"):
                clock = Clock(max(seconds, _LEAST_MEASURING_SECONDS) if early else 0)
                difference = measure_difference(
                    checked.pair, outcome, report.model, study.found, clock
                )
        diagnosis = Diagnosis(**study.found, notes=study.notes, seconds=seconds)
        return {"diagnosis": diagnosis, "trigger": trigger, "difference": difference}


def _since(start: float) -> float:
    return round(time.perf_counter() - start, 3)
