"""What the rest of the service calls on the forges."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from parity.core.errors import Refusal
from parity.spec.schema import Spec

from ..context import Service
from ..jobs.records import Job
from ..settings import read_settings
from ..store.columns import now
from .callbacks import notify
from .checkout import check_out
from .deliveries import resume_deferred
from .repositories import find_repository
from .sender import send_due
from .settings import ForgeSettings
from .source import Source
from .statuses import announce
from .suite import read_suite
from .tables import deliveries, messages

# Well past the week for which a forge can redeliver, and past our own last retry.
_KEPT = timedelta(days=30)


def prepare(service: Service, job: Job, folder: Path) -> list[Spec]:
    """Put the files of `job.source` in the empty `folder`, and return its specs."""
    source = Source.model_validate(job.source)
    with service.database.read() as connection:
        repository = find_repository(connection, source.repository)
    if repository is None:
        raise Refusal(f"{source.repository} is no longer registered.")
    check_out(repository, source, folder, read_settings(ForgeSettings).fetch_timeout)
    return read_suite(folder, repository.spec, service.settings.allowed_folders)


def on_finish(service: Service, connection: Connection, job: Job) -> None:
    """Called inside the transaction that makes a job done or cancelled."""
    source = Source.of(job)
    if source and (repository := find_repository(connection, source.repository)):
        announce(connection, repository, job)
    notify(connection, job)


def background_tasks(service: Service) -> list[tuple[float, Callable[[], object]]]:
    """What each worker and each API repeats, with the seconds between two rounds. Statuses and
    callbacks are apart, so that a slow receiver of callbacks holds up no merge."""
    settings = read_settings(ForgeSettings)
    return [
        (0.5, partial(send_due, service, settings, "status")),
        (0.5, partial(send_due, service, settings, "callback")),
        (2, partial(resume_deferred, service)),
        (3600, partial(_forget_old, service)),
    ]


def _forget_old(service: Service) -> None:
    cutoff = now() - _KEPT
    with service.database.write() as connection:
        settled = deliveries.c.outcome != "deferred"
        connection.execute(deliveries.delete().where(settled, deliveries.c.received_at < cutoff))
        sent = messages.c.state != "waiting"
        connection.execute(messages.delete().where(sent, messages.c.created_at < cutoff))
