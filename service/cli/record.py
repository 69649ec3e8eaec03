"""`parity record`."""

from pathlib import Path
from typing import Annotated

import typer

from parity.core.errors import SpecError

from .options import SpecFile, check_output
from .run import read_specs


def record(
    spec: SpecFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")] = Path(
        "reference.parity"
    ),
) -> None:
    """Record a spec's reference, to compare against elsewhere."""
    from parity.report.figures import plural, size
    from parity.spec.paths import anchored

    specs, folder = read_specs(spec)
    if len(specs) > 1:
        raise SpecError.at("", f"The file has {len(specs)} specs, and a bundle records one.")
    check_output(output)
    ready = anchored(specs[0], folder)

    from parity import recording

    trials = recording.record(ready, output)
    typer.echo(f"Wrote {output}: {plural(trials, 'trial')}, {size(output.stat().st_size)}.")
    typer.echo(f"Use it as  reference: {{bundle: {output}}}")
