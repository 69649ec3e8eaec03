"""`parity doctor`, `backup`, `restore` and `prune`."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .options import AsJson, DataDir, service_at
from .status import ExitStatus

File = Annotated[Path, typer.Argument(metavar="FILE")]


def doctor(data_dir: DataDir = None, as_json: AsJson = False) -> None:
    """Check the settings, the database and the engine."""
    from ..doctor import examine

    found = []
    for each in examine(data_dir):
        found.append(each)
        if not as_json:
            print(f"{each.status:<8}{each.subject:<10}{each.message}", flush=True)
    if as_json:
        print(json.dumps([asdict(each) for each in found], indent=2))
    if any(each.status == "problem" for each in found):
        raise typer.Exit(ExitStatus.ERROR)


def backup(file: File, data_dir: DataDir = None) -> None:
    """Write the whole store to a new file, while it is in use."""
    from parity.report.figures import plural

    from ..store.backup import back_up

    database = service_at(data_dir, create=False).database
    print(f"Wrote {plural(back_up(database, file), 'job')} from {database.name} to {file}.")
    if (key := database.vault.file) and key.exists():
        print(f"It lacks the key to the repositories' tokens. Keep a copy of {key} apart from it.")


def restore(file: File, data_dir: DataDir = None) -> None:
    """Read a backup into an empty SQLite or Postgres database."""
    from parity.report.figures import plural

    from ..store import backup
    from ..store.vault import missing_key, without_key

    database = service_at(data_dir, anew=True).database
    print(f"Restored {plural(backup.restore(database, file), 'job')} to {database.name}.")
    with database.read() as connection:
        if unreadable := without_key(connection):
            print(missing_key(unreadable))


def prune(
    days: Annotated[float, typer.Option(min=0, max=36500, help="Keep what is younger than this.")],
    data_dir: DataDir = None,
) -> None:
    """Delete old finished jobs and unused uploads."""
    from parity.report.figures import plural

    from ..jobs import retention

    if math.isnan(days):
        raise typer.BadParameter("nan is not a number of days.", param_hint="--days")
    jobs, uploads = retention.prune(service_at(data_dir, create=False), days)
    print(f"Deleted {plural(jobs, 'job')} and {plural(uploads, 'upload')}.")
