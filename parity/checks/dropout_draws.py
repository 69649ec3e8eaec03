"""Compares two sides that draw different dropout masks: their outputs' distribution over many
draws, and what they make of their running statistics."""

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import identical
from parity.judge.thresholds import DROPOUT_SIGMAS, FEWEST_DROPOUT_DRAWS, MOST_DROPOUT_DRAWS
from parity.report.base import Verdict
from parity.sides.example import real_part
from parity.sides.request import Request
from parity.sides.result import Key, Result

# Weights times outputs' rows, over all draws: a few seconds on a CPU.
_WORK = 2**32
_MEAN_DRAWS = 16
_OUTPUTS = Key("output", "")


def compare_distributions(pair: Pair, outcome: Outcome) -> None:
    """Each draw is split into a multiple of the mean, whose size shows the scaling or the momentum,
    and a remainder, whose size shows the rate."""
    first = [_draw(pair, 0, 1 + number) for number in range(_MEAN_DRAWS)]
    fixed = [key for key in first[0] if key != _OUTPUTS and identical(first[0][key], first[1][key])]
    _compare_fixed_statistics(pair, outcome, fixed)
    means = {
        key: torch.stack([draw[key] for draw in first]).mean(0)
        for key in first[0]
        if key not in fixed
    }
    rows = max(
        (
            t.numel() // t.shape[-1]
            for t in pair.original.reference.result(False).outputs.values()
            if t.ndim and t.numel()
        ),
        default=1,
    )
    count = min(
        max(_WORK // max(pair.reference.weight_count * rows, 1), FEWEST_DROPOUT_DRAWS),
        MOST_DROPOUT_DRAWS,
    )
    tables: dict[Key, list[list[list[float]]]] = {key: [] for key in means}
    for number in range(count):
        draws = [_draw(pair, side, 100 + 2 * number + side) for side in (0, 1)]
        for key, mean in means.items():
            # The comparison of values will say if a tensor is missing, or differs in shape.
            if all(key in draw and draw[key].shape == mean.shape for draw in draws):
                tables[key].append([_split(draw[key], mean) for draw in draws])
    for key, table in tables.items():
        if len(table) == count:
            _judge(pair, outcome, key, torch.tensor(table, dtype=torch.float64), means[key])


def _draw(pair: Pair, side: int, number: int) -> dict[Key, Tensor]:
    """All of the outputs as one vector, and the change of each running statistic."""
    runner = (pair.reference, pair.candidate)[side]
    result: Result = runner.run(Request(example=pair.example, seed=pair.seed + number))
    parts = []
    for name, tensor in result.outputs.items():
        if tensor.is_floating_point():
            real = real_part(pair.example, name, tensor)
            parts.append((tensor.flatten() if real is None else tensor[real]).cpu().double())
    changes = {
        key: tensor.cpu().double().flatten() - _start(pair, key)
        for key, tensor in result.tensors.items()
        if key.kind == "buffer" and tensor is not None
    }
    return {_OUTPUTS: torch.cat(parts).nan_to_num(0, 0, 0), **changes}


def _start(pair: Pair, key: Key) -> Tensor:
    return pair.reference.weights[key.name].detach().cpu().double().flatten()


def _compare_fixed_statistics(pair: Pair, outcome: Outcome, keys: list[Key]) -> None:
    """Those that lie before any dropout are the same in every draw, and are judged as usual."""
    for key in keys:
        if pair.original.candidate.result(False).tensors.get(key) is None:
            outcome.leave_out(
                key.name, "no tensor of the candidate's is known to stand for it", tensor=True
            )
        elif row := pair.original.judge(pair.original.sample(key, False), False):
            outcome.rows.append(row)


def _split(values: Tensor, mean: Tensor) -> list[float]:
    along = float(values @ mean / (mean @ mean))
    return [along, float((values - along * mean).square().sum() / (mean @ mean)) / (along**2 or 1)]


def _judge(pair: Pair, outcome: Outcome, key: Key, table: Tensor, mean: Tensor) -> None:
    """`table` is by draw, side, and then the two parts of `_split`."""
    centre, error = table.mean(0), (table.var(0).sum(0) / len(table)).sqrt()
    # A statistic's change is rounded with the statistic, which may be far larger.
    start = 0.0 if key == _OUTPUTS else float(_start(pair, key).norm() / mean.norm())
    allowed = DROPOUT_SIGMAS * error + 4 * rounding_unit(pair.dtype) * (centre[0].abs() + start)
    scaling, rate = ((centre[1] - centre[0]).abs() / allowed).nan_to_num(0).tolist()
    factors = (centre[1] / centre[0]).tolist()
    if key != _OUTPUTS:
        if scaling > 1:
            message = (
                f"in train mode it moves {key.name} {factors[0]:.3g} times as far as the reference"
            )
            outcome.find("statistics", Verdict.FAIL, message, scaling)
        return
    if rate > 1:
        message = f"its dropout rate differs: its outputs vary {factors[1]:.3g} times as much"
    elif scaling > 1:
        message = f"its dropout scaling differs: its mean output is {factors[0]:.3g} times as large"
    else:
        message = f"dropout's rate and scaling agree with the reference's over {len(table)} draws"
    ratio = max(rate, scaling)
    outcome.find("dropout", Verdict.FAIL if ratio > 1 else Verdict.PASS, message, ratio)
