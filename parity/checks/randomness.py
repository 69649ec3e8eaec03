"""Dropout: reported if it is on in eval mode, and checked as far as it can be in train mode.

Two sound implementations draw different masks, so their outputs cannot be compared. Their
distributions can, and each must use one mask in forward and backward.
"""

import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import identical, measure
from parity.judge.statistics import ratio as error_ratio
from parity.probes.behaviour import outputs_of
from parity.report.base import Verdict
from parity.runners.devices import generator, seed_generators
from parity.runners.example import Example, real_part
from parity.runners.inputs import upstream_gradient
from parity.runners.request import Request, call_once
from parity.runners.runner import Runner
from parity.runners.torch.internals import DispatchMode, argument_names

# Six standard errors: with 48 or more draws, two equal distributions stray so far once in 10**7.
_SIGMAS, _FEWEST_DRAWS, _MOST_DRAWS, _SECONDS = 6.0, 48, 400, 5.0
# A central difference in float64 is good to about 1e-8, and one ReLU that it steps across to 1e-4.
_STEP, _DERIVATIVE_LIMIT = 1e-7, 1e-3


class DropoutWatcher(DispatchMode):
    """Records the rate of each dropout, or NaN for one that is made by hand from uniform draws."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: list[float] = []
        self._uniform: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        named = dict(zip(argument_names(func), args, strict=False))
        named |= kwargs or {}
        name = func.overloadpacket.__name__.rstrip("_")
        if name == "bernoulli":
            self.rates.append(1 - named["p"] if isinstance(named.get("p"), float) else math.nan)
        elif name == "native_dropout" or named.get("dropout_p"):
            self.rates.append(named.get("dropout_p") or named["p"])
        elif name in ("rand", "rand_like", "uniform"):
            self._uniform.append(result)
        elif name in ("gt", "ge", "lt", "le") and self._uniform:
            self.rates += [math.nan for t in self._uniform if t.data_ptr() == args[0].data_ptr()]
        return result


def _dropout(pair: Pair, runs: Runs) -> list[float] | None:
    """None if the side's outputs do not depend on the seed; else the rates of its dropouts."""
    first = runs.result(False)
    if not first.drew_random:
        return None
    second = outputs_of(runs.runner, pair.example, pair.seed + 1)
    if all(name in second and identical(t, second[name]) for name, t in first.outputs.items()):
        return None
    watcher = DropoutWatcher()
    with watcher.active():
        outputs_of(runs.runner, pair.example)
    return watcher.rates


def _described(rates: list[float]) -> str:
    known = sorted({f"{rate:.3g}" for rate in rates if not math.isnan(rate)})
    return f" (rate {', '.join(known)})" if known else ""


def without_randomness(pair: Pair, outcome: Outcome) -> tuple[Pair, bool]:
    """Check any dropout. Returns the pair with it off, and whether values can now be compared."""
    reference, candidate = (
        _dropout(pair, pair.original.reference),
        _dropout(pair, pair.original.candidate),
    )
    if reference is None and not candidate:
        return pair, True
    if pair.reference.train and (reference or candidate):
        _check_dropout(pair, outcome, reference or [], candidate or [])
        note = "Dropout is active, so values were compared in eval mode, with dropout off."
        outcome.notes.append(note)
        sides = [replace(side, train=False) for side in (pair.reference, pair.candidate)]
        pair = replace(pair, reference=sides[0], candidate=sides[1])
        return (pair, False) if outcome.failed else without_randomness(pair, outcome)
    if reference or candidate:
        where = (
            "both sides"
            if reference and candidate
            else "the reference"
            if reference
            else "the candidate"
        )
        rates = _described([*(reference or []), *(candidate or [])])
        message = (
            f"dropout is active on {where} even in eval mode{rates}, "
            "so results differ from run to run; pass `training` to it, or set its rate to 0"
        )
        outcome.find("dropout", Verdict.INCONCLUSIVE, message)
    else:
        message = (
            "the reference draws random numbers; draw them outside, and pass them in as inputs"
        )
        outcome.find("randomness", Verdict.INCONCLUSIVE, message)
    return pair, False


def _check_dropout(
    pair: Pair, outcome: Outcome, reference: list[float], candidate: list[float]
) -> None:
    def either_way(rates: list[float]) -> set[float]:
        # A mask may be drawn with the chance of keeping, or of dropping.
        return {round(min(rate, 1 - rate), 6) for rate in rates}

    visible = reference and candidate and not any(map(math.isnan, (*reference, *candidate)))
    if (
        visible
        and len(reference) == len(candidate)
        and either_way(reference) != either_way(candidate)
    ):
        message = (
            f"its dropout{_described(candidate)} is not the reference's{_described(reference)}"
        )
        outcome.find("dropout", Verdict.FAIL, message)
        return
    _compare_distributions(pair, outcome)
    if "backward" in pair.plan.checks and pair.plan.grad and not outcome.failed:
        _check_mask_reuse(pair, outcome)


def _flat_outputs(pair: Pair, side: Runner, seed: int) -> Tensor:
    parts = []
    for name, tensor in outputs_of(side, pair.example, seed).items():
        if tensor.is_floating_point():
            real = real_part(pair.example, name, tensor)
            parts.append((tensor.flatten() if real is None else tensor[real]).cpu().double())
    return torch.cat(parts).nan_to_num(0, 0, 0)


def _compare_distributions(pair: Pair, outcome: Outcome) -> None:
    """Each draw is split into a multiple of the mean output, whose size shows the scaling, and a
    remainder, whose size shows the rate."""
    mean = sum(_flat_outputs(pair, pair.reference, pair.seed + 1 + n) for n in range(16)) / 16
    assert isinstance(mean, Tensor)
    draws: list[list[list[float]]] = []
    deadline = time.monotonic() + _SECONDS
    while len(draws) < _FEWEST_DRAWS or (len(draws) < _MOST_DRAWS and time.monotonic() < deadline):
        draws.append([])
        for offset, side in enumerate((pair.reference, pair.candidate)):
            values = _flat_outputs(pair, side, pair.seed + 100 + 2 * len(draws) + offset)
            if values.shape != mean.shape:
                return  # The comparison of values will say which output differs in shape.
            along = float(values @ mean / (mean @ mean))
            rest = float((values - along * mean).square().sum() / (mean @ mean)) / (along**2 or 1)
            draws[-1].append([along, rest])
    table = torch.tensor(draws, dtype=torch.float64)
    centre, error = table.mean(0), (table.var(0).sum(0) / len(draws)).sqrt()
    allowed = _SIGMAS * error + 4 * rounding_unit(pair.dtype) * centre[0].abs()
    scaling, rate = ((centre[1] - centre[0]).abs() / allowed).nan_to_num(0).tolist()
    factors = (centre[1] / centre[0]).tolist()
    if rate > 1:
        message = f"its dropout rate differs: its outputs vary {factors[1]:.3g} times as much"
    elif scaling > 1:
        message = f"its dropout scaling differs: its mean output is {factors[0]:.3g} times as large"
    else:
        message = f"dropout's rate and scaling agree with the reference's over {len(draws)} draws"
    ratio = max(rate, scaling)
    outcome.find("dropout", Verdict.FAIL if ratio > 1 else Verdict.PASS, message, ratio)


def _check_mask_reuse(pair: Pair, outcome: Outcome) -> None:
    """Under one seed the forward pass is a plain function, whose derivative backward must give."""
    try:
        ratio = _derivative_error(pair) / _DERIVATIVE_LIMIT
    except SideError:
        ratio = _redraw_error(pair)
    if math.isnan(ratio):
        outcome.notes.append(
            "Whether backward uses forward's dropout mask went unchecked: no seed fixes it."
        )
    elif ratio > 1:
        outcome.find(
            "dropout", Verdict.FAIL, "its backward does not use forward's dropout mask", ratio
        )
    else:
        outcome.find("dropout", Verdict.PASS, "backward uses forward's dropout mask", ratio)


def _redraw_error(pair: Pair) -> float:
    """Without float64: reseeding between forward and backward must not change the gradients."""

    def reseeding(module: torch.nn.Module, ready: Example) -> Any:
        outputs = call_once(module, ready)
        seed_generators(pair.seed + 1, pair.candidate.device)
        return outputs

    first, second = (
        pair.candidate.run(Request(example=pair.example, grad=True, backward=True, call=call))
        for call in (call_once, reseeding)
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
    return error_ratio(max((each.between.rms for each in moved), default=0.0), allowed)


def _derivative_error(pair: Pair) -> float:
    request = Request(example=pair.example, dtype=torch.float64, grad=True)
    base = pair.candidate.run(replace(request, backward=True))
    again = pair.candidate.run(request).outputs
    if base.narrow_dtypes or not all(identical(t, again[name]) for name, t in base.outputs.items()):
        return math.nan
    gradients = base.gradients
    worst = 0.0
    for draw in range(3):
        directions = {
            key: torch.randn(t.shape, generator=generator(pair.seed, draw, key)).to(t)
            for key, t in gradients.items()
        }
        claimed = sum(float((gradients[key] * step).sum()) for key, step in directions.items())
        slope = (_along(pair, directions, _STEP) - _along(pair, directions, -_STEP)) / (2 * _STEP)
        scale = math.sqrt(sum(float(t.square().sum()) for t in gradients.values()))
        worst = max(worst, abs(claimed - slope) / scale if scale else 0.0)
    return worst


def _along(pair: Pair, directions: dict[Any, Tensor], step: float) -> float:
    """The quantity whose gradient the backward check takes, a `step` along `directions`."""

    def moved(kind: str, name: str, tensor: Tensor) -> Tensor:
        direction = directions.get((kind, name))
        return tensor if direction is None else tensor.detach().to(direction) + step * direction

    weights = {
        name: moved("param_grad", name, tensor)
        for name, tensor in pair.candidate.weights.items()
        if ("param_grad", name) in directions
    }
    example = pair.example.map(lambda name, tensor: moved("input_grad", name, tensor))
    request = Request(example=example, weights=weights, dtype=torch.float64, grad=True)
    outputs = pair.candidate.run(request).outputs
    return sum(
        float(
            (
                t.nan_to_num(0, 0, 0) * upstream_gradient(name, t, example, pair.seed, pair.dtype)
            ).sum()
        )
        for name, t in outputs.items()
        if t.is_floating_point()
    )
