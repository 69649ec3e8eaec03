"""`parity repro`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parity.core.errors import Refusal, SpecError

from .options import check_output
from .reports import read_report
from .run import read_specs, run_here

if TYPE_CHECKING:
    from parity.report.schema import Report
    from parity.spec.schema import Spec


def repro(
    source: Annotated[
        Path,
        typer.Argument(metavar="SPEC", help="A spec, or a report from `parity run --json`."),
    ],
    case: Annotated[
        int | None, typer.Option(min=0, help="The case's index.  [default: the first to fail]")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "reproduction.zip"
    ),
) -> None:
    """Write a failing case, shrunk, as a zip file for a bug report.

    It holds the spec, the tensors and a script.
    """
    from parity.report.figures import size
    from parity.spec.paths import anchored

    check_output(output)
    specs, folder, report = _read(source)
    spec = _choose([anchored(each, folder) for each in specs], case, report)

    from parity.repro import write_bundle

    with redirect_stdout(sys.stderr):  # Keep the models' own output off stdout.
        written = write_bundle(spec, output)
    typer.echo(f"{written}\n")
    typer.echo(f"Wrote {output} ({size(output.stat().st_size)}); it fails in a fresh process.")
    typer.echo("Unpack it and run  python reproduction/repro.py")


def _read(source: Path) -> tuple[list["Spec"], Path, "Report | None"]:

    from parity.core.registry import MODELS
    from parity.core.settings import canonical
    from parity.spec.loading import specs_from_data

    if (report := read_report(source)) is None:
        return *read_specs(source), None
    documents = report.spec if isinstance(report.spec, list) else [report.spec]
    for model in (each.get("model") for each in documents):
        if isinstance(model, str) and canonical(model) not in MODELS:
            raise SpecError.at(
                "",
                f"The report's model {model!r} is not installed. If the report is from "
                "`parity.compare`, it does not hold its modules: write the case as a spec.",
            )
    return specs_from_data(documents), source.absolute().parent, report


def _choose(specs: list["Spec"], index: int | None, report: "Report | None") -> "Spec":
    from parity.spec.cases import expand

    cases = expand(specs)
    if index is not None and index >= len(cases):
        raise SpecError.at("--case", f"Got {index}; the cases are 0 to {len(cases) - 1}.")
    if index is None and (report or len(cases) > 1):
        quick = [spec.model_copy(update={"diagnose": False}) for spec in specs]
        report = report or run_here(quick, quiet=False)
        index = next((each.index for each in report.cases if each.verdict == "fail"), None)
        if index is None:
            raise Refusal(f"There is nothing to reproduce: no case fails. {report.summary}")
    return cases[index or 0].spec
