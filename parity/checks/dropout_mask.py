"""Checks that the candidate's backward pass uses the dropout mask of its forward pass.

Under one seed the forward pass is a plain function, whose derivative backward must give.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.dither import has_float_data, shared_parameters
from parity.comparison.pair import Pair
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import identical, measure, ratio, size_of
from parity.judge.thresholds import (
    MASK_FLOAT64_LIMIT,
    MASK_FLOAT64_STEP,
    MASK_LEAST_LIMIT,
    MASK_LEAST_STEP,
    MASK_STEP_UNITS,
)
from parity.report.base import Verdict
from parity.sides.devices import seed_generators
from parity.sides.example import Example
from parity.sides.inputs import upstream_gradient
from parity.sides.request import Request, call_once
from parity.sides.result import Key
from parity.sides.runner import Runner

_DRAWS = 3


def check_mask_reuse(pair: Pair, outcome: Outcome) -> None:
    if math.isnan(excess := _redraw_error(pair)):
        outcome.leave_out("backward's dropout mask", "no seed fixes the candidate's mask")
        return
    # The real candidate comes first. A float64 run may be other code, and can only add a failure.
    step = max(MASK_STEP_UNITS * rounding_unit(pair.dtype), MASK_LEAST_STEP)
    expected, found = (
        [_derivative_error(pair, side, None, step, draw) for draw in range(_DRAWS)]
        for side in (pair.reference, pair.candidate)
    )
    excess = max(excess, min(found) / (4 * max(expected) + MASK_LEAST_LIMIT))
    with suppress(SideError):
        # A kernel that rounds inside gives an error that changes with the step.
        steps = (MASK_FLOAT64_STEP, 3 * MASK_FLOAT64_STEP)
        errors = [_derivative_error(pair, pair.candidate, torch.float64, each, 0) for each in steps]
        if math.isclose(*errors, rel_tol=1e-3) and not math.isclose(errors[0], 1):
            excess = max(excess, errors[0] / MASK_FLOAT64_LIMIT)
    if excess > 1:
        outcome.find(
            "dropout", Verdict.FAIL, "its backward does not use forward's dropout mask", excess
        )
    else:
        outcome.find("dropout", Verdict.PASS, "backward uses forward's dropout mask", excess)


def _redraw_error(pair: Pair) -> float:
    """Reseeding between forward and backward must not change the gradients."""
    seed, device = pair.seed + 1, pair.candidate.device

    def reseeding(module: torch.nn.Module, ready: Example) -> Any:
        outputs = call_once(module, ready)
        seed_generators(seed, device)
        return outputs

    calls = (call_once, reseeding if pair.candidate.abilities.calls else call_once)
    first, second = (
        pair.candidate.run(Request(example=pair.example, grad=True, backward=True, call=call))
        for call in calls
    )
    if not all(identical(t, second.outputs[name]) for name, t in first.outputs.items()):
        return math.nan
    moved = [
        measure(tensor, other)
        for key, tensor in first.gradients.items()
        if (other := second.tensors[key]) is not None
    ]
    # Atomic additions on a GPU change the last bits from run to run.
    allowed = 8 * rounding_unit(pair.dtype) * max((each.size.rms for each in moved), default=0.0)
    return ratio(max((each.between.rms for each in moved), default=0.0), allowed)


def _derivative_error(
    pair: Pair, side: Runner, dtype: torch.dtype | None, step: float, draw: int
) -> float:
    """How far, relatively, a step along the side's gradient falls short of what that promises."""
    example = pair.example
    request = Request(example=example, dtype=dtype, grad=True, seed=pair.seed + draw)
    gradients = side.run(replace(request, backward=True)).gradients
    if has_float_data(example):
        kind, values = "input_grad", example.tensors()
    else:
        kind, values = "param_grad", shared_parameters(pair.reference, pair.candidate)
    values = {
        name: t.detach().to(dtype) for name, t in values.items() if Key(kind, name) in gradients
    }
    promised = change = 0.0
    for sign in (1, -1):
        moved = {}
        for name, tensor in values.items():
            gradient = gradients[Key(kind, name)].to(tensor.device)
            # Signs, so that every element moves by enough to survive its rounding.
            moved[name] = tensor + gradient.sign().to(tensor) * (sign * step * size_of(tensor))
            promised += sign * _product(
                gradient, moved[name].cpu().double() - tensor.cpu().double()
            )
        inputs = example.map(partial(_replaced, moved)) if kind == "input_grad" else example
        weights = moved if kind == "param_grad" else {}
        for name, output in side.run(
            replace(request, example=inputs, weights=weights)
        ).outputs.items():
            if output.is_floating_point():
                change += sign * _product(
                    output, upstream_gradient(name, output, example, pair.seed, pair.dtype)
                )
    return abs(change / promised - 1) if promised else 0.0


def _replaced(moved: dict[str, Tensor], name: str, tensor: Tensor) -> Tensor:
    return moved.get(name, tensor)


def _product(first: Tensor, second: Tensor) -> float:
    return float((first.cpu().double().nan_to_num(0, 0, 0) * second.cpu().double()).sum())
