"""Dropout: reported if it is on in eval mode, and checked as far as it can be in train mode.

Two sound implementations draw different masks, so their outputs cannot be compared. Their
distributions can, and each must use one mask in forward and backward.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from parity.checks.dropout_draws import compare_distributions
from parity.checks.dropout_mask import check_mask_reuse
from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.core.errors import SideError
from parity.judge.statistics import identical
from parity.probes.behaviour import outputs_of
from parity.report.base import Verdict
from parity.runners.example import Example
from parity.runners.runner import Runner
from parity.runners.torch.internals import DispatchMode, argument_names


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
    return runs.runner.call(_rates, pair.example)


def _rates(side: Runner, example: Example) -> list[float]:
    watcher = DropoutWatcher()
    with watcher.active():
        outputs_of(side, example)
    return watcher.rates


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
                if not all(identical(t, again.get(n, t)) for n, t in first.outputs.items()):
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
