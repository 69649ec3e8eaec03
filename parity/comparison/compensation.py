"""Tells a module's fault from work that was moved across its boundary.

A sound rewrite may move a scale, a bias or a permutation from one module to the next. So the
module's deviation is put into the oracle of each module around it, to predict its effect there. If
the candidate's real error there lacks that effect, something has made up for it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from parity.comparison.dither import has_float_data, parameters
from parity.comparison.errors import (
    ErrorForm,
    dithered_request,
    float_keys,
    run_candidate,
    run_oracle,
)
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.judge.regression import fit
from parity.judge.repeatable import error_of
from parity.judge.statistics import identical
from parity.judge.thresholds import (
    DECISIVE_STANDARD_ERROR,
    IGNORED_DEVIATION,
    MOVED_WORK,
    REPEATING_COSINE,
)
from parity.report.base import Verdict
from parity.sides.devices import generator
from parity.sides.request import ModuleCall
from parity.sides.result import Key, Result
from parity.sides.torch.submodules import run_with_deviation

#: Two estimates of one deviation, with unrelated rounding.
_Deviations = list[dict[Key, Tensor]]


def follow_outwards(
    module: Pair, around: Sequence[tuple[Comparison, ModuleCall]]
) -> Literal["fault", "compensated", "unknown"]:
    """`module` has failed alone. `around` is each comparison that holds it, innermost first, with
    the call in it that leads to `module`."""
    failed = [row for row in module.original.rows if row.verdict == Verdict.FAIL]
    kind = next((k for k in ("output", "input_grad") if any(row.kind == k for row in failed)), None)
    if kind is None:
        return "fault"  # The gradient of its own weights passes through no other module.
    grad = module.plan.grad and not all(row.no_grad for row in failed)
    deviations, seen = _deviations(module, kind, grad), False
    repeats = _cosine(deviations) > REPEATING_COSINE
    gross = max(row.relative for row in failed if row.kind == kind) > MOVED_WORK
    for comparison, call in around:
        oracle, candidate = comparison.reference.oracle(grad), comparison.candidate.result(grad)
        results = [_deviated(comparison, call, each, grad, kind != "output") for each in deviations]
        keys = [
            k
            for k in float_keys(oracle, candidate, *results)
            if k.is_gradient == (kind != "output")
        ]
        if not keys:
            break
        forms = {key: ErrorForm(comparison, key, grad) for key in keys}
        observed, *effects = (
            {key: form.error(result[key], oracle[key]) for key, form in forms.items()}
            for result in (candidate, *results)
        )
        if _norm(observed) < _norm(effects[0]) / 2 or not _norm(effects[0]):
            return "compensated"
        if repeats and _cosine(effects) < REPEATING_COSINE / 4:
            return "compensated"  # Only its rounding is left, as of a shift before a softmax.
        if gross:
            scrambled = {key: _with_random_signs(each) for key, each in deviations[0].items()}
            other = _deviated(comparison, call, scrambled, grad, kind != "output")
            of_any = {key: form.error(other[key], oracle[key]) for key, form in forms.items()}
            if _norm(effects[0]) < IGNORED_DEVIATION * _norm(of_any):
                return "compensated"
        reference = comparison.reference.result(grad)
        if all(identical(reference[key], candidate[key]) for key in keys):
            break  # The error here is all rounding, which may have taken so small an effect away.
        found = fit((observed[key], effects[0][key], effects[1][key]) for key in keys)
        if found.standard_error < DECISIVE_STANDARD_ERROR:
            if abs(found.slope) < 0.5:
                return "compensated"
            seen = True
        deviations = [_differences(result, oracle, kind) for result in results]
    return "unknown" if gross and repeats and not seen else "fault"


def _deviations(module: Pair, kind: str, grad: bool) -> _Deviations:
    """On moved inputs, so that their rounding is not that of the runs that they are fitted to."""
    comparison, found = module.original, []
    weights = (
        {} if has_float_data(module.example) else parameters(module.reference, module.changeable)
    )
    for draw in (1, 2):
        request = dithered_request(comparison, grad, draw, weights)
        found.append(
            _differences(run_candidate(comparison, request), run_oracle(comparison, request), kind)
        )
    return found


def _differences(result: Result, oracle: Result, kind: str) -> dict[Key, Tensor]:
    keys = (key for key in float_keys(oracle, result) if key.kind == kind)
    return {key: error_of(result[key], oracle[key], None, None) for key in keys}


def _deviated(
    comparison: Comparison,
    call: ModuleCall,
    deviation: Mapping[Key, Tensor],
    grad: bool,
    backward: bool,
) -> Result:
    runs = comparison.reference
    instance = runs.runner.instance(runs.oracle_dtype, comparison.trial.weights, streamed=True)
    return run_with_deviation(
        instance, replace(runs.request(grad), backward=backward), call, deviation
    )


def _with_random_signs(tensor: Tensor) -> Tensor:
    signs = torch.randint(2, tensor.shape, generator=generator(0, "deviation"), device="cpu")
    return tensor * (2 * signs - 1).to(tensor)


def _norm(errors: Mapping[Key, Tensor]) -> float:
    return math.hypot(*(float(error.double().norm()) for error in errors.values()))


def _cosine(pair: _Deviations) -> float:
    product = sum(float((error.double() * pair[1][key]).sum()) for key, error in pair[0].items())
    return product / (_norm(pair[0]) * _norm(pair[1]) or 1)
