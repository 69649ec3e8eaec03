"""Options that several commands take."""

import sys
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
JobFile = Annotated[
    Path,
    typer.Argument(
        metavar="SPEC",
        help="A JSON or YAML file, or - for standard input. Or KernelBench's tasks: a file, or a "
        "folder that may hold the solutions too.",
    ),
]
Solutions = Annotated[
    Path | None, typer.Argument(metavar="[SOLUTIONS]", help="For KernelBench: a file or a folder.")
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


def service_at(
    data_dir: Path | None, *, create: bool = True, anew: bool = False, same_port: bool = False
) -> "Service":
    """For commands that work on the store directly. `anew`: a new one is what is wanted.

    Raises `SetupError` if no running service uses the database, and it seems that one was meant:
    any, if the database was not named; or, with `same_port`, one on the port of these settings.
    """
    from ..settings import Settings, read_settings
    from ..startup import open_service
    from ..store.database import Database
    from .running import running_services

    settings = read_settings(Settings, data_dir=data_dir)
    if anew:
        return open_service(settings)
    folder = settings.database_file.parent
    is_new = settings.database_url is None and not settings.database_file.exists()
    advice = "Name the service's with --data-dir or PARITY_DATABASE_URL."
    if is_new and not create:
        raise SetupError(f"There is no database in {folder}. {advice}")
    named = settings.database_url is not None or "data_dir" in settings.model_fields_set
    if same_port or not named:
        database = None if is_new else Database(settings)
        running = running_services(database, wait=not (named or is_new))
        meant = [each for each in running if not named or settings.port in (each.ports or ())]
        if meant and not any(each.uses_database for each in running):
            other = "set PARITY_PORT to its port" if named else "name its database"
            raise SetupError(
                f"Nothing was done: the running service, {meant[0]}, does not use "
                f"{database.name if database else folder}. {advice} For a second service, {other}."
            )
    if is_new:
        print(f"warning: Creating a new database in {folder}.", file=sys.stderr)
    return open_service(settings)
