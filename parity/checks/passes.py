"""The forward and backward checks: the case as given, what a pass is worth, and each probe."""

import re

import torch

from parity.checks.fallback import check_path
from parity.checks.outcome import Outcome
from parity.checks.probing import run_probes
from parity.checks.sensitivity import assess_worth
from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.core.errors import SideError, describe
from parity.probes.behaviour import movement
from parity.report.base import Verdict
from parity.runners.devices import dtype_name
from parity.runners.torch.arguments import is_mask
from parity.runners.torch.runner import GivenSide
from parity.spec.tolerance import Tolerance

# Tensors that get a heat map, in a failing case and in a passing one. Each is about 10 kB.
_DETAILS = {True: 6, False: 2}
_NO_BACKWARD = re.compile(
    r"NotImplementedError|derivative .* not implemented|Can't call numpy\(\) on Tensor|"
    r"no autograd formula|Inference tensors cannot",
    re.IGNORECASE,
)


def check(pair: Pair, settings: object) -> Outcome:
    outcome = Outcome()
    _settle_gradients(pair, outcome)
    given = pair.given
    failed = given.failed
    if failed and starts_from_other_weights(pair, outcome):
        return outcome
    outcome.unchecked |= given.unchecked
    _inspect(pair, outcome)
    outcome.failure = given if failed else None
    if not failed:
        check_path(pair, outcome)
        assess_worth(pair, outcome)
    outcome.rows = with_details(given, _DETAILS[failed])
    if not outcome.failed:
        given.candidate.release_gradients()
        if pair.shared is None:
            given.reference.release_gradients()
    run_probes(pair, outcome)
    if outcome.failure is not None and outcome.failure is not given:
        outcome.rows = with_details(outcome.failure, _DETAILS[True])
    return outcome


def _settle_gradients(pair: Pair, outcome: Outcome) -> None:
    """Carry on without gradients if a side has no backward and they were not asked for by name."""
    required = pair.checks_explicit and "backward" in pair.checks
    reason = "a side has no backward pass"
    if pair.grad:
        try:
            pair.given.reference.results(True)
            pair.given.candidate.results(True)
            return
        except SideError as error:
            lacks_one = _NO_BACKWARD.search(f"{type(error.cause).__name__} {error.cause}")
            if required or ("backward" in pair.checks and not lacks_one):
                raise
            reason = f"the {error.side} cannot run with gradients ({describe(error)})"
        pair.grad = False
        del pair.given
    if "backward" in pair.checks:
        pair.note(f"Gradients went unchecked: {reason}.")
        trained = [name for name, t in pair.reference.weights.items() if t.requires_grad]
        outcome.unchecked |= dict.fromkeys(trained or ["gradients"], reason)


def starts_from_other_weights(pair: Pair, outcome: Outcome) -> bool:
    if not isinstance(pair.candidate, GivenSide) or not (names := pair.candidate.map.differing):
        return False
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
    outcome.find(
        "weights",
        Verdict.INCONCLUSIVE,
        f"the two sides start from different weights ({listed}), so their results say nothing "
        "of the implementation; load the reference's state_dict into the candidate",
    )
    return True


def find_untied(pair: Pair, outcome: Outcome) -> None:
    for first, second in pair.candidate.given.map.untied:
        message = f"{first} and {second} are tied in the reference and separate in the candidate"
        outcome.find("weights", Verdict.FAIL, f"{message}, so training would part them")


def _inspect(pair: Pair, outcome: Outcome) -> None:
    """What the run as given shows besides its values."""
    given = pair.given
    if pair.tolerance == "auto":
        refusal = given.inquiry.logic_refusal
        outcome.logic = refusal is None
        if given.inquiry.logic_dtype == torch.float32:
            pair.note(f"The logic question was asked in float32 only: {refusal}.")
        elif refusal:
            pair.note(
                f"The logic question stays open: {refusal}. The verdict rests on precision and on "
                "the probes."
            )
    ours, theirs = given.reference.results(False), given.candidate.results(False)
    changed = set(theirs.changed_inputs) - set(ours.changed_inputs)
    if given.candidate.grad:
        changed |= set(given.candidate.results(True).changed_inputs) - set(
            given.reference.results(True).changed_inputs
        )
    if changed:
        message = f"it changes its input {', '.join(sorted(changed))}, and the reference does not"
        outcome.find("inputs", Verdict.FAIL, message)
    if given.candidate.backward:
        find_untied(pair, outcome)
        _list_constant_inputs(pair, outcome)
    if pair.candidate.implementation.name == "python" and pair.recorded is None:
        again = pair.reference.given.run(pair.example).outputs
        if movement(pair, ours.outputs, again)[0] > 1:
            message = "building it changed the reference too; change only the module that is given"
            outcome.find("isolation", Verdict.INCONCLUSIVE, message)
    for name, tensor in ours.outputs.items():
        if name in theirs.outputs and (other := theirs.outputs[name].dtype) != tensor.dtype:
            pair.note(
                f"{name} is {dtype_name(other)}, and {dtype_name(tensor.dtype)} in the reference."
            )
    if extra := [name for name in theirs.outputs if name not in ours.outputs]:
        pair.note(f"Only the candidate returns {', '.join(extra[:8])}.")
    _note_rows(pair)
    if isinstance(pair.tolerance, Tolerance):
        used = {pair.tolerance.pattern_for(row.name, row.kind) for row in given.rows}
        if idle := [pattern for pattern in pair.tolerance.tensors if pattern not in used]:
            pair.note(f"The tolerance for {', '.join(map(repr, idle))} applied to no tensor.")


def _list_constant_inputs(pair: Pair, outcome: Outcome) -> None:
    compared = {row.name for row in pair.given.rows}
    seen: set[int] = set()
    for name, tensor in pair.example.tensors().items():
        skipped = name not in compared and name not in pair.example.data and id(tensor) not in seen
        if skipped and tensor.is_floating_point() and not is_mask(name, tensor):
            outcome.unchecked[name] = "it looks like a constant; set requires_grad to compare it"
            pair.note(f"The gradient of {name} went unchecked: {outcome.unchecked[name]}.")
        seen.add(id(tensor))


def _note_rows(pair: Pair) -> None:
    rows = pair.given.rows
    if padded := [r.name for r in rows if r.left_out and r.name in pair.example.real]:
        pair.note(f"Padding is left out of {', '.join(padded[:4])} and its upstream gradient.")
    if any(row.verdict == Verdict.PASS and row.message for row in rows):
        pair.note(
            "The reference overflows to NaN or infinity where the oracle and the candidate are "
            "finite: the reference is the side at fault, and the candidate is judged by the oracle."
        )
    if any(row.kind.endswith("_grad") and row.question == "structure" for row in rows):
        pair.note(
            "A gradient is missing if the candidate ignores or detaches that tensor. "
            "If it is meant for inference only, set checks to [forward]."
        )
    if pair.given.unchecked.keys() & pair.reference.weights.keys() and pair.tolerance == "auto":
        pair.note(
            "Some of the candidate's weights are derived from the reference's, or could not be "
            "paired with them, so their gradients went unchecked. `weights` can state a pairing."
        )
