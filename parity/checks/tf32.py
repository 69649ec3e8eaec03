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
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.rows import severity
from parity.comparison.scope import ask_further_questions
from parity.core.errors import SideError
from parity.judge.rule import LOGIC_LIMIT
from parity.judge.statistics import distance, size_of
from parity.judge.thresholds import MOVED_BY_TF32
from parity.report.base import Verdict
from parity.report.mismatch import tensor_title
from parity.sides.isolation import narrow_products
from parity.sides.result import Key
from parity.spec.contract import line_to_add

_ON_CUDNN = re.compile("convolution|rnn|lstm|gru")


def without_tf32(pair: Pair, outcome: Outcome) -> Pair:
    """The pair whose values are to be compared."""
    if pair.dtype != torch.float32 or not pair.rule.is_automatic:
        return pair
    if pair.candidate.contract.tf32:
        outcome.notes.append("By its contract, the candidate was held to TF32's precision.")
        return _at_tf32(pair)
    if not _may_use_tf32(pair):
        return pair
    reference, candidate = (
        replace(side, full_precision=True) for side in (pair.reference, pair.candidate)
    )
    exact = replace(pair, reference=reference, candidate=candidate, reuse=ReferenceReuse())
    with suppress(SideError):
        if moved := [role for role in ("reference", "candidate") if _moves(pair, exact, role)]:
            outcome.notes.append(
                f"TF32 is on, and changes the results of the {' and the '.join(moved)}. So they "
                "were checked with it off, and once more with it on, at its precision."
            )
            _check_real_run(pair, outcome)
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


def _at_tf32(pair: Pair) -> Pair:
    """With a reference whose own error is that of TF32, in outputs and in gradients."""
    reference = replace(pair.reference, emulates_tf32=True)
    return replace(pair, reference=reference, reuse=ReferenceReuse())


def _check_real_run(pair: Pair, outcome: Outcome) -> None:
    # A fault of logic is there with TF32 off too, and is studied there.
    rows = (row for row in _at_tf32(pair).original.rows if row.question in ("precision", "finite"))
    if (worst := max(rows, key=severity, default=None)) and worst.verdict == Verdict.FAIL:
        how = (
            f"moves {worst.ratio:.3g} times as far as TF32 allows"
            if worst.question == "precision"
            else "is not finite"
        )
        outcome.find(
            "tf32", Verdict.FAIL, f"with TF32 on, {tensor_title(worst)} {how}", worst.ratio
        )


def name_own_tf32(pair: Pair, outcome: Outcome) -> None:
    """After a failure of precision: say so if it is of the size and the kind that TF32 causes."""
    failure, rows = outcome.failure, [row for row in outcome.rows if row.verdict == Verdict.FAIL]
    if failure is not pair.original or pair.dtype != torch.float32 or pair.reference.emulates_tf32:
        return
    if not pair.rule.is_automatic or not pair.reference.abilities.modules:
        return
    with suppress(SideError):
        real = pair.original.candidate.result(pair.plan.grad).tensors
        oracle = pair.original.reference.oracle(pair.plan.grad).tensors
        sized = (
            rows
            and all(row.question == "precision" for row in rows)
            and _error(real, oracle) > MOVED_BY_TF32
        )
        if (
            sized
            and not _differs_in_float64(pair)
            and not (lossy := _at_tf32(pair)).original.failed
        ):
            ask_further_questions(lossy, lossy.original)
            if not lossy.original.failed:
                line = line_to_add("tf32", "true")
                outcome.notes.append(f"TF32 explains the gap, or a fault that is as small; {line}.")


def _differs_in_float64(pair: Pair) -> bool:
    original, grad = pair.original, pair.plan.grad
    wide = original.candidate.attempt(grad, torch.float64)
    return (
        wide is not None
        and _error(wide.tensors, original.reference.oracle(grad).tensors) > LOGIC_LIMIT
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
