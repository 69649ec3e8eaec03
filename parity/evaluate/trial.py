"""Runs one of a probe's trials, and makes sure that it is fair to the candidate."""

from dataclasses import dataclass, replace

import torch

from parity.checks.outcome import Outcome
from parity.checks.side_effects import side_effects
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison, severity
from parity.comparison.scope import ALL_MODULES
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, Unsupported
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.runners.memory import give_back_if_grown

# The values inside a model, and those of a sound kernel, may be a few times its outputs; and
# tens of times its gradients.
_HEADROOM = {False: 4, True: 64}
# The product of two such values overflows float32. Only a computation that diverges gets here.
_EXPLODED = 2.0**64


@dataclass(frozen=True)
class Judged:
    #: As it was run in the end, which may be milder than it was asked for.
    trial: Trial
    #: Of this trial alone.
    outcome: Outcome
    #: The row nearest its limit, or furthest over it.
    worst: TensorRow | None
    #: False if some tensors could be judged only in part, or not at all.
    whole: bool


def overflows(comparison: Comparison, *, gradients: bool) -> bool:
    """Whether the reference's own outputs, or gradients, leave the range of its dtype."""
    runs, grad = comparison.reference, comparison.candidate.grad
    most = min(torch.finfo(runs.runner.dtype).max / _HEADROOM[gradients], _EXPLODED)
    for key, tensor in runs.result(grad).tensors.items():
        if tensor is not None and key.is_gradient == gradients and tensor.is_floating_point():
            # In an output, a large negative number is a mask.
            values = tensor.abs() if gradients else tensor
            if tensor.numel() and not float(values.max()) < most:
                return True
    return False


def _fair(pair: Pair, trial: Trial) -> Comparison:
    """Which side overflows first is chance, so such a trial is made milder until none does."""
    comparison = pair.compare(trial)
    open_rows = [row for row in comparison.rows if row.verdict != Verdict.PASS]
    if not open_rows or any(row.question in ("logic", "structure") for row in open_rows):
        return comparison
    in_outputs = trial.finite and overflows(comparison, gradients=False)
    if not in_outputs and not (trial.finite and overflows(comparison, gradients=True)):
        return comparison
    if not in_outputs and any(r.kind == "output" and r.verdict == Verdict.FAIL for r in open_rows):
        return comparison
    if not in_outputs:
        return _fair(pair, replace(trial, gradients=False, no_grad=True))
    if trial.milder is None:
        raise NotApplicable("the reference is not finite")
    milder = trial.milder()
    label = milder.label or f"{trial.label}, made milder"
    trigger = milder.trigger or trial.trigger
    return _fair(pair, replace(milder, probe=trial.probe, label=label, trigger=trigger))


def _reference_has_state(pair: Pair, comparison: Comparison) -> bool:
    runs = comparison.reference
    if pair.known_model or not pair.reference.abilities.modules:
        return False
    fresh = runs.runner.run(replace(runs.request(False), fresh=True)).outputs
    return any(
        name in fresh and not torch.allclose(tensor, fresh[name], equal_nan=True)
        for name, tensor in runs.result(False).outputs.items()
    )


def judge_trial(pair: Pair, trial: Trial, *, closely: bool) -> Judged:
    """Raises `NotApplicable`, and `SideError` if a side refuses the trial."""
    if pair.reference.is_large:
        give_back_if_grown()  # A stored refusal keeps the last trial's gradients in a cycle.
    try:
        comparison = _fair(pair, trial)
    except SideError as error:
        if trial.example.second_order and not isinstance(error.cause, Unsupported):
            raise NotApplicable(f"the {error.side} has no second derivative") from None
        raise
    if comparison.failed and _reference_has_state(pair, comparison):
        # The sides, and their widened copies, have not all seen the same earlier calls.
        pair.reference.forget()
        pair.candidate.forget()
        comparison = pair.compare(comparison.trial, anew=True)
    # Where the reference itself is NaN, the probe has left what the model accepts.
    rows = [row for row in comparison.rows if row.verdict != Verdict.INCONCLUSIVE]
    if not rows:
        raise NotApplicable("the reference is not finite")
    outcome, ran = Outcome(), comparison.trial
    # Modules are judged on values alone, which ties and empty rows leave open.
    scope = outcome.judge(pair, comparison, closely=closely and ran.values and not ran.tied)
    outcome.findings += side_effects(comparison)
    if why := scope.undecided.get(ALL_MODULES):
        outcome.not_checked["modules alone, under a probe"] = why
    worst = scope.closest if pair.plan.scope == "modules" else max(rows, key=severity)
    whole = len(rows) == len(comparison.rows) and ran.gradients == trial.gradients
    whole = whole and not any(row.question in ("ties", "finite") for row in rows)
    return Judged(ran, outcome, max(outcome.rows, key=severity, default=worst), whole)
