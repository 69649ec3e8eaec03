"""`parity accept`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import check_output
from .reports import read_report


def accept(
    report: Annotated[
        Path, typer.Argument(metavar="REPORT", help="A failing report, from `parity run --json`.")
    ],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why the difference is acceptable.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write, or to add to.")
    ] = Path("known.json"),
) -> None:
    """Record a report's difference, so that it passes until it grows."""
    from parity.core.errors import SpecError
    from parity.report.accepted import file_text, merged, read_accepted
    from parity.report.accepting import described, to_accept, why_not

    check_output(output)
    if (read := read_report(report)) is None:
        raise SpecError.at("", f"{report} is not a report. Write one with `parity run --json`.")
    new = merged(to_accept(read.cases, reason))
    earlier = read_accepted(output, "--output") if output.exists() else []
    output.write_text(file_text(merged([*earlier, *new])), encoding="utf-8")
    for difference in new:
        typer.echo(f"Accepted: {described(difference)}")
    for case in read.cases:
        if case.verdict == "fail" and case.difference is None:
            typer.echo(f"Not accepted, in {case.name}: {why_not(case)}")
    typer.echo(f"Wrote {output}. Use it as  accepted: {output}")
