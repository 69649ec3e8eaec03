"""Searches each kind of module that holds other code, on inputs of its own.

No change to a model's input makes a deep norm's input small, or takes a deep clamp to its bound.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.pictures import DETAILS, with_details
from parity.comparison.scope import FailedModule, fails_alone
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.probes.branches import branches
from parity.report.schema import ProbeResult

_PROBE = "branches"


def search_modules(whole: Pair, modules: Mapping[str, Pair], outcome: Outcome) -> None:
    wanted = (
        whole.wants_probes
        and _PROBE in whole.plan.probes
        and whole.plan.effort_of(_PROBE) != "quick"
    )
    for name, pair in modules.items() if wanted else ():
        with suppress(NotApplicable, SideError):
            for step in () if outcome.failed else branches(pair):
                if not isinstance(step, Trial):
                    outcome.reach(step.sides)
                elif fails_alone(alone := replace(pair, example=step.example)):
                    _fail(whole, FailedModule(name, alone, whole.original.trial), step, outcome)
                    return


def _fail(whole: Pair, module: FailedModule, trial: Trial, outcome: Outcome) -> None:
    outcome.failure, outcome.failed_module = module.pair.original, module
    place = {"module": module.name, "probe": _PROBE}
    outcome.rows = [
        r.model_copy(update=place) for r in with_details(outcome.failure, DETAILS[True])
    ]
    outcome.trigger = f"when that module alone gets {trial.label}"
    ratio = max(row.ratio for row in outcome.rows)
    detail = f"{module.name} alone, with {trial.label}"
    outcome.probes.append(ProbeResult(name=_PROBE, status="fail", ratio=ratio, detail=detail))
