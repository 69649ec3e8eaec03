"""Opens the `Service` for a process or a command."""

from .context import Service
from .forges.statuses import queue_final_status
from .jobs.history.index import index_older_jobs
from .notify.callbacks import queue_callbacks
from .settings import Settings
from .store.database import Database


def open_service(settings: Settings) -> Service:
    """Connect to the database, migrate it, and register what must happen when a job ends."""
    database = Database(settings)
    database.migrate()
    index_older_jobs(database)
    return Service(settings, database, finish_hooks=[queue_final_status, queue_callbacks])
