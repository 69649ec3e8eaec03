"""Runs a whole job on this machine, without a database."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from parity.report.assembly import assemble, cut_short, resolved
from parity.report.progress import Provisional
from parity.report.schema import CaseReport, Environment, Report
from parity.spec.cases import expand
from parity.spec.schema import Spec

from ..isolation.parallel import parallel_updates
from ..isolation.processes import WarmParent
from ..isolation.supervisor import Limits, ProcessDied, Supervisor, Update, find_environment
from ..jobs.needs import Needs, check_memory
from ..settings import Settings, read_settings
from .machine import job_memory, make_offer


class Interrupted(KeyboardInterrupt):
    def __init__(self, report: Report) -> None:
        #: What had been found.
        self.report = report


def run_locally(
    parent: WarmParent, specs: Sequence[Spec], show: Callable[[Update, int, int], None]
) -> Report:
    """`show` is called with each update, the number of cases done, and the total."""
    settings = read_settings(Settings, slots=1)
    # The user can press Ctrl-C, so apply a time limit only if one was set.
    seconds = settings.job_timeout if "job_timeout" in settings.model_fields_set else None
    limits = Limits(seconds, memory := job_memory(settings))
    supervisor = Supervisor(parent=parent, specs=specs, folder=Path.cwd(), limits=limits)
    check_memory(cases := expand(specs), settings.max_case_memory, "PARITY_MAX_CASE_MEMORY")
    results: list[CaseReport] = []
    environment, started = None, time.monotonic()
    unfinished: dict[int, Provisional] = {}
    with suppress(KeyboardInterrupt), closing(_updates(supervisor, range(len(cases)))) as updates:
        for update in updates:
            if isinstance(update, Environment) and environment is None:
                environment, started = update, time.monotonic()
                if not Needs().with_cases(cases).fits(make_offer(settings, environment)):
                    check_memory(cases, memory, "PARITY_JOB_MEMORY")
            elif isinstance(update, Provisional):
                unfinished[update.index] = update
                continue
            elif isinstance(update, CaseReport):
                unfinished.pop(update.index, None)
                results.append(update)
            show(update, len(results), len(cases))
    elapsed = time.monotonic() - started
    found = [*results, *(each.stopped("It was interrupted.") for each in unfinished.values())]
    report = assemble(resolved(specs), found, environment or Environment(), elapsed)
    if len(results) < len(cases):
        raise Interrupted(
            cut_short(report, f"Interrupted after {len(results)} of {len(cases)} cases.")
        )
    return report


def _updates(supervisor: Supervisor, every: range) -> Generator[Update, None, None]:
    if len(every) > 1:
        with suppress(ProcessDied):  # If this fails, each case reports the error.
            machine = find_environment(supervisor.parent)
            return parallel_updates(supervisor, every, machine.devices, machine.threads)
    return supervisor.updates(every)
