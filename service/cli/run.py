"""`parity run`."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ..errors import SetupError
from .options import AsJson, JobFile, Quiet, Solutions
from .outputs import Html, Junit, Markdown, Outputs

if TYPE_CHECKING:
    from parity.report.schema import Report
    from parity.spec.schema import Spec


def run(
    spec: JobFile,
    solutions: Solutions = None,
    as_json: AsJson = False,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    quiet: Quiet = False,
) -> None:
    """Run a spec on this machine."""
    from parity.spec.paths import anchored

    specs, folder = read_specs(spec, solutions)
    specs = [anchored(each, folder) for each in specs]
    outputs = Outputs(as_json=as_json, html=html, junit=junit, markdown=markdown)
    outputs.check()
    try:
        outputs.deliver(run_here(specs, quiet))
    except KeyboardInterrupt as interrupt:
        if (report := getattr(interrupt, "report", None)) and report.cases:
            with suppress(typer.Exit):  # The exit status stays that of an interrupt.
                outputs.deliver(report)
        raise


def read_specs(path: Path, solutions: Path | None = None) -> tuple[list["Spec"], Path]:
    """The specs as written, and the folder that their relative paths start from."""
    from parity.spec.loading import parse_specs, read_file
    from parity.spec.reader import MAX_BYTES

    if solutions or path.suffix == ".py" or os.path.isdir(path):  # noqa: PTH112 (never raises)
        return _kernelbench_specs(path, solutions), Path.cwd()
    if str(path) == "-":
        return parse_specs(sys.stdin.buffer.read(MAX_BYTES + 1)), Path.cwd()
    return parse_specs(read_file(path)), path.absolute().parent


def _kernelbench_specs(tasks: Path, solutions: Path | None) -> list["Spec"]:
    from parity.spec.kernelbench import pair_files
    from parity.spec.loading import specs_from_data

    if solutions is None and not tasks.is_dir():
        raise SetupError(f"Name its solution too: {tasks} mine.py. Or name a JSON or YAML spec.")
    specs, unsolved = pair_files(tasks, solutions)
    if unsolved:
        listed = ", ".join(map(str, unsolved[:5])) + f" and {len(unsolved) - 5} more" * bool(
            unsolved[5:]
        )
        print(f"warning: No solution was found for {listed}.", file=sys.stderr)
    return specs_from_data(specs)


def run_here(specs: list["Spec"], quiet: bool) -> "Report":
    """Run in a child process, as a worker does. The user's code then cannot write to our stdout or
    choose our exit status, and a crash becomes an error in the report."""
    from ..isolation.processes import WarmParent

    with closing(WarmParent(os.environ)) as parent:
        # Imported only now, while the parent imports torch.
        from ..worker.local import run_locally
        from .progress import ProgressLine

        with closing(ProgressLine(quiet)) as progress:
            return run_locally(parent, specs, progress.show)
