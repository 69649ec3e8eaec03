"""A whole job on this machine, with no store."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from parity.report.assembly import assemble, resolved
from parity.report.schema import CaseReport, Environment, Report
from parity.spec.schema import Spec

from ..jobs.needs import Needs, check_memory
from ..settings import Settings, read_settings
from ..worker.machine import job_memory, make_offer
from .processes import WarmParent
from .supervisor import Limits, Run, Update


def run_locally(
    parent: WarmParent, specs: Sequence[Spec], show: Callable[[Update, int, int], None]
) -> Report:
    """`show` gets each update, with the number of cases done and of cases in all."""
    settings = read_settings(Settings, slots=1)
    # Someone is there to press Ctrl-C, so time is limited only on request.
    seconds = settings.job_timeout if "job_timeout" in settings.model_fields_set else None
    limits = Limits(seconds, memory := job_memory(settings))
    run = Run(parent=parent, specs=specs, folder=Path.cwd(), limits=limits)
    check_memory(run.cases, settings.max_case_memory, "PARITY_MAX_CASE_MEMORY")
    results: list[CaseReport] = []
    environment, started = None, time.monotonic()
    with closing(run.updates(range(len(run.cases)))) as updates:
        for update in updates:
            if isinstance(update, Environment) and environment is None:
                environment, started = update, time.monotonic()
                if not Needs().with_cases(run.cases).fits(make_offer(settings, environment)):
                    check_memory(run.cases, memory, "PARITY_JOB_MEMORY")
            elif isinstance(update, CaseReport):
                results.append(update)
            show(update, len(results), len(run.cases))
    elapsed = time.monotonic() - started
    return assemble(resolved(specs), results, environment or Environment(), elapsed)
