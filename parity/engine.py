"""Runs a job: specs to cases, each case through its checks, and the results into one report."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from importlib import import_module

from parity.checks.case import case_error, check_pair
from parity.comparison.from_spec import CaseGroup
from parity.core.errors import Refusal, SpecError
from parity.core.registry import CHECKS, MODELS, PROBES
from parity.diagnosis.accepted_cause import with_accepted_causes
from parity.diagnosis.diagnoser import Diagnoser
from parity.guard.reference_guard import ReferenceGuard, loads_code_here, runs_apart
from parity.report.assembly import assemble, error_case, resolved
from parity.report.progress import Listener, Progress
from parity.report.schema import CaseReport, Report
from parity.sides.devices import resolve_device
from parity.sides.environment import describe_environment, library_versions
from parity.sides.isolation import isolated
from parity.sides.memory import give_back
from parity.spec.cases import Case, expand
from parity.spec.schema import Spec

_CHANGED = (
    "The reference was no longer the same once a candidate's code had been loaded beside it, so "
    "each side ran in a process of its own."
)


def run_specs(
    specs: Sequence[Spec],
    *,
    listener: Listener | None = None,
    only: Collection[int] | None = None,
    provisional: bool = False,
    until_device_fails: bool = False,
    apart: bool = False,
) -> Report:
    """The report on every case, or on those whose index is in `only`.

    A case that cannot run becomes an `error` and leaves the others to run. Raises `SpecError` for
    an absent device and, in a job of one case, for settings found wrong once the model is loaded.
    With `provisional`, the listener also gets what each case has found so far. With
    `until_device_fails`, the cases after a fault of the device are left to another process. With
    `apart`, each candidate runs in a process of its own.
    """
    start = time.perf_counter()
    groups: dict[int, list[Case]] = defaultdict(list)
    for case in expand(specs, only):
        for role, name in zip(("reference", "candidate"), case.devices, strict=True):
            resolve_device(name, "device" if name == case.spec.device else f"{role}.device")
        groups[case.group].append(case)
    alone = not expand(specs, only=[1])
    progress, diagnoser = Progress(listener or (lambda event: None), provisional), Diagnoser()
    environment, reports = describe_environment(), []
    progress.listener(environment)

    guard = ReferenceGuard(specs, {} if apart else groups)

    def report_on(case: Case, group: CaseGroup) -> CaseReport:
        if progress.device_failed and group.reference.device.type != "cpu":
            raise Refusal(
                "the device failed in an earlier case, and only a new process can use it again; "
                "`parity run` starts one"
            )
        guard.begin(case, group)
        has_own_process = runs_apart(case) or (apart and loads_code_here(case))
        pair = group.pair(case, apart=has_own_process)
        with closing(pair.candidate):
            checked = check_pair(
                pair,
                with_accepted_causes,
                index=case.index,
                name=case.name,
                model=case.spec.model_name,
                parameters=dict(case.parameters),
            )
            if progress.device_failed or guard.holds(case, group, ran=not checked.report.error):
                return diagnoser.diagnose(checked) if case.spec.diagnose else checked.report
        del pair, checked
        return in_new_processes(case)

    def in_new_processes(case: Case) -> CaseReport:
        progress.begin(case.index)
        progress.announce(None, "the case again, with each side in a new process")
        report = CaseReport.model_validate_json(guard.clean.call(_run_apart, specs, case.index))
        return report.model_copy(update={"notes": [_CHANGED, *report.notes]})

    for cases in groups.values():
        group = None
        with isolated():
            for case in cases:
                if progress.device_failed and until_device_fails:
                    break
                began = time.perf_counter()
                progress.begin(case.index)
                try:
                    if ReferenceGuard.reference_was_changed:
                        report = in_new_processes(case)
                    else:
                        group = group or CaseGroup(case, progress, shared=len(cases) > 1)
                        report = report_on(case, group)
                except Exception as error:
                    if alone and isinstance(error, SpecError):
                        raise
                    report = error_case(case, case_error(error))
                seconds = round(time.perf_counter() - began, 3)
                reports.append(report.model_copy(update={"seconds": seconds}))
                progress.listener(reports[-1])
        if group and group.reference.is_large:
            del group
            give_back()
    return assemble(resolved(specs), reports, environment, time.perf_counter() - start)


def _run_apart(specs: Sequence[Spec], index: int) -> str:
    return run_specs(specs, only=[index], apart=True).cases[0].model_dump_json()


def preload() -> None:
    """Import what jobs need, for a parent that forks them. Touches no device and no thread pool."""
    targets = [check.run for check in CHECKS.values()] + [probe.run for probe in PROBES.values()]
    for family in MODELS.values():
        targets += [family.model, *(each.build or "" for each in family.implementations)]
    for module in dict.fromkeys(target.partition(":")[0] for target in targets):
        if module.startswith("parity."):
            import_module(module)
    library_versions()
