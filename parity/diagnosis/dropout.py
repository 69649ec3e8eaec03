"""Locates a difference in dropout, where values cannot be compared."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from parity.comparison.pair import Pair
from parity.sides.request import ModuleCall, Request
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.dropout import noting_dropout
from parity.sides.torch.instance import Instance
from parity.sides.torch.pairing import paired_modules


def other_dropout(pair: Pair) -> str | None:
    """The first module within which the two sides drop at different rates, in train mode."""
    sides = [replace(side, train=True).instance() for side in (pair.reference, pair.candidate)]
    modules = paired_modules(*sides)
    reference, candidate = (_rates(pair, *side) for side in zip(sides, modules, strict=True))
    # A rate that could not be read is NaN, and proves no difference.
    known = (
        call
        for call in reference
        if call in candidate and math.isfinite(sum(reference[call] + candidate[call]))
    )
    return next((call.name for call in known if reference[call] != candidate[call]), None)


def _rates(
    pair: Pair, instance: Instance, modules: dict[str, nn.Module]
) -> dict[ModuleCall, list[float]]:
    found: dict[ModuleCall, list[float]] = {}

    def around(invocation: Invocation) -> Any:
        before = len(rates)
        result = invocation.run()
        found[invocation.call] = sorted(round(rate, 6) for rate in rates[before:])
        return result

    with intercepted(modules, around), noting_dropout() as rates:
        instance.run(Request(example=pair.example))
    return found
