"""Keeps TF32, which cuDNN uses by default, from hiding a fault or passing for one.

Where the process's switches change a float32 job's results, the sides are checked with them off.
One real run, with them on, is then held to TF32's own precision.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.reruns import compared_part
from parity.comparison.reuse import ReferenceReuse
from parity.core.errors import SideError
from parity.judge.statistics import Distance, distance, size_of
from parity.judge.thresholds import MOVED_BY_TF32
from parity.report.base import Verdict
from parity.runners.isolation import narrow_products
from parity.runners.request import Perturbation
from parity.runners.result import Key
from parity.runners.torch.tf32 import UNIT

_ON_CUDNN = re.compile("convolution|rnn|lstm|gru")


def without_tf32(pair: Pair, outcome: Outcome) -> Pair:
    """The pair whose values are to be compared."""
    if pair.dtype != torch.float32 or not pair.rule.is_automatic or not _may_use_tf32(pair):
        return pair
    reference, candidate = (
        replace(side, full_precision=True) for side in (pair.reference, pair.candidate)
    )
    exact = replace(pair, reference=reference, candidate=candidate, reuse=ReferenceReuse())
    with suppress(SideError):
        if moved := [role for role in ("reference", "candidate") if _moves(pair, exact, role)]:
            outcome.notes.append(
                f"TF32 is on, and changes the results of the {' and the '.join(moved)}. So they "
                "were checked with it off, and the outputs once more with it on, at its precision."
            )
            if pair.plan.grad:
                outcome.leave_out("gradients with TF32 on", "only that they are finite")
            _check_real_run(pair, exact, outcome)
            return exact
    return pair


def _may_use_tf32(pair: Pair) -> bool:
    on, runs = narrow_products(), (pair.original.reference, pair.original.candidate)
    convolves = any(_ON_CUDNN.search(event) for side in runs for event in side.events)
    return "matmul" in on or ("convolution" in on and convolves)


def _moves(pair: Pair, exact: Pair, role: str) -> bool:
    real, wide = (
        getattr(each.original, role).result(pair.plan.grad).tensors for each in (pair, exact)
    )
    return _error(real, wide) > MOVED_BY_TF32


def _alike(tensor: Tensor, other: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and other.shape == tensor.shape


def _check_real_run(pair: Pair, exact: Pair, outcome: Outcome) -> None:
    grad, reference = pair.plan.grad, exact.original.reference
    request = replace(reference.request(False), perturbation=Perturbation("tf32", 0))
    emulated, plain = exact.reference.run(request).tensors, reference.result(False).tensors
    wanted = exact.original.candidate.result(grad).tensors
    for key, real in pair.original.candidate.result(grad).tensors.items():
        if real is None or (other := wanted.get(key)) is None or not _alike(real, other):
            continue
        if (other.isfinite() & ~real.isfinite()).any():
            outcome.find("tf32", Verdict.FAIL, f"with TF32 on, {key.name} is not finite")
        elif key.kind == "output" and (truth := plain.get(key)) is not None:
            noise = _typical_gap(pair, key, emulated[key], truth) + UNIT * size_of(truth)
            limit = pair.rule.precision_limit(Distance(), Distance(noise), pair.dtype).rms
            if (ratio := _typical_gap(pair, key, real, other) / limit) > 1:
                message = f"with TF32 on, {key.name} moves {ratio:.3g} times as far as TF32 allows"
                outcome.find("tf32", Verdict.FAIL, message, ratio)


def _typical_gap(pair: Pair, key: Key, values: Tensor | None, exact: Tensor) -> float:
    """The median, since TF32 may flip a router's choice for a few rows."""
    assert values is not None
    keep, error = compared_part(pair.example, key, exact, exact), (values - exact).abs()
    error = error if keep is None else error[keep.expand_as(error)]
    return float(error.nanmedian()) if error.numel() else 0.0


def name_own_tf32(pair: Pair, outcome: Outcome) -> None:
    """After a failure: say so if the candidate turned TF32 on itself, and passes without it."""
    failure = outcome.failure
    if failure is None or pair.dtype != torch.float32 or not pair.candidate.abilities.modules:
        return
    with suppress(SideError):
        with pair.candidate.running("forward"):
            own = narrow_products()
        grad, runs = failure.candidate.grad, failure.candidate
        if not own or any(row.question == "logic" and row.ratio > 1 for row in failure.rows):
            return
        real = runs.result(grad).tensors
        exact = runs.runner.run(runs.request(grad, torch.float32)).tensors
        oracle = failure.reference.oracle(grad).tensors
        if _error(real, oracle) > MOVED_BY_TF32 > _error(exact, oracle):
            outcome.notes.append(
                "TF32 explains the gap: the candidate turns it on, and agrees with it off. If "
                "that is meant, turn it on before the comparison, for both sides."
            )


def _error(found: Mapping[Key, Tensor | None], exact: Mapping[Key, Tensor | None]) -> float:
    """The largest relative error among the outputs and the gradients that are not zero."""
    errors = [
        (distance(tensor, other).rms, size_of(other))
        for key, tensor in found.items()
        if tensor is not None and (other := exact.get(key)) is not None and _alike(tensor, other)
    ]
    least = MOVED_BY_TF32 * max((size for _, size in errors), default=0)
    relative = (
        math.inf if math.isnan(error) else error / size for error, size in errors if size > least
    )
    return max(relative, default=0)
