"""`parity serve` and `parity worker`."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import SetupError
from .options import DataDir

if TYPE_CHECKING:
    from ..settings import Settings

Slots = Annotated[int | None, typer.Option(metavar="N", help="Jobs at once.  [default: 1]")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME", help="A label that jobs can ask for.")
]
Folders = Annotated[
    list[Path] | None,
    typer.Option("--allow", metavar="DIR", help="A folder whose code and files specs may name."),
]
RunUploads = Annotated[
    bool, typer.Option("--run-uploads", help="Run the code that is sent with specs, in a sandbox.")
]


def serve(
    host: Annotated[str | None, typer.Option(metavar="H", help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="[default: 8000]")] = None,
    data_dir: DataDir = None,
    allow: Folders = None,
    slots: Slots = None,
    label: Labels = None,
    run_uploads: RunUploads = False,
    with_worker: Annotated[
        bool, typer.Option("--worker/--no-worker", help="Also run jobs in this process.")
    ] = True,
) -> None:
    """Serve the API and the dashboard, with a worker."""
    settings = _settings(
        host=host,
        port=port,
        data_dir=data_dir,
        allowed_folders=allow,
        slots=slots,
        labels=label,
        run_uploads=run_uploads or None,
    )
    listener = _bind(settings)
    settings = settings.model_copy(update={"port": listener.getsockname()[1]})
    _run(settings, listener, with_worker)


def worker(
    data_dir: DataDir = None,
    allow: Folders = None,
    slots: Slots = None,
    label: Labels = None,
    run_uploads: RunUploads = False,
) -> None:
    """Run jobs from the database that PARITY_DATABASE_URL names."""
    settings = _settings(
        data_dir=data_dir,
        allowed_folders=allow,
        slots=slots,
        labels=label,
        run_uploads=run_uploads or None,
    )
    _run(settings, None, with_worker=True)


def _settings(**options: object) -> "Settings":
    from ..doctor import unknown_variables
    from ..logs import configure_logging, log
    from ..settings import Settings, read_settings

    settings = read_settings(Settings, **options)
    configure_logging(settings)
    for message in unknown_variables():
        log.warning(message)
    for folder in settings.allowed_folders:
        if not folder.expanduser().is_dir():
            raise SetupError(
                f"{folder} is not a folder. Correct --allow or PARITY_ALLOWED_FOLDERS."
            )
    return settings


def _bind(settings: "Settings") -> socket.socket:
    """Bound but not yet listening, so that a port in use is reported before anything starts."""
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    except (OSError, UnicodeError, TypeError) as error:
        raise SetupError(
            f"Cannot listen on {settings.host} port {settings.port}: "
            f"{getattr(error, 'strerror', error)}. Choose another with --host and --port."
        ) from None
    return listener


def _run(settings: "Settings", listener: socket.socket | None, with_worker: bool) -> None:
    from ..isolation.processes import WarmParent, job_environment
    from ..worker.machine import job_threads

    parent = None
    if with_worker:  # First, so that torch is imported while the rest starts.
        environment = job_environment(job_threads(settings), settings.job_variables)
        parent = WarmParent(environment, keep_spare=True)
    try:
        from ..process import Process
        from ..startup import open_service

        Process(open_service(settings), listener, parent).run()
    finally:
        if parent:
            parent.close()
