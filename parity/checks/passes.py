"""The forward and backward checks: the original inputs, their sensitivity, then each probe."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.autograd.graph import saved_tensors_hooks

from parity.checks.contract import contract_advice, find_detached_outputs, quantisation_advice
from parity.checks.fallback import check_fallback
from parity.checks.module_search import search_modules
from parity.checks.outcome import Outcome
from parity.checks.probing import run_probes
from parity.checks.sensitivity import measure_sensitivity
from parity.checks.unrounded import check_unrounded
from parity.comparison.pair import Pair
from parity.comparison.pictures import DETAILS, with_details
from parity.comparison.scope import Scope, ask_further_questions
from parity.comparison.shallow import shallow_pair
from parity.core.errors import SideError, describe
from parity.evaluate.side_effects import shared_memory
from parity.evaluate.trial import evaluate
from parity.judge.dtypes import dtype_name
from parity.report.base import Verdict
from parity.report.schema import Gap
from parity.report.tensors import is_gradient
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.arguments import is_mask
from parity.sides.torch.calls import layer_pattern
from parity.sides.torch.copying import distinct

_NO_BACKWARD = re.compile(
    r"NotImplementedError|derivative .* not implemented|Can't call numpy\(\) on Tensor|"
    r"no autograd formula|Inference tensors cannot",
    re.IGNORECASE,
)
# The rest of a large model's case takes about this many times its first two passes.
_AFTER_FIRST_PASSES = 8


def check(pair: Pair, settings: object) -> Outcome:
    outcome, original, progress = Outcome(), pair.original, pair.candidate.progress
    whole = pair.plan.scope != "modules"
    scope = _judge_as_given(pair, outcome)
    progress.block = None
    within = outcome.failed_module.name if outcome.failed_module else ""
    if outcome.failure and starts_from_other_weights(pair, instead := Outcome(), within):
        return instead
    find_detached_outputs(pair, outcome)
    # Where a module has failed, a streamed model's own rows would cost many passes and add nothing.
    has_rows = not (scope.failed and pair.reference.is_streamed)
    _check_side_effects(pair, outcome)
    if has_rows:
        _list_constant_inputs(pair, outcome)
        outcome.notes += _notes(pair)
    _report_scope(pair, outcome, scope)
    if not outcome.failure and whole:
        check_unrounded(pair, outcome)
    if whole:
        outcome.logic = pair.rule.is_automatic and not _open_logic(pair, outcome)
    # These speak of the code that really runs, which a candidate with substitutes is not.
    outcome.logic &= not pair.plan.substituted
    if not outcome.failure and whole:
        if not pair.plan.substituted:
            measure_sensitivity(pair, outcome)
        outcome.rows = with_details(original, DETAILS[False])
    if not outcome.failure and not pair.plan.substituted:
        check_fallback(pair, outcome)
    if not outcome.failed:
        original.candidate.release_gradients()
        if pair.reuse.shared is None:
            original.reference.release_gradients()
    progress.found(outcome)
    run_probes(_to_probe(pair, outcome, scope), outcome, whole=pair)
    search_modules(pair, scope.to_search, outcome)
    if pair.candidate.implementation.user_code:
        outcome.notes += [*contract_advice(outcome), *quantisation_advice(pair, outcome)]
    return outcome


def _add(outcome: Outcome, pair: Pair, *, closely: bool = True) -> Scope:
    outcome.add(evaluation := evaluate(pair, pair.original.trial, closely=closely))
    return evaluation.modules


def _judge_as_given(pair: Pair, outcome: Outcome) -> Scope:
    quick = pair.plan.effort == "quick" and pair.plan.scope == "auto" and pair.rule.is_automatic
    if not quick or (shallow := pair.once(shallow_pair)) is None:
        return _add(outcome, pair)
    scope = _add(outcome, shallow.pair)
    if outcome.failure:
        outcome.pair = shallow.pair
    else:
        _add(outcome, pair, closely=False)
        outcome.leave_out("most blocks alone", "the effort is quick")
    return scope


def _to_probe(pair: Pair, outcome: Outcome, scope: Scope) -> Pair:
    """A deep model is probed on one block of each kind, unless the search is to be thorough."""
    wanted = pair.wants_probes and pair.plan.probes and pair.rule.is_automatic
    affordable = pair.plan.effort == "thorough" and not pair.reference.is_streamed
    shallow = None
    if not outcome.failed and (scope.postponed or (wanted and not affordable)):
        shallow = pair.once(shallow_pair)
    probed = shallow.pair if shallow else pair
    if scope.postponed and not outcome.failed:
        ask_further_questions(probed, probed.original)
        if probed.original.failed:
            _add(outcome, probed, closely=False)
            outcome.pair = probed if shallow else None
    if shallow and wanted:
        outcome.notes.append(
            f"The probes ran on one block of each kind: {', '.join(shallow.kept[:6])}. The other "
            f"{len(shallow.skipped)} have the same code and settings as one of those."
        )
    return probed


def _open_logic(pair: Pair, outcome: Outcome) -> bool:
    if reason := pair.original.evidence.why_logic_is_open:
        outcome.leave_out("logic below rounding", reason)
    return reason is not None


def _report_scope(pair: Pair, outcome: Outcome, scope: Scope) -> None:
    outcome.modules = scope.compared
    if names := list(dict.fromkeys(map(layer_pattern, scope.compensated))):
        outcome.notes.append(
            f"{', '.join(names[:3])} gave other results than the reference's, which the modules "
            "around them made up for."
        )
    if pair.reference.placement.weights_on_host:
        reason = "the weights do not fit on the device, so each was sent there when it was read"
        outcome.leave_out("a run without hooks", reason)
    if pair.plan.scope == "modules" and not scope.failed:
        outcome.leave_out("the whole model", "the scope is modules")
        if scope.compared:
            outcome.find("scope", Verdict.PASS, "each module that both sides have agrees")
        else:
            message = (
                "the scope is modules, and the two sides have none in common; set scope to auto"
            )
            outcome.find("scope", Verdict.INCONCLUSIVE, message)


def with_possible_gradients(pair: Pair, outcome: Outcome) -> Pair:
    """`pair` without gradients, if a side raises with them. Unless it merely has no backward, that
    is the case's error, but the forward pass is still checked: a fault there says more."""
    lacking = "candidate" if pair.reference.abilities.gradients else "reference"
    backward, reason = "backward" in pair.plan.checks, f"the {lacking} has no backward pass"
    if pair.plan.grad:
        try:
            start = time.monotonic()
            pair.original.reference.result(True)
            pair.original.candidate.result(True)
            pair.candidate.progress.expect(_AFTER_FIRST_PASSES * (time.monotonic() - start))
            if not (backward and _is_for_inference(pair)):
                return pair
        except SideError as error:
            lacks_one = _NO_BACKWARD.search(f"{type(error.cause).__name__} {error.cause}")
            if backward and (pair.plan.checks_named or not lacks_one):
                outcome.error = error
            reason = f"the {error.side} cannot run with gradients ({describe(error)})"
        pair = replace(pair, plan=replace(pair.plan, grad=False))
    if backward:
        outcome.notes.append(f"Gradients went unchecked: {reason}.")
        trained = [name for name, t in pair.reference.weights.items() if t.requires_grad]
        outcome.gaps += [Gap(what=name, why=reason, tensor=True) for name in trained]
        outcome.leave_out("gradients", reason, tensor=not trained)
    return pair


def _is_for_inference(pair: Pair) -> bool:
    """Whether the candidate gives no gradient at all, and nothing says that it should."""
    expected, found = pair.original.reference.result(True), pair.original.candidate.result(True)
    tracked = [
        n for n, t in found.outputs.items() if t.is_floating_point() and n not in found.detached
    ]
    marked = any(tensor.requires_grad for tensor in pair.example.tensors().values())
    wanted = marked or pair.plan.checks_named or pair.candidate.train
    if wanted or not expected.gradients or not pair.candidate.abilities.parts:
        return False
    # Rounding a layer's input stops the gradient there, though the bias after it still gets one.
    quantised = pair.original.evidence.quantised
    if any(name.rpartition(".")[2] == "input" for name in quantised):
        return any(k not in found.gradients and k.name not in quantised for k in expected.gradients)
    return not (tracked or found.gradients) and not pair.candidate.call(
        _builds_a_graph, pair.example
    )


def _builds_a_graph(side: Runner, example: Example) -> bool:
    """Whether a layer with trainable weights prepares for backward, before the graph is cut."""
    saved: list[None] = []
    if any(tensor.requires_grad for tensor in side.instance().tensors.values()):
        with saved_tensors_hooks(lambda _: saved.append(None), lambda _: torch.empty(0)):
            side.run(Request(example=replace(example, data=()), grad=True))
    return bool(saved)


def starts_from_other_weights(pair: Pair, outcome: Outcome, module: str = "") -> bool:
    """With the name of a `module`, only its weights count."""
    differing = pair.candidate.weight_map.differing
    names = [name for name in differing if not module or name.startswith(f"{module}.")]
    names = [name for name in names if name not in pair.original.evidence.quantised]
    if pair.candidate.abilities.rebuilds or pair.rule.budget or not names:
        return False
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
    outcome.find(
        "weights",
        Verdict.INCONCLUSIVE,
        f"the two sides start from different weights ({listed}), so their results say nothing "
        "of the implementation; load the reference's state_dict into the candidate or, if they are "
        "quantised, say so, as in `contract: {quantizes: {'*weight': {format: int8}}}`",
    )
    return True


def find_untied(pair: Pair, outcome: Outcome) -> None:
    for first, second in pair.candidate.weight_map.untied:
        message = f"{first} and {second} are tied in the reference and separate in the candidate"
        outcome.find("weights", Verdict.FAIL, f"{message}, so training would make them differ")


def _check_side_effects(pair: Pair, outcome: Outcome) -> None:
    outcome.findings += shared_memory(pair.original)
    if pair.original.candidate.backward:
        find_untied(pair, outcome)


def _list_constant_inputs(pair: Pair, outcome: Outcome) -> None:
    if not pair.original.candidate.backward:
        return
    compared = {row.name for row in pair.original.rows} | set(pair.example.data)
    for name, tensor in distinct(pair.example.tensors()).items():
        if name not in compared and tensor.is_floating_point() and not is_mask(name, tensor):
            why = "it looks like a constant; set requires_grad to compare it"
            outcome.leave_out(name, why, tensor=True)
            outcome.notes.append(f"The gradient of {name} went unchecked: {why}.")


def _notes(pair: Pair) -> Iterator[str]:
    """What the original run shows besides its verdict."""
    original, rows = pair.original, pair.original.rows
    if (
        pair.rule.is_automatic
        and original.reference.oracle_refusal
        and not original.evidence.why_logic_is_open
    ):
        yield f"Logic was judged in float32 only: {original.evidence.logic_refusal}."
    expected, found = (
        runs.result(False).outputs for runs in (original.reference, original.candidate)
    )
    for name, tensor in expected.items():
        if name in found and (other := found[name].dtype) != tensor.dtype:
            yield f"{name} is {dtype_name(other)}, and {dtype_name(tensor.dtype)} in the reference."
    if extra := [name for name in found if name not in expected]:
        yield f"Only the candidate returns {', '.join(extra[:8])}."
    if padded := [row.name for row in rows if row.left_out and row.name in pair.example.real]:
        yield f"Padding is left out of {', '.join(padded[:4])} and its upstream gradient."
    if any(row.verdict == Verdict.PASS and row.message for row in rows):
        yield (
            "The reference overflows to NaN or infinity where the oracle and the candidate are "
            "finite: the reference is the side at fault, and the candidate is judged by the oracle."
        )
    if any(is_gradient(row.kind) and row.question == "structure" for row in rows):
        yield (
            "A gradient is missing if the candidate ignores or detaches that tensor. "
            "If it is meant for inference only, set checks to [forward]."
        )
    left_out = {gap.what for gap in original.gaps if not gap.cleared_by}
    if left_out & pair.reference.weights.keys() and pair.rule.is_automatic:
        yield (
            "Some of the candidate's weights are derived from the reference's, or could not be "
            "paired with them, so their gradients went unchecked. `weights` can state a pairing."
        )
    if pair.condense > 1 and original.candidate.backward:
        yield (
            f"In the whole model, each matrix's gradient was compared in sums of {pair.condense} "
            "rows, so its shape here is not the weight's."
        )
    if unused := pair.rule.unused_patterns(rows):
        yield f"The tolerance for {', '.join(map(repr, unused))} applied to no tensor."
