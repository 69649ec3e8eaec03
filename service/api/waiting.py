"""Holds a request open until its job ends, without holding a thread."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError

from ..context import Service
from ..jobs.queries import read_job
from ..store.records import Job


class Waiters:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: dict[Callable[[], object], str] = {}
        self._closing = False
        service.on_finished.append(self._wake)

    def _wake(self, job_id: str | None) -> None:
        for wake, wanted in self._waiting.copy().items():
            if job_id in (wanted, None):
                wake()

    def close(self) -> None:
        """Make every waiting request return its job as it is now, so that the server can stop."""
        self._closing = True
        self._wake(None)

    async def wait(self, request: Request, job: Job, seconds: float) -> Job:
        loop, ended, started = asyncio.get_running_loop(), asyncio.Event(), time.monotonic()

        def wake() -> None:
            loop.call_soon_threadsafe(ended.set)

        embedded = self._service.database.is_sqlite and self._service.worker_ready is not None
        shortest_pause = 0.25 if embedded else 0.025
        self._waiting[wake] = job.id
        try:
            while not job.state.final and not self._closing:
                if (waited := time.monotonic() - started) >= seconds:
                    break
                # A worker in another process cannot wake us, so poll too; slowly if none is likely.
                pause = min(max(waited / 10, shortest_pause), 1, seconds - waited)
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), pause)
                ended.clear()
                if await request.is_disconnected():
                    break
                with suppress(SQLAlchemyError):  # The job is accepted; an outage only delays it.
                    job = await run_in_threadpool(read_job, self._service, job.id)
        finally:
            del self._waiting[wake]
        return job
