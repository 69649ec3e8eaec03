"""Options that several commands take."""

import sys
from itertools import pairwise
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


def service_at(data_dir: Path | None, *, create: bool = True, anew: bool = False) -> "Service":
    """For commands that work on the store directly. `anew`: a new one is what is wanted."""
    from ..settings import Settings, read_settings
    from ..startup import open_service

    settings = read_settings(Settings, data_dir=data_dir)
    if not anew and settings.database_url is None and not settings.database_file.exists():
        folder, named = settings.database_file.parent, "data_dir" in settings.model_fields_set
        if not create or (not named and _is_serving_elsewhere()):
            raise SetupError(
                f"There is no database in {folder}. Name the service's with --data-dir or "
                "PARITY_DATABASE_URL." + " To start a new one, name its folder." * create
            )
        print(
            f"warning: Creating a new database in {folder}. A service that is already running "
            "does not use it: name that one's with --data-dir or PARITY_DATABASE_URL.",
            file=sys.stderr,
        )
    return open_service(settings)


def _is_serving_elsewhere() -> bool:
    """A token that is made in another database would leave that service open."""
    import psutil

    def serves(words: list[str]) -> bool:
        return any(Path(a).name.startswith("parity") and b == "serve" for a, b in pairwise(words))

    running = (each.info for each in psutil.process_iter(["cmdline", "cwd"]))
    return any(serves(each["cmdline"] or []) and each["cwd"] != str(Path.cwd()) for each in running)
