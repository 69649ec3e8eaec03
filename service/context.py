"""What the API, a worker and the commands all hold: the settings and the open store."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event

from sqlalchemy import Connection

from .jobs.records import Job
from .settings import Settings
from .store.database import Database


@dataclass
class Service:
    settings: Settings
    database: Database
    #: Each is called once for a job, inside the transaction that makes it done or cancelled.
    finish_hooks: list[Callable[["Service", Connection, Job], None]] = field(default_factory=list)
    #: Shortcuts within one process; other processes learn the same things by polling.
    on_enqueued: list[Callable[[str], None]] = field(default_factory=list)
    on_finished: list[Callable[[str], None]] = field(default_factory=list)
    #: None unless this process has a worker; set once that has announced itself.
    worker_ready: Event | None = None


def open_service(settings: Settings) -> Service:
    """Connect, bring the schema up to date, and attach the forges."""
    from .forges.hooks import on_finish  # The forges import this module.

    database = Database(settings)
    database.migrate()
    return Service(settings, database, finish_hooks=[on_finish])
