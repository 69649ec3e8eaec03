"""Routes for whoever runs the service."""

import time
from typing import Literal

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from parity import __version__

from ..errors import ApiError
from ..jobs.routing import list_workers
from ..store.records import WorkerRow
from ..store.space import check_can_store
from ..store.tables import jobs
from ..web.guard import CurrentService, Reader
from ..web.problems import documented

router = APIRouter(tags=["operations"])
# /readyz needs no token, so it must not write as often as anyone asks.
_WRITE_SECONDS = 1


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = __version__


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def live() -> Health:
    """The process is serving. The database is not checked, since a restart would not fix it."""
    return Health()


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", responses=documented(503))
def ready(request: Request, service: CurrentService) -> Health:
    """The database takes writes, no disk is full, and this process's worker, if it has one, is
    taking jobs."""
    state = request.app.state
    with service.database.read() as connection:
        connection.execute(sa.select(jobs.c.number).limit(1)).all()
    if time.monotonic() - state.stored_at > _WRITE_SECONDS:
        try:
            check_can_store(service.database)
        except ApiError as full:
            raise ApiError(503, full.code, full.detail, {"Retry-After": "60"}) from None
        state.stored_at = time.monotonic()
    if service.worker_ready and not service.worker_ready.is_set():
        raise ApiError(503, "starting", "The worker is still starting.", {"Retry-After": "1"})
    return Health()


@router.get("/v1/workers", responses=documented(401, 403, 503))
def workers(service: CurrentService, _: Reader) -> list[WorkerRow]:
    """Each worker with its devices, labels, versions and running jobs."""
    with service.database.read() as connection:
        return list_workers(service, connection)


@router.get("/metrics", response_class=PlainTextResponse, responses=documented(401, 403, 503))
def metrics(request: Request, _: Reader) -> Response:
    """For Prometheus."""
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_LATEST)
