"""Tasks that repeat in the background of every API and worker process."""

import threading
from collections.abc import Callable
from datetime import timedelta

from sqlalchemy.exc import SQLAlchemyError

from .context import Service
from .forges.deliveries import resume_deferred
from .forges.statuses import send_statuses
from .jobs.history import standings
from .jobs.retention import delete_abandoned_uploads
from .logs import log
from .notify.callbacks import send_callbacks
from .settings import WebhookSettings
from .store.columns import now
from .store.database import reason
from .store.tables import deliveries, messages

# Much longer than the week in which a forge can redeliver, and than the outbox's retries.
_KEPT = timedelta(days=30)


def start_background_tasks(
    service: Service, settings: WebhookSettings, stopped: threading.Event
) -> None:
    # Separate threads, so that a slow receiver of callbacks cannot delay a commit's status.
    repeat(0.5, stopped, lambda: send_statuses(service))
    repeat(0.5, stopped, lambda: send_callbacks(service, settings))
    repeat(0.5, stopped, lambda: _refresh_standings(service, stopped))
    repeat(2, stopped, lambda: resume_deferred(service))
    repeat(60, stopped, lambda: delete_abandoned_uploads(service))
    repeat(3600, stopped, lambda: _delete_old_webhooks(service))


def repeat(seconds: float, stopped: threading.Event, *tasks: Callable[[], object]) -> None:
    """Run `tasks` in a new thread, now and after each pause of `seconds`. Errors are logged."""

    def loop() -> None:
        while not stopped.is_set():
            for task in tasks:
                try:
                    task()
                except SQLAlchemyError as error:
                    log.warning("The database failed: %s", reason(error))
                except Exception:
                    if not stopped.is_set():
                        log.exception("A background task failed")
            stopped.wait(seconds)

    threading.Thread(target=loop, daemon=True).start()


def _refresh_standings(service: Service, stopped: threading.Event) -> None:
    # The pause lets other writers in: SQLite's retry every 0.1 s, and are not served in turn.
    while standings.refresh(service.database) and not stopped.wait(0.1):
        pass


def _delete_old_webhooks(service: Service) -> None:
    cutoff = now() - _KEPT
    with service.database.write() as connection:
        handled = deliveries.c.outcome != "deferred"
        connection.execute(deliveries.delete().where(handled, deliveries.c.received_at < cutoff))
        sent = messages.c.state != "waiting"
        connection.execute(messages.delete().where(sent, messages.c.created_at < cutoff))
