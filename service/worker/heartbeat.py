"""Workers' heartbeats. DBOS recovers a dead worker's workflows, but cannot tell that it died."""

import socket
import time
from collections.abc import Collection

import sqlalchemy as sa
from dbos import DBOS

from ..context import Service
from ..jobs.routing import list_workers
from ..logs import log
from ..store.columns import now
from ..store.records import Offer
from ..store.tables import workers
from ..store.workflows import Assignment, assignments


class Heartbeat:
    def __init__(self, service: Service, worker_id: str, pool: str, offer: Offer) -> None:
        self.service, self.id, self.pool, self.offer = service, worker_id, pool, offer
        self.draining = False
        self._started_at = now()
        self._healthy_since = self._last_beat = time.monotonic()
        self._undelivered: set[Assignment] = set()

    def beat(self) -> None:
        columns = {
            "host": socket.gethostname(),
            "pool": self.pool,
            "offer": self.offer.model_dump(),
            "draining": self.draining,
            "started_at": self._started_at,
            "heartbeat": self.service.database.clock,
        }
        with self.service.database.write() as connection:
            update = workers.update().where(workers.c.id == self.id)
            if not connection.execute(update.values(columns)).rowcount:
                connection.execute(workers.insert().values(id=self.id, **columns))
        if not self._is_recent:
            self._healthy_since = time.monotonic()
        self._last_beat = time.monotonic()
        if self.service.settings.health_file:
            self.service.settings.health_file.touch()

    @property
    def _is_recent(self) -> bool:
        return time.monotonic() - self._last_beat < self.service.settings.worker_timeout / 2

    def leave(self) -> None:
        with self.service.database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == self.id))

    def report_to_dbos(self, active: Collection[str]) -> None:
        """Tell it what is not running, although it thinks so. `active` has our own workflows."""
        # After an outage or our own pause, every worker looks dead. Give them time to report first.
        timeout = self.service.settings.worker_timeout
        if not self._is_recent or time.monotonic() - self._healthy_since < timeout:
            return
        with self.service.database.read() as connection:
            started = [each for each in assignments(connection) if each.worker_id]
            everyone = list_workers(self.service, connection)
        live = {worker.id for worker in everyone if worker.live} | {self.id}
        if dead := sorted({str(each.worker_id) for each in started} - live):
            log.warning("No heartbeat from %s: its work is queued again", ", ".join(dead))
            DBOS.recover_workflows(dead)
        if any(worker.id not in live for worker in everyone):
            silence = self.service.database.clock - workers.c.heartbeat
            with self.service.database.write() as connection:
                connection.execute(sa.delete(workers).where(silence >= timeout))
        # If the connection is cut as DBOS takes a workflow for us, it is ours and never starts.
        absent = {a for a in started if a.worker_id == self.id and a.workflow_id not in active}
        for each in absent & self._undelivered:
            log.warning("Workflow %s never arrived: it is queued again", each.workflow_id)
            DBOS.cancel_workflow(each.workflow_id)
        self._undelivered = absent
