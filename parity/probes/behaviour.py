"""Probes of what a candidate does from one call to the next. They need no float64 run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable
from parity.judge.rule import Rule
from parity.judge.special import ordinary
from parity.judge.statistics import Distance, identical, measure, ratio
from parity.judge.thresholds import BEYOND_NOISE, OWN_NOISE_SHARE
from parity.probes.values import other_values
from parity.report.base import Verdict
from parity.report.schema import Finding
from parity.sides.example import Example, real_part
from parity.sides.inputs import private_inputs
from parity.sides.request import Request, call_once
from parity.sides.result import Key
from parity.sides.runner import Runner
from parity.sides.spread import is_unchanged


def movement(
    pair: Pair,
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    where: Mapping[str, Tensor] | None = None,
) -> tuple[float, str]:
    """How far outputs moved within `where`, in multiples of the limit; and which moved most."""
    worst = (0.0, "")
    for name, first in before.items():
        second = after.get(name)
        if second is None or not first.is_floating_point() or (where and name not in where):
            continue
        if first.shape != second.shape or identical(first, second):
            continue
        reference = pair.original.reference.result(False).tensors.get(Key("output", name))
        oracle = pair.original.reference.oracle(False).tensors.get(Key("output", name))
        if reference is None or oracle is None or reference.shape != first.shape:
            continue
        reference, oracle, first, second = (t.cpu() for t in (reference, oracle, first, second))
        keep = ordinary(reference, oracle, real_part(pair.example, name, reference))
        measured = measure(oracle, reference, keep=keep)
        keep = first.isfinite() if keep is None else keep & first.isfinite()
        keep &= where[name].cpu() if where else True
        moved = measure(first, second, keep=keep).between.largest
        limit = Rule.precision_limit(measured.size, measured.between, pair.dtype)
        if moved > limit.largest and moved < BEYOND_NOISE * limit.largest:
            noise = pair.original.reference.whole_noise(False).errors.get(
                Key("output", name), Distance()
            )
            limit = Rule.precision_limit(
                measured.size, measured.between | noise * OWN_NOISE_SHARE, pair.dtype
            )
        worst = max(worst, (ratio(moved, limit.largest), name))
    return worst


def outputs_of(runner: Runner, example: Example, seed: int | None = None) -> dict[str, Tensor]:
    return runner.run(Request(example=example, seed=seed)).outputs


def finding(probe: str, excess: float, passed: str, failed: str) -> Finding:
    verdict = Verdict.PASS if excess <= 1 else Verdict.FAIL
    message = passed if excess <= 1 else failed
    return Finding(check=probe, verdict=verdict, message=message, ratio=excess)


def repeat(pair: Pair) -> Iterator[Finding]:
    first = pair.original.candidate.result(False).outputs
    expected = pair.original.reference.result(False).outputs
    if movement(pair, expected, outputs_of(pair.reference, pair.example, pair.seed + 1))[0] > 1:
        raise NotApplicable("the reference itself changes from call to call")
    excess, name = max(
        movement(pair, first, outputs_of(pair.candidate, pair.example, pair.seed + n))
        for n in (1, 2)
    )
    yield finding(
        "repeat",
        excess,
        "two more calls" + (", equal within rounding" if excess else ", equal to the bit"),
        f"it is not repeatable: the same call gives another {name}",
    )


def stale(pair: Pair) -> Iterator[Finding]:
    """A cache keyed on a tensor's identity, address or shape returns the previous call's result."""
    other = other_values(pair.example, pair.seed)
    before = pair.original.reference.result(False).outputs
    changed = outputs_of(pair.reference, other)
    if movement(pair, before, changed)[0] <= 2:
        raise NotApplicable("other inputs hardly change the reference's outputs")

    def twice(module: nn.Module, ready: Example) -> Any:
        module(*ready.args, **ready.kwargs)
        values = private_inputs(other)[0].tensors().values()
        for tensor, new in zip(ready.tensors().values(), values, strict=True):
            if tensor.is_contiguous():
                tensor.copy_(new)
        return call_once(module, ready)

    dense = pair.example.map(lambda _, t: t.contiguous() if t.layout == torch.strided else t)
    first = pair.original.candidate.result(False).outputs
    second = pair.candidate.run(Request(example=dense, call=twice)).outputs
    same = [
        n for n, t in first.items() if is_unchanged(pair.candidate, pair.example, {n: t}, second)
    ]
    stuck = [n for n in same if n in before and movement(pair, {n: before[n]}, changed)[0] > 2]
    yield finding(
        "stale-result",
        float("inf") if stuck else 0.0,
        "new values in the same tensors",
        f"it returns a constant or stale result: {', '.join(stuck[:3])} stays the same when the "
        "inputs change",
    )
