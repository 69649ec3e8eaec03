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

from ..background import repeat, start_webhook_tasks
from ..context import Service
from ..errors import SetupError
from ..isolation.processes import WarmParent
from ..isolation.supervisor import ProcessDied, find_environment
from ..jobs.leases import Lease, LeaseLost, take_lease
from ..jobs.planning import digest
from ..jobs.retention import expire
from ..jobs.routing import WORKFLOW, WORKFLOW_VERSION, dispatch
from ..logs import job_context, log
from ..settings import WebhookSettings, read_settings
from .attempt import MAX_STARTS, Interrupted, ShardAttempt, retry_outages
from .machine import make_offer
from .membership import Membership

# Work from another process waits half of this on average. Polling takes 3% of a core when idle.
_POLL_SECONDS = 0.1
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
        self._membership: Membership | None = None
        self._slots: dict[int, Lease] = {}
        self.id = self._choose_id()

    def _choose_id(self) -> str:
        """No two live processes may share an id. On SQLite, the process that holds a file lock
        always gets the same id, so after a restart it can requeue its own shards at once."""
        database = self.service.database
        if database.is_sqlite:
            lock = self._open_files.enter_context(Path(f"{database.url.database}.lock").open("w"))  # noqa: SIM115
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return "embedded"
        return f"{socket.gethostname()}-{secrets.token_hex(4)}"

    def start(self) -> None:
        """Returns once it takes work, which is after torch has been imported."""
        retry_outages(lambda: DBOS.migrate(self.service.database.secret_url), self.interrupt)
        try:
            offer = make_offer(self.service.settings, find_environment(self.parent))
        except ProcessDied as error:
            raise SetupError(f"The worker cannot run jobs. {error}") from None
        pool = f"pool-{digest(offer.model_dump())[:12]}"
        membership = Membership(self.service, self.id, pool, offer)
        retry_outages(membership.requeue_own_shards, self.interrupt)
        self._launch(membership)
        self._membership = membership
        retry_outages(membership.heartbeat, self.interrupt)
        beat, stopped = self.service.settings.worker_timeout / 6, self._stopped
        repeat(beat, stopped, membership.heartbeat)

        def requeue_stranded() -> None:
            membership.requeue_stranded_shards(set(self._active))

        repeat(min(beat, 2), stopped, membership.recover_dead_workers, requeue_stranded)
        repeat(min(beat, 1), stopped, lambda: dispatch(self.service))
        repeat(_EXPIRY_SECONDS, stopped, lambda: expire(self.service))
        start_webhook_tasks(self.service, read_settings(WebhookSettings), stopped)
        self.parent.warm_up_spare()
        self.ready.set()
        log.info("Worker %s is ready, with %s", self.id, ", ".join(offer.devices))

    def _launch(self, membership: Membership) -> None:
        DBOS(
            config={
                "name": "parity",
                "system_database_url": self.service.database.secret_url,
                "application_version": WORKFLOW_VERSION,
                "executor_id": self.id,
                "serializer": DBOSPortableJSONSerializer(),
                "sys_db_idle_transaction_timeout_sec": max(
                    self.service.settings.worker_timeout, 10
                ),
                "log_level": "WARNING",
                "sys_db_pool_size": 4 + membership.offer.slots,
            }
        )

        # DBOS allows MAX_STARTS recoveries, so one extra start, which only records the failure.
        @DBOS.workflow(name=WORKFLOW, max_recovery_attempts=MAX_STARTS)
        def run_shard(job_id: str, workflow_id: str) -> None:
            DBOS.run_step({"name": "attempt"}, self._run_shard, membership, job_id, workflow_id)

        # Before the launch: a running DBOS looks for new queues only once a second.
        self.service.database.queue.register_queue(
            membership.pool,
            worker_concurrency=membership.offer.slots,
            polling_interval_sec=_POLL_SECONDS,
        )
        DBOS.listen_queues([membership.pool])
        DBOS.launch()
        self.service.on_enqueued.append(self._wake)

    def _run_shard(self, membership: Membership, job_id: str, workflow_id: str) -> None:
        self._active.add(workflow_id)
        with job_context(job_id):
            try:
                lease = retry_outages(
                    lambda: take_lease(self.service, job_id, workflow_id, self.id), self.interrupt
                )
                if lease is not None:
                    self._attempt(membership, lease)
            except LeaseLost:
                log.info("Dropped: it was cancelled, or has gone to another worker")
            except Interrupted:
                log.info("Left for another worker, or for a restart")
            except Exception:
                log.exception("The worker failed; the job will be queued again")
            finally:
                self._active.discard(workflow_id)
        dispatch(self.service)
        if not self._active:
            self.parent.warm_up_spare()
        threading.Thread(target=self._wake_once_free, args=[membership.pool], daemon=True).start()

    def _attempt(self, membership: Membership, lease: Lease) -> None:
        log.info("Started on %s (start %d)", self.id, lease.starts)
        folder = self.parent.scratch / lease.token
        # `setdefault` is atomic, so no two threads take one slot.
        slot = next(n for n in itertools.count() if self._slots.setdefault(n, lease) is lease)
        try:
            if membership.draining:
                raise Interrupted
            ShardAttempt(lease, self.parent, membership.offer, folder, self.interrupt, slot).run()
        except Interrupted:
            with suppress(SQLAlchemyError):
                lease.release()
            raise
        finally:
            del self._slots[slot]
            shutil.rmtree(folder, ignore_errors=True)

    def _wake(self, pool: str) -> None:
        if (me := self._membership) and pool == me.pool and not me.draining:
            DBOS.wake_queue(pool)

    def _wake_once_free(self, pool: str) -> None:
        """DBOS frees the slot just after our step returns, but does not poll then. Wake it."""
        for pause in (0.005, 0.01, 0.02):
            time.sleep(pause)
            self._wake(pool)

    def drain(self) -> None:
        """Take no more work, let what is running finish within the drain timeout, and leave."""
        if membership := self._membership:
            membership.draining = True
            with suppress(SQLAlchemyError):
                membership.heartbeat()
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
                membership.leave()
            dispatch(self.service)
        self.parent.close()
        self._open_files.close()

    def _wait_until_idle(self, seconds: float, unless: threading.Event) -> None:
        deadline = time.monotonic() + seconds
        while self._active and time.monotonic() < deadline and not unless.wait(0.02):
            pass
