"""What the API, a worker and the commands all hold: the settings and the open store."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event

from sqlalchemy import Connection

from .settings import Settings
from .store.database import Database
from .store.records import Job


@dataclass
class Service:
    settings: Settings
    database: Database
    #: Each is called once for a job, inside the transaction that makes it done or cancelled.
    finish_hooks: list[Callable[[Connection, Job], None]] = field(default_factory=list)
    #: Shortcuts within one process; other processes learn the same things by polling.
    on_enqueued: list[Callable[[str], None]] = field(default_factory=list)
    on_finished: list[Callable[[str], None]] = field(default_factory=list)
    #: None unless this process has a worker; set once that has announced itself.
    worker_ready: Event | None = None
