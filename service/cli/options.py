"""Options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import SetupError

if TYPE_CHECKING:
    from ..context import Service

SpecFile = Annotated[
    Path,
    typer.Argument(metavar="SPEC", help="A JSON or YAML file, or - for standard input."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, and nothing else, to stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
RequiredLabels = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A label that the worker must have.")
]
DataDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where the embedded database is.  [default: .parity]"),
]


def check_output(output: Path) -> None:
    """Call this before the work, which may take minutes, so that a bad path fails at once."""
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise SetupError(f"--output: Cannot write {output}. Name a file in a folder that exists.")


def service_at(data_dir: Path | None, *, create: bool = True) -> "Service":
    """For commands that work on the store directly."""
    from ..settings import Settings, read_settings
    from ..startup import open_service

    settings = read_settings(Settings, data_dir=data_dir)
    if not create and settings.database_url is None and not settings.database_file.exists():
        raise SetupError(
            f"There is no database in {settings.data_dir}. Name the service's with --data-dir or "
            "PARITY_DATABASE_URL."
        )
    return open_service(settings)
