"""A running service process: an API, a worker, or both."""

import gc
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from .context import Service
from .errors import SetupError
from .isolation.processes import WarmParent
from .logs import log
from .store.vault import missing_key, without_key

_EXIT_SECONDS = 3


class Process:
    """The API and the worker each run in a thread; this one waits for a signal or a failure."""

    def __init__(
        self, service: Service, listener: socket.socket | None, parent: WarmParent | None
    ) -> None:
        self.service, self.listener = service, listener
        self.stopping = False
        self.failure: BaseException | None = None
        self.server = self.worker = None
        with service.database.read() as connection:
            unreadable = without_key(connection)
        # Among several machines, this one would take commits that the others can fetch.
        if unreadable and not service.database.is_sqlite:
            raise SetupError(missing_key(unreadable))
        if unreadable:
            log.warning("%s Until then their commits wait.", missing_key(unreadable))
        if listener:
            from .app import Server

            self.server = Server(service)
        if parent:
            from .worker.worker import Worker

            self.worker = Worker(service, parent)

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        # Or each collection during a large request would walk all that was imported.
        gc.freeze()
        serving = None
        if (server := self.server) and (listener := self.listener):
            serving = self._spawn(lambda: server.run([listener]))
            log.info("Serving %s", self.service.settings.base_url)
        if self.worker:
            self._spawn(self.worker.start)
        while not self.stopping:
            time.sleep(0.1)
        failure = self.failure
        if self.worker:
            self.worker.drain()
        if self.server and serving:
            self.server.should_exit = True
            serving.join()
        # Force an exit: Python joins DBOS's threads, which can wait forever for a dead database.
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [3 if failure else 0])
        deadline.daemon = True
        deadline.start()
        if failure:
            raise failure

    def _on_signal(self, number: int, _: object) -> None:
        # SIGTERM waits for running jobs. Ctrl-C or a second signal requeues them at once.
        if self.worker and (self.stopping or number == signal.SIGINT):
            self.worker.interrupt.set()
        self.stopping = True

    def _spawn(self, target: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                target()
            except BaseException as error:
                self.failure, self.stopping = error, True

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread
