"""Prometheus metrics. Job and worker metrics come from the database, so any API process can report
the whole cluster, and workers need no port."""

import time
from collections import Counter
from collections.abc import Iterator

import sqlalchemy as sa
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from parity.report.base import Verdict

from ..context import Service
from ..jobs.progress import Standing, stalled_jobs
from ..jobs.queries import count_jobs
from ..store.columns import now
from ..store.records import State
from ..store.tables import jobs

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class _Cluster(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        try:
            with self._service.database.read() as connection:
                found = [
                    *self._jobs(connection),
                    *self._workers(Standing(self._service, connection)),
                ]
        except SQLAlchemyError:
            found = []
        yield from found
        yield GaugeMetricFamily("parity_database_up", "Whether it answered.", int(bool(found)))

    def _jobs(self, connection: sa.Connection) -> Iterator[Metric]:
        counts = count_jobs(connection, stalled=stalled_jobs(self._service, connection))
        statuses = [*(state for state in State if state != State.DONE), "stalled", *Verdict]
        yield _labelled("parity_jobs", "Stored jobs.", "status", {s: counts[s] for s in statuses})
        first = sa.select(jobs.c.created_at).where(jobs.c.state == State.QUEUED)
        oldest = connection.scalar(first.order_by(jobs.c.number).limit(1))
        age = (now() - oldest).total_seconds() if oldest else 0
        yield GaugeMetricFamily("parity_queue_age_seconds", "Of the oldest queued job.", age)

    def _workers(self, standing: Standing) -> Iterator[Metric]:
        workers = standing.workers
        states = Counter(dict.fromkeys(("live", "draining", "silent"), 0))
        states.update(
            "silent" if not w.live else "draining" if w.draining else "live" for w in workers
        )
        yield _labelled("parity_workers", "Known workers.", "state", states)
        slots = sum(each.offer.slots for each in workers if each.live and not each.draining)
        yield GaugeMetricFamily("parity_slots", "Of the workers that take jobs.", slots)
        busy, blocked = len(standing.running), len(standing.blocked)
        yield GaugeMetricFamily("parity_slots_busy", "Shards that are running.", busy)
        yield GaugeMetricFamily("parity_jobs_blocked", "Jobs that no worker can take.", blocked)


def _labelled(name: str, description: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


def make_registry(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Cluster(service))
    ProcessCollector(registry=registry)
    return registry


class TimeRequests:
    """Middleware that times each request to its first byte, by route."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "parity_http_request_seconds",
            "Time to answer, any `wait` included.",
            ["method", "route", "status"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Labels come from fixed sets, or a client could grow the registry without bound.
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = getattr(scope.get("route"), "path", "other")
                series = self._seconds.labels(method, route, message["status"])
                series.observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)
