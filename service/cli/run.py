"""`parity run`."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from .options import AsJson, Quiet, SpecFile
from .outputs import Html, Junit, Markdown, Outputs
from .progress import ProgressLine, activity

if TYPE_CHECKING:
    from parity.report.schema import Report
    from parity.spec.schema import Spec


def add_commands(app: typer.Typer) -> None:
    app.command()(run)


def run(
    spec: SpecFile,
    as_json: AsJson = False,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    quiet: Quiet = False,
) -> None:
    """Run a spec on this machine."""
    from parity.spec.paths import anchored

    specs, folder = read_specs(spec)
    specs = [anchored(each, folder) for each in specs]
    outputs = Outputs(as_json=as_json, html=html, junit=junit, markdown=markdown)
    outputs.check()
    outputs.deliver(run_here(specs, ProgressLine(quiet)))


def read_specs(path: Path) -> tuple[list["Spec"], Path]:
    """The specs as written, and the folder that their relative paths start from."""
    from parity.spec.loading import parse_specs, read_file
    from parity.spec.reader import MAX_BYTES

    if str(path) == "-":
        return parse_specs(sys.stdin.buffer.read(MAX_BYTES + 1)), Path.cwd()
    return parse_specs(read_file(path)), path.absolute().parent


def run_here(specs: list["Spec"], progress: ProgressLine) -> "Report":
    """In a process of its own, as on a worker: users' code can then neither write to our stdout
    nor choose our exit status, and a crash is a report."""
    from ..isolation.processes import WarmParent

    with closing(WarmParent(os.environ)) as parent:
        from parity.report.assembly import assemble, resolved
        from parity.report.progress import Stage
        from parity.report.schema import CaseReport, Environment

        from ..isolation.supervisor import Limits, Run
        from ..jobs.needs import check_memory
        from ..settings import Settings, read_settings

        settings = read_settings(Settings)
        timeout = settings.job_timeout if "job_timeout" in settings.model_fields_set else None
        limits = Limits(timeout, settings.job_memory)
        job = Run(parent=parent, specs=specs, folder=Path.cwd(), limits=limits)
        check_memory(job.cases, settings.max_case_memory, "PARITY_MAX_CASE_MEMORY")
        total, environment, started = len(job.cases), Environment(), time.monotonic()
        results: list[CaseReport] = []
        progress.say(f"Running {total} cases" if total > 1 else f"Running {job.cases[0].name}")
        for update in job.updates(range(total)):
            if isinstance(update, bytes) and update:
                progress.clear()
                sys.stderr.buffer.write(update)
                sys.stderr.buffer.flush()
            elif isinstance(update, Environment):
                environment, started = update, started if results else time.monotonic()
            elif isinstance(update, Stage):
                doing = activity(update.side, update.stage, update.probe)
                progress.status(f"[{len(results) + 1}/{total}] {doing}")
            elif isinstance(update, CaseReport):
                results.append(update)
                if total > 1:
                    progress.say(f"[{len(results)}/{total}] {update.verdict:<5} {update.name}")
    progress.clear()
    return assemble(resolved(specs), results, environment, time.monotonic() - started)
