"""The state that the API, a worker and the commands share: settings and the open database."""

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
    #: Listeners in this process only, to save a wait. Other processes find out by polling.
    on_enqueued: list[Callable[[str], None]] = field(default_factory=list)
    on_finished: list[Callable[[str], None]] = field(default_factory=list)
    #: None if this process has no worker. Set once the worker takes jobs.
    worker_ready: Event | None = None
