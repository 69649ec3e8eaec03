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
from parity.diagnosis.diagnoser import Diagnoser
from parity.report.assembly import assemble, error_case, resolved
from parity.report.progress import Listener, Progress
from parity.report.schema import CaseReport, Report
from parity.runners.devices import resolve_device
from parity.runners.environment import describe_environment, library_versions
from parity.runners.isolation import isolated
from parity.runners.memory import give_back
from parity.runners.process import peer
from parity.spec.cases import Case, expand
from parity.spec.paths import candidate_code
from parity.spec.schema import Spec


def run_specs(
    specs: Sequence[Spec],
    *,
    listener: Listener | None = None,
    only: Collection[int] | None = None,
    provisional: bool = False,
    until_device_fails: bool = False,
) -> Report:
    """The report on every case, or on those whose index is in `only`.

    A case that cannot run becomes an `error` and leaves the others to run. Raises `SpecError` for
    an absent device and, in a job of one case, for settings found wrong once the model is loaded.
    With `provisional`, the listener also gets what each case has found so far. With
    `until_device_fails`, the cases after a fault of the device are left to another process.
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

    def report_on(case: Case, group: CaseGroup) -> CaseReport:
        if progress.device_failed and group.reference.device.type != "cpu":
            raise Refusal(
                "the device failed in an earlier case, and only a new process can use it again; "
                "`parity run` starts one"
            )
        untrusted = peer.provided is not None and bool(candidate_code(case))
        pair = group.pair(case, apart=untrusted or bool(case.candidate.spec.kernelbench))
        with closing(pair.candidate):
            checked = check_pair(
                pair,
                index=case.index,
                name=case.name,
                model=case.spec.model_name,
                parameters=dict(case.parameters),
            )
            return diagnoser.diagnose(checked) if case.spec.diagnose else checked.report

    for cases in groups.values():
        group = None
        with isolated():
            for case in cases:
                if progress.device_failed and until_device_fails:
                    break
                began = time.perf_counter()
                progress.begin(case.index)
                try:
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


def preload() -> None:
    """Import what jobs need, for a parent that forks them. Touches no device and no thread pool."""
    targets = [check.run for check in CHECKS.values()] + [probe.run for probe in PROBES.values()]
    for family in MODELS.values():
        targets += [family.model, *(each.build or "" for each in family.implementations)]
    for module in dict.fromkeys(target.partition(":")[0] for target in targets):
        if module.startswith("parity."):
            import_module(module)
    library_versions()
