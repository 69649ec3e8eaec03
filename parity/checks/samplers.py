"""Samplers: sides whose integer outputs are drawn at random. Their distributions are compared.

Both sides draw many times. Each row's counts are then tested token by token, and by how likely the
drawn tokens are. The bounds are Chernoff's and Dvoretzky-Kiefer-Wolfowitz's, so the chance of a
false alarm is below the stated one at any number of draws.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.reuse import ReferenceReuse
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import NEAR_TIE_UNITS, SAMPLER_DRAWS, SAMPLER_FALSE_ALARM
from parity.report.base import Verdict
from parity.sides.example import Example
from parity.sides.request import Request, call_once
from parity.sides.result import named_outputs
from parity.sides.runner import Runner
from parity.sides.torch.observers.support import support_of

_SEED = re.compile(r"seed|philox", re.IGNORECASE)


def _many_calls(names: Collection[str], count: int, module: Any, inputs: Example) -> Any:
    """A sampler may write to its logits, so each call gets its own copy, and its own seed."""
    drawn: dict[str, list[Tensor]] = {name: [] for name in names}

    def own(number: int, name: str, leaf: Any) -> Any:
        if _SEED.search(name) and (type(leaf) is int or isinstance(leaf, Tensor)):
            return leaf + number
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    for number in range(count):
        outputs = named_outputs(call_once(module, inputs.map_leaves(partial(own, number))))
        for name in names:
            drawn[name].append(torch.as_tensor(outputs[name]).flatten().clone())
    return {name: torch.stack(each) for name, each in drawn.items()}


def _draws(side: Runner, request: Request, names: Collection[str], count: int) -> dict[str, Tensor]:
    call = partial(_many_calls, names, count)
    return {name: t.cpu() for name, t in side.run(replace(request, call=call)).outputs.items()}


@dataclass(frozen=True)
class _Row:
    """One element of an output, over all draws."""

    expected: Tensor
    found: Tensor
    #: The tokens that the reference can give; and the input's logit or probability for each token.
    support: set[int] | None
    scores: Tensor | None

    def pooled(self) -> dict[int, int]:
        """Where the support ends among tied tokens, any of them may be kept. They count as one."""
        if self.scores is None:
            return {}
        kept = sorted(self.support or set(self.expected.tolist()))
        tied = (self.scores == self.scores[kept].min()).nonzero().flatten().tolist()
        return {} if set(tied) <= set(kept) else dict.fromkeys(tied, min(set(tied) & set(kept)))

    def objection(self, chance: float) -> str | None:
        pooled, count = self.pooled(), len(self.found)
        expected, found = (
            Counter(pooled.get(token, token) for token in each.tolist())
            for each in (self.expected, self.found)
        )
        tokens, beyond = expected | found, len(self.scores) if self.scores is not None else math.inf
        for token in found:
            unknown = self.support is not None and token not in self.support
            if unknown or not (token in expected or self.scores is None or 0 <= token < beyond):
                return f"it draws {token}, which the reference cannot give"
        # Given their sum, each of two counts is binomial with a chance of one half.
        surprises = {token: _surprise(expected[token], found[token]) for token in tokens}
        token = max(surprises, key=lambda each: surprises[each])
        if surprises[token] > math.log(4 * len(tokens) / chance):
            return (
                f"it draws {token} in {found[token] / count:.1%} of {count:,} calls, and the "
                f"reference in {expected[token] / count:.1%}"
            )
        if self.scores is not None:
            ours, theirs = (self.scores[each].sort().values for each in (self.expected, self.found))
            at = torch.cat([ours, theirs])
            below = [torch.searchsorted(each, at, right=True) for each in (ours, theirs)]
            shifts = (below[1] - below[0]) / count
            shift = float(shifts[shifts.abs().argmax()])
            if abs(shift) > _least_shift(chance, count):
                kind = "less" if shift > 0 else "more"
                return (
                    f"{abs(shift):.0%} of its draws go to {kind} likely tokens than the reference's"
                )
        return None


def _least_shift(chance: float, count: int) -> float:
    return math.sqrt(math.log(2 * math.e / chance) / count)


def _surprise(first: int, second: int) -> float:
    return sum(n * math.log(2 * n / (first + second)) for n in (first, second) if n)


def _scores(example: Example, draws: Tensor) -> str | None:
    """The input with a number for each token of each row."""
    rows, tensors = draws.shape[1], example.tensors().items()
    return next(
        (
            name
            for name, t in tensors
            if t.is_floating_point() and t.ndim and t.numel() == rows * t.shape[-1]
            if int(draws.min()) >= 0 and t.shape[-1] > int(draws.max()) and t.shape[-1] > 1
        ),
        None,
    )


def _as_it_may_round(pair: Pair, scores: Collection[str | None]) -> Iterator[Request]:
    """The reference as given. Then, since rounding decides a token at the very edge of a nucleus,
    in float64 with its other numbers, such as `p`, moved a little each way."""
    yield Request(example=pair.example)
    for sign in (1, -1):
        factor = 1 + sign * NEAR_TIE_UNITS * max(rounding_unit(pair.dtype), 2**-18)

        def moved(name: str, leaf: Any, factor: float = factor) -> Any:
            is_float = leaf.is_floating_point() if isinstance(leaf, Tensor) else type(leaf) is float
            return leaf * factor if is_float and name not in scores else leaf

        example = pair.example.to(dtype=torch.float64).map_leaves(moved)
        yield Request(example=example, dtype=torch.float64)


def compare_samplers(pair: Pair, outcome: Outcome, names: Collection[str]) -> None:
    count = SAMPLER_DRAWS[pair.plan.effort]
    shapes = [
        {name: t.shape for name, t in runs.result(False).outputs.items() if name in names}
        for runs in (pair.original.reference, pair.original.candidate)
    ]
    if shapes[0] != shapes[1]:
        wanted = ", ".join(f"{name} of shape {list(shape)}" for name, shape in shapes[0].items())
        outcome.find("sampler", Verdict.FAIL, f"it does not return the reference's {wanted}")
        return
    found = _draws(pair.candidate, Request(example=pair.example, seed=pair.seed + 1), names, count)
    rows = [(name, row) for name in names for row in range(found[name].shape[1])]
    chance, objections = SAMPLER_FALSE_ALARM / len(rows), dict.fromkeys(rows, "")
    carriers: dict[str, str | None] = {}
    for number, request in enumerate(_as_it_may_round(pair, carriers.values())):
        with suppress(*([SideError] if number else [])):
            expected = _draws(pair.reference, request, names, count)
            carriers |= {name: _scores(pair.example, expected[name]) for name in names}
            support = support_of(pair.reference, request, expected)
            if not number and support is None:
                why = "the reference's own could not be read, so a rare token outside it may pass"
                outcome.leave_out("the set of tokens that can be drawn", why)
            for name, row in list(objections):
                scores = pair.example.tensors().get(carriers[name] or "")
                text = _Row(
                    expected[name][:, row],
                    found[name][:, row],
                    support[name][row] if support else None,
                    None
                    if scores is None
                    else scores.detach().reshape(-1, scores.shape[-1])[row].cpu().double(),
                ).objection(chance)
                if text is None:
                    del objections[name, row]
                else:
                    objections[name, row] = objections[name, row] or text
        if not objections:
            break
    if objections:
        (name, row), text = next(iter(objections.items()))
        others = (
            f"; {len(objections)} of the {len(rows)} rows differ" if len(objections) > 1 else ""
        )
        outcome.find("sampler", Verdict.FAIL, f"in row {row} of {name} {text}{others}")
        return
    message = (
        f"{count:,} draws of each side have the same distribution in all {len(rows)} rows; a false "
        f"alarm has a chance under {SAMPLER_FALSE_ALARM:g}"
    )
    outcome.find("sampler", Verdict.PASS, message)
    outcome.leave_out("other inputs", "a sampler's draws are compared on the given ones only")


def _without(names: Collection[str], select: Any, returned: Any) -> dict[str, Any]:
    return {
        name: leaf for name, leaf in named_outputs(select(returned)).items() if name not in names
    }


def without_outputs(pair: Pair, names: Collection[str]) -> Pair:
    example = replace(pair.example, select=partial(_without, names, pair.example.select))
    return replace(pair, example=example, reuse=ReferenceReuse())
