"""What the rest of the service calls on the forges."""

from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection

from parity.errors import Refusal
from parity.spec.schema import Spec

from ..context import Service
from ..jobs.records import Job


def prepare(service: Service, job: Job, folder: Path) -> list[Spec]:
    """Put the files of `job.source` in the empty `folder`, and return its specs as written."""
    raise Refusal("This worker cannot fetch a commit.")


def on_finish(service: Service, connection: Connection, job: Job) -> None:
    """Called inside the transaction that makes a job done or cancelled."""


def background_tasks(service: Service) -> list[tuple[float, Callable[[], object]]]:
    """What each worker repeats, with the seconds between two rounds."""
    return []
