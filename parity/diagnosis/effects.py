"""Finds the module behind a failure that is about memory, state or dropout, and not values."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from parity.comparison.module_pairs import module_pairs
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.diagnosis.failure import Clock
from parity.evaluate.side_effects import shared_memory, side_effects
from parity.probes.routines import disturbance, routines
from parity.report.schema import Finding, Gap
from parity.sides.request import ModuleCall, Request
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.dropout import noting_dropout
from parity.sides.torch.instance import Instance
from parity.sides.torch.pairing import paired_modules


def locate_effect(pair: Pair, trial: Trial, finding: Finding, clock: Clock) -> str:
    """The innermost module that has this finding by itself; empty if none does."""

    def shows(pair: Pair, comparison: Comparison) -> bool:
        if finding.check != "inputs":
            return any(disturbance(comparison.candidate, each)[0] > 1 for each in routines(pair))
        found = [*side_effects(comparison), *shared_memory(comparison)]
        return any(each.message.split()[1] == finding.message.split()[1] for each in found)

    def innermost(pair: Pair, comparison: Comparison) -> str:
        for module in module_pairs(pair, comparison, logic=False):
            clock.check()
            with suppress(SideError, NotApplicable):
                if not isinstance(module, Gap):
                    own = replace(module.pair.original.trial, guarded=trial.guarded)
                    if shows(module.pair, alone := module.pair.compare(own)):
                        return f"{module.call.name}.{innermost(module.pair, alone)}".rstrip(".")
        return ""

    return innermost(pair, pair.compare(replace(trial, label="")))


def locate_dropout(pair: Pair) -> str | None:
    """The first module within which the two sides drop at different rates, in train mode."""

    def rates(
        instance: Instance, modules: Mapping[str, nn.Module]
    ) -> dict[ModuleCall, list[float]]:
        found: dict[ModuleCall, list[float]] = {}

        def around(invocation: Invocation) -> Any:
            before, result = len(seen), invocation.run()
            found[invocation.call] = sorted(round(rate, 6) for rate in seen[before:])
            return result

        with intercepted(modules, around), noting_dropout() as seen:
            instance.run(Request(example=pair.example))
        # A rate that could not be read is NaN, and proves no difference.
        return {call: each for call, each in found.items() if math.isfinite(sum(each))}

    first, second = (replace(s, train=True).instance() for s in (pair.reference, pair.candidate))
    expected, found = map(rates, (first, second), paired_modules(first, second))
    return next((call.name for call, own in expected.items() if found.get(call, own) != own), None)
