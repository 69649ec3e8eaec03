"""A worker: registers itself, runs shards and background tasks, and drains before it stops."""

import fcntl
import itertools
import secrets
import shutil
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from dbos import DBOS, DBOSPortableJSONSerializer
from sqlalchemy.exc import SQLAlchemyError

from ..background import repeat, start_background_tasks
from ..context import Service
from ..errors import SetupError
from ..isolation.processes import WarmParent
from ..isolation.supervisor import ProcessDied, find_environment
from ..jobs.planning import digest
from ..jobs.retention import expire
from ..jobs.routing import dispatch
from ..jobs.started_shard import ShardLost, StartedShard, start_shard
from ..logs import job_context, log
from ..settings import WebhookSettings, read_settings
from ..store.workflows import WORKFLOW, WORKFLOW_VERSION
from .attempt import Interrupted, ShardAttempt, retry_outages
from .heartbeat import Heartbeat
from .machine import make_offer
from .sandboxes import usable_sandbox

# Work from another process waits half of this on average. Polling takes 3% of a core when idle. On
# SQLite, work mostly comes from this process, which wakes the queue.
_POLL_SECONDS, _SQLITE_POLL_SECONDS = 0.1, 0.5
_EXPIRY_SECONDS = 3600


class Worker:
    def __init__(self, service: Service, parent: WarmParent) -> None:
        self.service, self.parent = service, parent
        self.ready = service.worker_ready = threading.Event()
        #: Set to stop waiting for the running shards, which are then requeued.
        self.interrupt = threading.Event()
        self._stopped = threading.Event()
        self._active: set[str] = set()
        self._open_files = ExitStack()
        self._heartbeat: Heartbeat | None = None
        self._slots: dict[int, StartedShard] = {}
        self._sandbox = usable_sandbox(service)
        self.id = self._choose_id()

    def _choose_id(self) -> str:
        """No two live processes may share an id. On SQLite, the process that holds a file lock
        always gets the same id, so after a restart DBOS recovers its shards at once."""
        if file := self.service.database.file:
            lock = self._open_files.enter_context(Path(f"{file}.lock").open("w"))  # noqa: SIM115
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return "embedded"
        return f"{socket.gethostname()}-{secrets.token_hex(4)}"

    def start(self) -> None:
        """Returns once it takes work, which is after torch has been imported."""
        retry_outages(lambda: DBOS.migrate(self.service.database.secret_url), self.interrupt)
        try:
            offer = make_offer(
                self.service.settings, find_environment(self.parent), sandbox=bool(self._sandbox)
            )
        except ProcessDied as error:
            raise SetupError(f"The worker cannot run jobs. {error}") from None
        pool = f"pool-{digest(offer.model_dump())[:12]}"
        heartbeat = Heartbeat(self.service, self.id, pool, offer)
        # First, or another worker would take what DBOS starts here for a dead worker's.
        retry_outages(heartbeat.beat, self.interrupt)
        self._launch(heartbeat)
        self._heartbeat = heartbeat
        beat, stopped = self.service.settings.worker_timeout / 6, self._stopped
        repeat(beat, stopped, heartbeat.beat)
        repeat(min(beat, 2), stopped, lambda: heartbeat.report_to_dbos(self._active))
        repeat(min(beat, 1), stopped, lambda: dispatch(self.service))
        repeat(_EXPIRY_SECONDS, stopped, lambda: expire(self.service))
        start_background_tasks(self.service, read_settings(WebhookSettings), stopped)
        self.parent.warm_up_spare()
        self.ready.set()
        log.info("Worker %s is ready, with %s", self.id, ", ".join(offer.devices))

    def _launch(self, heartbeat: Heartbeat) -> None:
        database = self.service.database
        DBOS(
            config={
                "name": "parity",
                "system_database_url": database.secret_url,
                "system_database_engine": None
                if database.is_sqlite
                else database.postgres_engine(),
                "application_version": WORKFLOW_VERSION,
                "executor_id": self.id,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
                # No workflow here waits for a message, and listening would outlast the deadline.
                "use_listen_notify": False,
                "sys_db_pool_size": 4 + heartbeat.offer.slots,
            }
        )

        # DBOS's own limit on starts would end it with no report, so the attempt has a lower one.
        @DBOS.workflow(name=WORKFLOW)
        def run_shard(job_id: str, workflow_id: str) -> None:
            DBOS.run_step({"name": "attempt"}, self._run_shard, heartbeat, job_id, workflow_id)

        # Before the launch: a running DBOS looks for new queues only once a second.
        self.service.database.queue.register_queue(
            heartbeat.pool,
            worker_concurrency=heartbeat.offer.slots,
            polling_interval_sec=_SQLITE_POLL_SECONDS if database.is_sqlite else _POLL_SECONDS,
        )
        DBOS.listen_queues([heartbeat.pool])
        DBOS.launch()
        self.service.on_enqueued.append(self._wake)

    def _run_shard(self, heartbeat: Heartbeat, job_id: str, workflow_id: str) -> None:
        self._active.add(workflow_id)
        with job_context(job_id):
            try:
                shard = retry_outages(
                    lambda: start_shard(self.service, job_id, workflow_id, self.id), self.interrupt
                )
                if shard is not None:
                    self._attempt(heartbeat, shard)
            except ShardLost:
                log.info("Dropped: it was cancelled, or has gone to another worker")
            except Interrupted:
                log.info("Left for another worker, or for a restart")
            except Exception:
                log.exception("The worker failed; the job will be queued again")
                self.interrupt.wait(1)
            finally:
                self._active.discard(workflow_id)
        dispatch(self.service)
        if not self._active:
            self.parent.warm_up_spare()
        threading.Thread(target=self._wake_once_free, args=[heartbeat.pool], daemon=True).start()

    def _attempt(self, heartbeat: Heartbeat, shard: StartedShard) -> None:
        log.info("Started on %s (start %d)", self.id, shard.assignment.starts)
        folder = self.parent.scratch / secrets.token_hex(8)
        # `setdefault` is atomic, so no two threads take one slot.
        slot = next(n for n in itertools.count() if self._slots.setdefault(n, shard) is shard)
        try:
            if heartbeat.draining:
                raise Interrupted
            ShardAttempt(
                shard, self.parent, heartbeat.offer, self._sandbox, folder, self.interrupt, slot
            ).run()
        except Interrupted:
            with suppress(SQLAlchemyError):
                shard.release()
            raise
        finally:
            del self._slots[slot]
            shutil.rmtree(folder, ignore_errors=True)

    def _wake(self, pool: str) -> None:
        if (me := self._heartbeat) and pool == me.pool and not me.draining:
            DBOS.wake_queue(pool)

    def _wake_once_free(self, pool: str) -> None:
        """DBOS frees the slot just after our step returns, but does not poll then. Wake it."""
        for pause in (0.005, 0.01, 0.02):
            time.sleep(pause)
            self._wake(pool)

    def drain(self) -> None:
        """Take no more work, let what is running finish within the drain timeout, and leave."""
        if heartbeat := self._heartbeat:
            heartbeat.draining = True
            with suppress(SQLAlchemyError):
                heartbeat.beat()
            if self._active:
                log.info("Draining: waiting for %d running", len(self._active))
            timeout = self.service.settings.drain_timeout
            # This stops the queue's polling at once, and the rest of DBOS after the workflows.
            stop = {"workflow_completion_timeout_sec": int(timeout) + 10}
            threading.Thread(target=DBOS.destroy, kwargs=stop, daemon=True).start()
            self._wait_until_idle(timeout, self.interrupt)
            self.interrupt.set()
            self._wait_until_idle(5, self._stopped)
            self._stopped.set()
            with suppress(SQLAlchemyError):
                heartbeat.leave()
            dispatch(self.service)
        self.parent.close()
        self._open_files.close()

    def _wait_until_idle(self, seconds: float, unless: threading.Event) -> None:
        deadline = time.monotonic() + seconds
        while self._active and time.monotonic() < deadline and not unless.wait(0.02):
            pass
