"""The probe of state: what other calls, before a call or after it, do to its result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.comparison.trial import NotApplicable
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import measure, ratio
from parity.probes.behaviour import finding, movement, outputs_of
from parity.probes.values import other_values
from parity.report.schema import Finding
from parity.runners.example import Example
from parity.runners.inputs import private_inputs

DEPENDS = "it depends on earlier calls"
# Calls are added until the case has made this many passes, which keeps a default job's cost.
_PASSES = 120
# With `effort: thorough`: past counters and ring buffers of 1,000 and 1,024.
_MANY_CALLS = 1100
# Two runs of one kernel that adds in a random order differ by a few rounding units. Values from
# another call differ by their whole size.
_ROUNDING_UNITS, _LEAST_SHARE = 32, 1e-3


def _calls(pair: Pair) -> int:
    if pair.reference.is_large or pair.plan.effort_of("history") == "quick":
        return 1
    if pair.plan.effort == "thorough":
        return _MANY_CALLS
    return max(1, _PASSES - pair.reference.passes - pair.candidate.passes)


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
        f"{DEPENDS}: after {calls} of them, the first input gives another {name}",
    )


def disturbance(runs: Runs, other: Example) -> tuple[float, str]:
    """How much a second call, made before the first one's result is used, changes that result."""

    request = runs.request(runs.grad)

    def then_another(module: nn.Module, inputs: Example) -> Any:
        result = request.call(module, inputs)
        request.call(module, private_inputs(other.to(runs.runner.device), grad=runs.grad)[0])
        return result

    alone = runs.result(runs.grad).tensors
    followed = runs.runner.run(replace(request, call=then_another)).tensors
    share, worst = max(_ROUNDING_UNITS * rounding_unit(runs.runner.dtype), _LEAST_SHARE), (0.0, "")
    sizes = [float(t.float().norm()) for k, t in alone.items() if k.is_gradient and t is not None]
    for key, first in alone.items():
        second = followed.get(key)
        if first is None or second is None or not first.is_floating_point() or not first.numel():
            continue
        # A gradient that is zero in exact arithmetic is all rounding.
        negligible = key.is_gradient and float(first.float().norm()) < share * max(sizes)
        if (key.kind == "output" or key.is_gradient) and not negligible:
            measured = measure(first, second, keep=first.isfinite(), locate=False)
            excess = ratio(measured.between.rms, share * measured.size.rms)
            if excess > 1 and key.kind == "output":
                return excess, f"a later call overwrites the {key.name} that it returned"
            what = f"a call between forward and backward changes the gradient of {key.name}"
            worst = max(worst, (excess, what))
    return worst


def history(pair: Pair) -> Iterator[Finding]:
    yield _again(pair)
    original, candidate = pair.original, pair.candidate
    if not (candidate.abilities.function and candidate.implementation.user_code):
        return
    if candidate.contract.overwrites or pair.plan.effort_of("history") == "quick":
        return
    other = other_values(pair.example, pair.seed)
    excess, what = disturbance(original.candidate, other)
    if excess > 1 and disturbance(original.reference, other)[0] > 1:
        raise NotApplicable("the reference itself depends on other calls")
    yield finding("history", excess, "another call before the result is used", what)
