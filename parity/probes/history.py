"""The probe of state: what other calls, before a call or after it, do to its result."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable
from parity.core.errors import SideError
from parity.probes.behaviour import finding, movement, outputs_of
from parity.probes.integers import other_inputs
from parity.probes.routines import disturbance, routines, trained_weights, trains_weights
from parity.probes.sizes.cost import calls_as_given
from parity.report.schema import Finding
from parity.sides.example import Example
from parity.sides.request import Request, call_once
from parity.sides.runner import Runner

DEPENDS = "it depends on earlier calls"
# Calls are added until the case has made this many passes, which keeps a default job's cost.
_PASSES = 120
# But only so many Python calls in all, which take an interpreted kernel a tenth of a second.
_PYTHON_CALLS = 2**17
# With `effort: thorough`: past counters and ring buffers of 1,000 and 1,024.
_MANY_CALLS = 1100
# Far past rounding, and too little to overflow.
_STEP = 1.125


def _calls(pair: Pair) -> int:
    if pair.reference.is_large or pair.plan.same_code or pair.plan.effort_of("history") == "quick":
        return 1
    if pair.plan.effort == "thorough":
        return _MANY_CALLS
    stated = pair.candidate.implementation
    if not stated.user_code and (stated.build or "parity.").startswith("parity."):
        return 1  # None of our own implementations counts its calls.
    if (wanted := _PASSES - pair.reference.passes - pair.candidate.passes) <= 1:
        return 1
    return max(1, min(wanted, _PYTHON_CALLS // (pair.once(calls_as_given) or 1)))


def _again(pair: Pair) -> Finding:
    first = pair.original.candidate.result(False).outputs
    excess, name = 0.0, ""
    for _ in range(_calls(pair)):
        excess, name = movement(pair, first, outputs_of(pair.candidate, pair.example))
        if excess > 1:
            expected = pair.original.reference.result(False).outputs
            if movement(pair, expected, outputs_of(pair.reference, pair.example))[0] > 1:
                raise NotApplicable("the reference itself depends on earlier calls")
            break
    calls = pair.candidate.passes
    return finding(
        "history",
        excess,
        f"the first input again, after {calls} calls",
        f"{DEPENDS}: the first input, tried again after {calls} calls, gives another {name}",
    )


def _after_a_step(module: nn.Module, inputs: Example) -> Any:
    """A call with the trained weights changed in place, as an optimiser changes them."""
    weights = trained_weights(module)
    before = [weight.detach().clone() for weight in weights]
    try:
        for weight in weights:
            weight.mul_(_STEP)
        return call_once(module, inputs)
    finally:
        for weight, values in zip(weights, before, strict=True):
            weight.copy_(values)


def _like_new(pair: Pair) -> Finding:
    """Trials with other weights run on new copies, which would hide what a first call cached."""
    trained = trains_weights(pair)
    request = Request(
        example=other_inputs(pair, pair.example, pair.seed),
        call=_after_a_step if trained else call_once,
    )

    def moved(runner: Runner) -> tuple[float, str]:
        used, new = (runner.run(replace(request, fresh=fresh)).outputs for fresh in (False, True))
        return movement(pair, new, used)

    excess, name = moved(pair.candidate)
    if excess > 1 and moved(pair.reference)[0] > 1:
        raise NotApplicable("the reference itself depends on earlier calls")
    changed = "inputs and weights" if trained else "inputs"
    failed = f"it keeps something from its first call: with other {changed}, {name} is stale"
    return finding("history", excess, f"other {changed}, beside a new copy", failed)


def history(pair: Pair) -> Iterator[Finding]:
    yield _again(pair)
    original, candidate = pair.original, pair.candidate
    if not (candidate.abilities.calls and candidate.implementation.user_code):
        return
    if pair.plan.effort_of("history") == "quick":
        return
    if (
        pair.reference.weights
        and candidate.abilities.parts
        and not (pair.costly or pair.reference.is_large)
    ):
        with suppress(SideError):
            yield _like_new(pair)
    for routine in routines(pair):
        with suppress(SideError):  # To refuse a routine aloud is no fault.
            excess, what = disturbance(original.candidate, routine)
            if excess <= 1 or disturbance(original.reference, routine)[0] <= 1:
                yield finding("history", excess, routine.label, what)
