"""Runs a pair's checks, and makes the case's report from what they found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from traceback import format_exception
from typing import Any

from parity.checks import dump, passes
from parity.checks.accepted import check_accepted
from parity.checks.contract import check_contract, with_results_in_arguments
from parity.checks.outcome import Outcome
from parity.checks.randomness import without_randomness
from parity.checks.tf32 import name_own_tf32, without_tf32
from parity.checks.train_mode import has_own_training_code, in_train_mode
from parity.comparison.pair import Pair, Plan
from parity.comparison.runs import Runs
from parity.core.errors import (
    Raised,
    Refusal,
    Relayed,
    SpecError,
    describe,
    is_device_fault,
    is_out_of_memory,
    printable,
)
from parity.core.registry import CHECKS, load
from parity.judge.dtypes import dtype_name
from parity.judge.verdict import decide
from parity.probes.options import check_vary
from parity.report.accepted import Accepted, Difference
from parity.report.base import Verdict
from parity.report.progress import Provisional
from parity.report.schema import Branches, CaseError, CaseReport, Coverage, ProbeResult, SideReport
from parity.report.summary import agreement, case_summary, not_checked
from parity.sides.environment import describe_environment
from parity.sides.tracing import notable_kernels

_PASSES = "parity.checks.passes:check"
# A model with hundreds of folded weights has as many gaps under each probe.
_MOST_GAPS = 200
_MEASURING = frozenset({"memory", "speed"})
# Loaded when it is needed, since nothing else in the engine needs an HTTP client.
_SERVING = "parity.checks.serving.check:check"


def case_error(error: BaseException) -> CaseError:
    cause = error.cause if isinstance(error, Raised) else error
    explained = isinstance(cause, Refusal | SpecError)
    message = describe(error)
    trace = "".join(cause.__notes__ if isinstance(cause, Relayed) else format_exception(cause))
    if is_out_of_memory(cause):
        message = f"it ran out of memory; lower the batch or the length ({message[:200]})"
    if getattr(error, "side", None) == "candidate" and "required positional argument" in message:
        message += "; if it writes its result to one, name that, as in `contract: {outputs: [out]}`"
    return CaseError(
        side=error.side if isinstance(error, Raised) else None,
        stage=error.stage if isinstance(error, Raised) else "spec" if explained else "judging",
        message=message,
        traceback=None if explained else printable(trace[-8000:]),
    )


@dataclass(frozen=True)
class Checked:
    #: As it was checked: perhaps in eval mode, or without gradients.
    pair: Pair
    report: CaseReport
    #: That of the first check to fail.
    failure: Outcome | None


#: Gives the pair whose reference has the causes of these differences, and what became of each.
ApplyCauses = Callable[[Pair, list[Difference]], tuple[Pair, list[Accepted]]]


def check_pair(pair: Pair, apply_causes: ApplyCauses, **identity: Any) -> Checked:
    """`identity` has the report's `name` and `model`, and may have its `index` and `parameters`."""
    checked = _check(pair, apply_causes, identity, Outcome())
    report = checked.report
    if not pair.plan.given_in_train_mode or report.verdict != Verdict.PASS:
        return checked
    if not has_own_training_code(checked.pair, in_train_mode(checked.pair)):
        note = 'The modules were in train mode, and were compared in eval mode; set mode="train".'
        return replace(checked, report=report.model_copy(update={"notes": [*report.notes, note]}))
    note = (
        "The modules were in train mode, and the candidate has code of its own for it, so they "
        'were compared in eval mode, and then in train mode. For inference, set mode="eval".'
    )
    trained = _check(in_train_mode(pair), apply_causes, identity, Outcome(notes=[note]))
    if trained.report.verdict == Verdict.FAIL:
        trigger = ", ".join(filter(None, ("in train mode", trained.report.trigger)))
        report = summarised(trained.report.model_copy(update={"trigger": trigger}))
        return replace(trained, report=report)
    return trained


def _check(
    pair: Pair, apply_causes: ApplyCauses, identity: Mapping[str, Any], first: Outcome
) -> Checked:
    outcomes, error, checks = [first], None, pair.plan.checks
    progress = pair.candidate.progress
    shown: Pair | None = None  # The real sides, if `pair` has had accepted modules replaced.

    unfinished: list[Outcome] = []

    def found(outcome: Outcome) -> None:
        unfinished[:] = unfinished or [outcome]
        if progress.provisional:
            # Passing rows are most of a report, and say nothing that its coverage does not.
            report = summarised(_report(pair, identity, [*outcomes, outcome], None))
            kept = {"tensors": report.tensors if outcome.failed else [], "modules": []}
            progress.listener(Provisional(**dict(report) | kept))
            so_far = f"As given, {agreement(report)}{not_checked(report)}. The search goes on."
            if report.verdict == Verdict.PASS and progress.first_verdict is None:
                progress.first_verdict = so_far

    progress.found = found
    try:
        if pair.candidate.abilities.completions:
            outcomes.append(load(_SERVING)(pair))
        elif pair.candidate.abilities.dump:
            outcomes.append(dump.check(pair))
        else:
            check_contract(pair)
            pair = with_results_in_arguments(pair)
            check_vary(pair)
            pair, comparable = without_randomness(pair, outcomes[0])
            if comparable and checks.keys() & {"forward", "backward"}:
                pair = passes.with_possible_gradients(pair, outcomes[0])
            if comparable and checks.keys() <= _MEASURING:
                # A pass says that the model is the same, which a measurement alone cannot.
                outcomes[0].notes.append(
                    "Outputs were compared on the original inputs only. "
                    "Add forward to the checks to run the probes."
                )
                forward = replace(
                    pair, plan=Plan(checks={"forward": None}, grad=False, scope="model")
                )
                outcomes.append(passes.check(without_tf32(forward, outcomes[0]), None))
            real = pair
            if comparable and not checks.keys() <= _MEASURING:
                pair = without_tf32(pair, outcomes[0])
            runs = {CHECKS[name].run: name for name in checks if comparable}
            known = _accepted(pair, identity["model"]) if _PASSES in runs else []
            if explained := [each for each in known if each.confirmed]:
                pair, outcomes[0].accepted = apply_causes(pair, explained)
            if known := [each for each in known if not each.confirmed]:
                rest = check_accepted(shown := pair, known)
                outcomes.append(rest.outcome)
                pair, runs = rest.pair, {} if rest.outcome.failed else runs
                runs = {run: name for run, name in runs.items() if rest.passes or run != _PASSES}
            for run, name in runs.items():
                outcomes.append(load(run)(real if name in _MEASURING else pair, checks[name]))
                name_own_tf32(pair, outcomes[-1])
    except SpecError:
        raise
    except Exception as raised:
        error = case_error(outcomes[0].error or raised)
        progress.device_failed |= is_device_fault(raised)
        if (probe := progress.probe) and not pair.candidate.abilities.completions:
            advice = "a contract on shapes, or a list of probes, narrows the search"
            trial = f"{probe} ({progress.trial})" if progress.trial else probe
            message = f"{error.message.rstrip('.')}; this was under the probe {trial}, and {advice}"
            outcomes += [
                each for each in unfinished if all(each is not other for other in outcomes)
            ]
            error = error.model_copy(update={"message": message})
    if (deferred := outcomes[0].error) and not any(outcome.failed for outcome in outcomes):
        outcomes, error = [Outcome()], case_error(deferred)
    progress.found = lambda outcome: None
    _find_changed_weights(pair, outcomes[0])
    report = summarised(_report(shown or pair, identity, outcomes, error))
    return Checked(pair, report, next((each for each in outcomes if each.failed), None))


def _accepted(pair: Pair, model: str) -> list[Difference]:
    wanted = model, dtype_name(pair.dtype)
    return [each for each in pair.plan.accepted if (each.model, each.dtype) == wanted]


def _find_changed_weights(pair: Pair, outcome: Outcome) -> None:
    if names := pair.candidate.borrowed.changed():
        message = (
            f"a side wrote to {names[0]} where torch could not see it, and a model this large is "
            "not copied, so the original has changed too; load it again, and stop that write"
        )
        outcome.find("weights", Verdict.INCONCLUSIVE, message)


def summarised(report: CaseReport) -> CaseReport:
    return report.model_copy(update={"summary": case_summary(report)})


def _report(
    pair: Pair, identity: Mapping[str, Any], outcomes: list[Outcome], error: CaseError | None
) -> CaseReport:
    notes = [*(pair.model.notes if pair.model else ()), *pair.example.notes]
    notes += pair.candidate.notes()
    notes += [note for outcome in outcomes for note in outcome.notes]
    accepted = [each for outcome in outcomes for each in outcome.accepted]
    notes += [
        f"The accepted difference at {each.difference.place} is no longer needed: remove it."
        for each in accepted
        if each.status == "not_needed"
    ]
    rows = [row for outcome in outcomes for row in outcome.rows]
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    gaps = list(dict.fromkeys(gap for outcome in outcomes for gap in outcome.gaps))
    # What was left out on the given inputs. A probe's gaps are of its own trial.
    left_out = [gap for gap in gaps if not (gap.probe or gap.cleared_by)]
    unchecked = {gap.what: gap.why for gap in left_out if gap.tensor}
    ranked = [*rows, *(outcome.closest for outcome in outcomes if outcome.closest)]
    closest = max(ranked, key=lambda row: row.ratio, default=None)
    probes: dict[str, ProbeResult] = {}
    # With an accepted difference, a probe runs on those modules and then on the rest.
    for probe in (probe for outcome in outcomes for probe in outcome.probes):
        if probe.name not in probes or probe.status in ("fail", "not_run"):
            probes[probe.name] = probe
    sides = {side: taken for outcome in outcomes for side, taken in outcome.branches.items()}
    missed = sorted(side for side, taken in sides.items() if not taken)
    branches = Branches(reached=len(sides) - len(missed), total=len(sides), missed=missed)
    apart = bool(pair.reference.environment or pair.candidate.environment)
    return CaseReport(
        **identity,
        verdict=decide(outcomes, error=error is not None),
        summary="",
        reference=_side_report(pair.original.reference, apart),
        candidate=_side_report(pair.original.candidate, apart),
        checks=list(pair.plan.checks),
        trigger=next((outcome.trigger for outcome in outcomes if outcome.failed), None),
        tensors=rows,
        modules=[each for outcome in outcomes for each in outcome.module_results],
        findings=findings,
        probes=list(probes.values()),
        coverage=Coverage(
            compared=len(rows),
            total=len(rows) + len(unchecked),
            unchecked=unchecked,
            logic=any(outcome.logic for outcome in outcomes),
            not_checked={gap.what: gap.why for gap in left_out if not gap.tensor},
            gaps=sorted(gaps, key=lambda gap: not gap.leaves_doubt)[:_MOST_GAPS],
            branches=branches if sides else None,
            modules=sum(outcome.modules for outcome in outcomes),
            margin=closest.ratio if closest else None,
            closest=closest.place if closest else None,
            sensitivity=next((o.sensitivity for o in outcomes if o.sensitivity), None),
        ),
        error=error,
        accepted=accepted,
        notes=list(dict.fromkeys(notes)),
        **{name: section for outcome in outcomes for name, section in outcome.sections.items()},
    )


def _side_report(runs: Runs, apart: bool) -> SideReport:
    """Where the sides ran `apart`, their environments are among the settings that may differ."""
    side = runs.runner
    settings = dict(side.settings)
    if apart:
        where = side.environment or describe_environment()
        facts: dict[str, Any] = {
            "platform": where.platform,
            "hardware": where.devices.get(where.device),
        }
        facts |= {**where.versions, **where.switches}
        settings |= {f"environment.{key}": value for key, value in facts.items()}
    return SideReport(
        name=side.name,
        dtype=dtype_name(side.dtype),
        device=str(side.device),
        settings=settings,
        environment=side.environment,
        kernels=notable_kernels(runs.events),
    )
