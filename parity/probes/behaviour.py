"""Probes of what a candidate does from one call to the next. They need no float64 run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable
from parity.judge import limits
from parity.judge.special import ordinary
from parity.judge.statistics import measure, ratio
from parity.probes.values import other_values
from parity.report.base import Verdict
from parity.report.schema import Finding
from parity.runners.example import Example
from parity.runners.torch.instance import Key, identical, real_part


def movement(
    pair: Pair,
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    where: Mapping[str, Tensor] | None = None,
) -> tuple[float, str]:
    """How far outputs moved, within `where`, over what rounding allows; and which moved most."""
    worst = (0.0, "")
    for name, first in before.items():
        second = after.get(name)
        if second is None or not first.is_floating_point() or (where and name not in where):
            continue
        if first.shape != second.shape or identical(first, second):
            continue
        reference = pair.given.reference.results(False).tensors.get(Key("output", name))
        oracle = pair.given.reference.oracle(False).tensors.get(Key("output", name))
        if reference is None or oracle is None or reference.shape != first.shape:
            continue
        reference, oracle, first, second = (t.cpu() for t in (reference, oracle, first, second))
        keep = ordinary(reference, oracle, real_part(pair.example, name, reference))
        own = measure(oracle, reference, keep=keep)
        noise = own.between.largest + own.size.largest * limits.rounding_unit(pair.dtype)
        multiple = limits.precision(first.device, pair.dtype, gradient=False).largest
        multiple *= limits.slack(pair.given.reference.widest_spread)
        keep = first.isfinite() if keep is None else keep & first.isfinite()
        keep &= where[name].cpu() if where else True
        moved = measure(first, second, keep=keep).between.largest
        worst = max(worst, (ratio(moved, multiple * noise), name))
    return worst


def finding(probe: str, excess: float, passed: str, failed: str) -> Finding:
    verdict = Verdict.PASS if excess <= 1 else Verdict.FAIL
    message = passed if excess <= 1 else failed
    return Finding(check=probe, verdict=verdict, message=message, ratio=excess)


def repeat(pair: Pair) -> Iterator[Finding]:
    first = pair.given.candidate.results(False).outputs
    ours = pair.given.reference.results(False).outputs
    if movement(pair, ours, pair.reference.given.run(pair.example, seed=pair.seed + 1).outputs)[0]:
        raise NotApplicable("the reference itself changes from call to call")
    excess, name = max(
        movement(pair, first, pair.candidate.given.run(pair.example, seed=pair.seed + n).outputs)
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
    other = other_values(pair)
    before = pair.given.reference.results(False).outputs
    if movement(pair, before, pair.reference.given.run(other).outputs)[0] <= 2:
        raise NotApplicable("other inputs hardly change the reference's outputs")

    def twice(module: nn.Module, ready: Example) -> Any:
        module(*ready.args, **ready.kwargs)
        for tensor, new in zip(ready.tensors().values(), other.tensors().values(), strict=True):
            if tensor.is_contiguous():
                tensor.copy_(new)
        return ready.select(module(*ready.args, **ready.kwargs))

    dense = pair.example.map(lambda _, t: t.contiguous() if t.layout == torch.strided else t)
    first = pair.given.candidate.results(False).outputs
    second = pair.candidate.given.run(dense, call=twice).outputs
    same = [name for name, t in first.items() if name in second and identical(t, second[name])]
    changed = pair.reference.given.run(other).outputs
    stuck = [n for n in same if n in before and movement(pair, {n: before[n]}, changed)[0] > 2]
    yield finding(
        "stale-result",
        float("inf") if stuck else 0.0,
        "new values in the same tensors",
        f"it returns a stale result: {', '.join(stuck[:3])} stays the same when the inputs change",
    )
