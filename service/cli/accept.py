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
    case: Annotated[
        int | None,
        typer.Option(metavar="INDEX", help="Whose difference. Default: the first case that fails."),
    ] = None,
) -> None:
    """Let one known difference pass. Any other still fails."""
    from parity.core.errors import SpecError
    from parity.report.accepted import file_text, merged, read_accepted
    from parity.report.accepting import described, to_accept, why_not

    check_output(output)
    if (read := read_report(report)) is None:
        raise SpecError.at("", f"{report} is not a report. Write one with `parity run --json`.")
    new = merged((by_case := to_accept(read.cases, reason, case)).values())
    earlier = read_accepted(output, "--output") if output.exists() else []
    output.write_text(file_text(merged([*earlier, *new])), encoding="utf-8")
    for difference in new:
        typer.echo(f"Accepted: {described(difference)}")
    for each in read.cases:
        if each.verdict == "fail" and each.index not in by_case:
            other = each.difference and f"{described(each.difference)} Use --case {each.index}."
            typer.echo(f"Not accepted, in {each.name}: {other or why_not(each)}")
    typer.echo(f"Wrote {output}. Use it as  accepted: {output}")
