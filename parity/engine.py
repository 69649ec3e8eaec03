"""Runs a job: specs to cases, each case through its checks, and the results into one report."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib import import_module

from parity.cache.keys import stamp_loaded_code
from parity.cache.store import Store
from parity.checks.case import case_error, check_pair
from parity.checks.outcome import Outcome
from parity.comparison.from_spec import Group
from parity.comparison.pair import Pair
from parity.core.errors import SpecError
from parity.core.registry import CHECKS, MODELS, PROBES
from parity.diagnosis import Diagnoser
from parity.report.assembly import assemble, error_case, resolved
from parity.report.progress import Listener, Stage, Undiagnosed
from parity.report.schema import CaseReport, Report
from parity.report.summary import case_summary
from parity.runners.devices import resolve_device
from parity.runners.environment import describe_environment, library_versions
from parity.runners.isolation import isolated
from parity.spec.cases import Case, expand
from parity.spec.schema import Spec


@dataclass
class _Progress:
    listener: Listener
    provisional: bool
    diagnoser: Diagnoser = field(default_factory=Diagnoser)
    case: int = 0
    probe: str | None = None

    def announce(self, side: str, stage: str) -> None:
        self.listener(Stage(self.case, side, stage, self.probe))

    def diagnose(self, pair: Pair, outcome: Outcome, report: CaseReport) -> CaseReport:
        self.listener(Stage(self.case, None, "diagnosis"))
        if self.provisional:
            self.listener(Undiagnosed(**dict(report) | {"summary": case_summary(report)}))
        return self.diagnoser(pair, outcome, report)

    def enter(self, probe: str | None) -> None:
        self.probe = probe


def run_specs(
    specs: Sequence[Spec],
    *,
    listener: Listener | None = None,
    only: Collection[int] | None = None,
    provisional: bool = False,
    store: Store | None = None,
) -> Report:
    """The report on every case, or on those whose index is in `only`.

    A case that cannot run becomes an `error` and leaves the others to run. Raises `SpecError` for
    an absent device and, in a job of one case, for settings found wrong once the model is loaded.
    With `provisional`, the listener also gets each failing case as `Undiagnosed`. A `store` for
    references' runs suits a new process only, whose code is what its files say.
    """
    start = time.perf_counter()
    groups: dict[int, list[Case]] = defaultdict(list)
    for case in expand(specs, only):
        for role, name in zip(("reference", "candidate"), case.devices, strict=True):
            resolve_device(name, "device" if name == case.spec.device else f"{role}.device")
        groups[case.group].append(case)
    alone = not expand(specs, only=[1])
    progress = _Progress(listener or (lambda event: None), provisional)
    environment = describe_environment()
    progress.listener(environment)
    reports = []
    for cases in groups.values():
        with isolated():
            reports += _run_group(cases, progress, store, alone=alone)
    return assemble(resolved(specs), reports, environment, time.perf_counter() - start)


def _run_group(
    cases: list[Case], progress: _Progress, store: Store | None, *, alone: bool
) -> list[CaseReport]:
    group, reports = None, []
    for case in cases:
        start = time.perf_counter()
        progress.case, progress.probe = case.index, None
        try:
            group = group or Group(case, progress.announce, shared=len(cases) > 1, store=store)
            pair = group.pair(case)
            pair.progress = progress.enter
            identity = {
                "index": case.index,
                "name": case.name,
                "model": case.spec.model_name,
                "parameters": dict(case.parameters),
            }
            report = check_pair(pair, identity, progress.diagnose if case.spec.diagnose else None)
        except Exception as error:
            if alone and isinstance(error, SpecError):
                raise
            report = error_case(case, case_error(error))
        reports.append(report.model_copy(update={"seconds": round(time.perf_counter() - start, 3)}))
        progress.listener(reports[-1])
    return reports


def preload() -> None:
    """Import what jobs need, for a parent that forks them. Touches no device and no thread pool."""
    targets = [check.run for check in CHECKS.values()] + [probe.run for probe in PROBES.values()]
    targets += ["parity.diagnosis.steps", "parity.candidates.chunked_patch"]
    for family in MODELS.values():
        targets += [family.model, *(each.build or "" for each in family.implementations)]
    for module in dict.fromkeys(target.partition(":")[0] for target in targets):
        if module.startswith("parity."):
            import_module(module)
    library_versions()
    stamp_loaded_code()
