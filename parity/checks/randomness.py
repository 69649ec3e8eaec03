"""Dropout: reported if it is on in eval mode, and checked as far as it can be in train mode.

Two sound implementations draw different masks, so their outputs cannot be compared. Their
distributions can, and each must use one mask in forward and backward.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from parity.checks.dropout_draws import compare_distributions
from parity.checks.dropout_mask import check_mask_reuse
from parity.checks.outcome import Outcome
from parity.checks.samplers import compare_samplers, without_outputs
from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.core.errors import SideError
from parity.probes.behaviour import outputs_of
from parity.report.base import Verdict
from parity.sides.spread import is_unchanged
from parity.sides.torch.dropout import dropout_rates

# One likely token may be drawn many times in a row: at a chance of 90%, 32 times once in 30.
_SEEDS_FOR_TOKENS = 32


def _dropout(pair: Pair, runs: Runs) -> list[float] | None:
    """None if the side's outputs do not depend on the seed; else the rates of its dropouts."""
    first = runs.result(False)
    if not first.drew_random:
        return None
    return runs.runner.call(dropout_rates, pair.example) if _drawn(pair, runs) else None


def _drawn(pair: Pair, runs: Runs) -> list[str]:
    """The outputs that depend on the seed."""
    first = runs.result(False).outputs
    tokens = [name for name, tensor in first.items() if not tensor.is_floating_point()]
    changed: set[str] = set()
    for step in range(1, _SEEDS_FOR_TOKENS if tokens else 2):
        example = pair.example.map_leaves(partial(_reseeded, pair.seed + step))
        again = outputs_of(runs.runner, example, pair.seed + step)
        changed |= {
            n
            for n, t in first.items()
            if not is_unchanged(runs.runner, pair.example, {n: t}, again)
        }
        if changed >= set(tokens):
            break
    return [name for name in first if name in changed]


def _reseeded(seed: int, name: str, leaf: Any) -> Any:
    return leaf.clone_state().manual_seed(seed) if isinstance(leaf, torch.Generator) else leaf


def _check_sampler(pair: Pair, outcome: Outcome, drawn: list[str]) -> tuple[Pair, bool] | None:
    """None if no output is a drawn token. Any that is not drawn is then compared as usual."""
    outputs = pair.original.reference.result(False).outputs
    tokens = [name for name in drawn if not outputs[name].is_floating_point()]
    if not tokens or not (pair.reference.abilities.calls and pair.candidate.abilities.calls):
        return None
    compare_samplers(pair, outcome, tokens)
    for name in (name for name in drawn if name not in tokens):
        outcome.leave_out(name, "it depends on what was drawn", tensor=True)
    return without_outputs(pair, drawn), len(drawn) < len(outputs) and not outcome.failed


def _described(rates: list[float]) -> str:
    known = sorted({f"{rate:.3g}" for rate in rates if not math.isnan(rate)})
    return f" (rate {', '.join(known)})" if known else ""


def _with_sides(pair: Pair, **changes: Any) -> Pair:
    reference, candidate = (replace(side, **changes) for side in (pair.reference, pair.candidate))
    return replace(pair, reference=reference, candidate=candidate)


def _is_free_of_chance(pair: Pair) -> bool:
    with suppress(SideError):
        for runs in (pair.original.reference, pair.original.candidate):
            first = runs.result(False)
            # Dropping a layer is rare, so one other seed may not show it.
            for step in range(1, 9 if first.drew_random else 2):
                again = outputs_of(runs.runner, pair.example, pair.seed + step)
                if not is_unchanged(runs.runner, pair.example, first.outputs, again):
                    return False
        return True
    return False


def without_randomness(pair: Pair, outcome: Outcome) -> tuple[Pair, bool]:
    """Check any dropout. Returns the pair with it off, and whether values can now be compared."""
    reference, candidate = (
        _dropout(pair, pair.original.reference),
        _dropout(pair, pair.original.candidate),
    )
    if reference is None and not candidate:
        return pair, True
    samples = reference is not None and not any(map(math.isfinite, reference))
    if samples and (rest := _check_sampler(pair, outcome, _drawn(pair, pair.original.reference))):
        return rest
    if pair.reference.train and (reference or candidate):
        _check_dropout(pair, outcome, reference or [], candidate or [])
        if outcome.failed:
            return pair, False
        if _is_free_of_chance(zeroed := _with_sides(pair, dropout=False)):
            outcome.notes.append(
                "Values were compared with every dropout rate at 0. With dropout, their "
                "distribution and the running statistics were."
            )
            return zeroed, True
        why = "a dropout rate could not be set to 0, so values were compared in eval mode"
        outcome.leave_out("values in train mode", why)
        return without_randomness(_with_sides(pair, train=False), outcome)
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
    compare_distributions(pair, outcome)
    if "backward" in pair.plan.checks and pair.plan.grad and not outcome.failed:
        check_mask_reuse(pair, outcome)
