"""Evaluates one trial: the whole model, then each module, then what else the candidate did."""

from dataclasses import replace

from parity.comparison.pair import Pair
from parity.comparison.pictures import DETAILS, with_details
from parity.comparison.rows import Comparison
from parity.comparison.scope import Scope, judge_scope
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, Unsupported
from parity.evaluate.evaluation import Evaluation
from parity.evaluate.in_range import compare_in_range
from parity.evaluate.side_effects import overwritten, side_effects
from parity.report.base import Verdict
from parity.sides.memory import give_back_if_grown
from parity.sides.result import Key
from parity.sides.spread import is_unchanged


def evaluate(pair: Pair, trial: Trial, *, closely: bool = True) -> Evaluation:
    """Without `closely`, modules are not judged alone, and no error is asked whether it repeats.

    For a probe's trial, raises `NotApplicable`, and `SideError` if a side refuses it.
    """
    if trial is pair.original.trial:
        return _evaluation(pair, pair.original, closely)
    if pair.reference.is_large:
        give_back_if_grown()  # A stored refusal keeps the last trial's gradients in a cycle.
    if not pair.reference.is_large and _differs_from(pair, pair.original, fresh=False):
        # The oracle has not seen the same calls, and its distance would pass for rounding.
        _forget(pair)
    try:
        comparison = compare_in_range(pair, trial)
    except SideError as error:
        if trial.example.second_order and not isinstance(error.cause, Unsupported):
            raise NotApplicable(f"the {error.side} has no second derivative") from None
        if not (trial.gradients and pair.plan.grad) or isinstance(error.cause, Unsupported):
            raise
        forward = replace(trial, gradients=False, no_grad=True)
        return replace(evaluate(pair, forward, closely=closely), refusal=error)
    if comparison.failed and _differs_from(pair, comparison, fresh=True):
        _forget(pair)
        comparison = pair.compare(comparison.trial, anew=True)
    comparison.excuse(
        [Key(row.kind, row.name) for row in comparison.rows if row.verdict == Verdict.INCONCLUSIVE],
        "the reference is not finite",
        cleared_by="the trial has left what the model accepts",
    )
    if not comparison.rows:
        raise NotApplicable("the reference is not finite")
    # Modules are judged on values alone, which ties and empty rows leave open.
    closely &= not trial.gross or comparison.evidence.runs_new_code
    return _evaluation(pair, comparison, closely and trial.values and not trial.tied)


def _evaluation(pair: Pair, comparison: Comparison, closely: bool) -> Evaluation:
    trial, whole = comparison.trial, pair.plan.scope != "modules"
    # Confirming that a whole streamed model fails takes many more passes than its modules do.
    modules_first = pair.reference.is_streamed and trial.probe is None
    settled = whole and (not closely or (not modules_first and comparison.failed))
    scope = Scope() if settled else judge_scope(pair, comparison)
    failure, rows, gaps = None, [], list(scope.gaps)
    if scope.failed:
        failure, place = (
            scope.failed.pair.original,
            {"module": scope.failed.name, "probe": trial.probe},
        )
        rows = [row.model_copy(update=place) for row in with_details(failure, DETAILS[True])]
    elif whole:
        failure = comparison if comparison.failed else None
        rows = with_details(comparison, DETAILS[True]) if failure else comparison.rows
    gaps += comparison.gaps if whole else []
    written = overwritten(comparison)
    return Evaluation(
        trial=trial,
        rows=tuple(rows),
        findings=(*side_effects(comparison), *written.findings),
        overwritten=written,
        gaps=tuple(gap.model_copy(update={"probe": trial.probe}) for gap in gaps),
        modules=scope,
        failure=failure,
        failed_module=scope.failed,
    )


def _differs_from(pair: Pair, comparison: Comparison, *, fresh: bool) -> bool:
    """Whether the reference, or a `fresh` copy of it, now gives other results than it did."""
    runs = comparison.reference
    if pair.known_model or not pair.reference.abilities.modules:
        return False
    now = runs.runner.run(replace(runs.request(False), fresh=fresh)).outputs
    return not is_unchanged(runs.runner, pair.example, runs.result(False).outputs, now)


def _forget(pair: Pair) -> None:
    """A reference that remembers earlier calls is compared on new copies of both sides."""
    pair.reference.forget()
    pair.candidate.forget()
