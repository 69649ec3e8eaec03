"""Finds the module behind a failure that is about memory or state, and not about values."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from parity.comparison.module_pairs import module_pairs
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.diagnosis.clock import Clock
from parity.evaluate.side_effects import shared_memory, side_effects
from parity.probes.routines import disturbance, routines
from parity.report.schema import Finding, Gap


def _innermost(
    pair: Pair, comparison: Comparison, shows: Callable[[Pair, Comparison], bool], clock: Clock
) -> str:
    """The name of the innermost module that shows the fault by itself; empty if none does."""
    for module in module_pairs(pair, comparison, logic=False):
        if isinstance(module, Gap):
            continue
        clock.check()
        inner = module.pair
        trial = replace(inner.original.trial, guarded=comparison.trial.guarded)
        with suppress(SideError, NotApplicable):
            if shows(inner, alone := inner.compare(trial)):
                return f"{module.call.name}.{_innermost(inner, alone, shows, clock)}".rstrip(".")
    return ""


def locate_effect(pair: Pair, trial: Trial, finding: Finding, clock: Clock) -> str:
    def has_effect(pair: Pair, comparison: Comparison) -> bool:
        found = [*side_effects(comparison), *shared_memory(comparison)]
        return any(each.message.split()[1] == finding.message.split()[1] for each in found)

    def is_disturbed(pair: Pair, comparison: Comparison) -> bool:
        return any(disturbance(comparison.candidate, each)[0] > 1 for each in routines(pair))

    shows = has_effect if finding.check == "inputs" else is_disturbed
    return _innermost(pair, pair.compare(replace(trial, label="")), shows, clock)
