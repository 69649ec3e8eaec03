"""Routes under /v1/hooks: the forges' webhooks, and the log of messages in and out."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from ..background import start_webhook_tasks
from ..context import Service
from ..forges import approval, deliveries
from ..forges.protocols import FORGES
from ..forges.protocols.base import Forge
from ..jobs.routing import dispatch
from ..notify import outbox
from ..settings import WebhookSettings, read_settings
from ..store.records import Job
from ..web.guard import Admin, CurrentService, Reader
from ..web.problems import documented
from ..web.requests import Page, StrictQuery, read_body

# Neither GitHub nor GitLab sends more.
_MAX_BODY_BYTES = 25 * 2**20

operations = APIRouter(responses=documented(401, 403, 422, 503))


class MessageQuery(Page):
    job_id: str | None = Field(default=None, max_length=100)
    state: outbox.MessageState | None = None


class Approval(StrictQuery):
    repository: str = Field(max_length=300)
    commit: str = Field(max_length=64, description="The whole hash.")


def hooks_router(service: Service) -> APIRouter:
    settings = read_settings(WebhookSettings)

    # The API also sends statuses, so that a commit shows as pending even with no worker running.
    @asynccontextmanager
    async def sending(_: FastAPI) -> AsyncIterator[None]:
        stopped = threading.Event()
        start_webhook_tasks(service, settings, stopped)
        yield
        stopped.set()

    router = APIRouter(prefix="/v1/hooks", tags=["hooks"], lifespan=sending)
    for forge in FORGES.values():
        _add_hook(router, service, settings, forge)
    router.include_router(operations)
    return router


def _add_hook(router: APIRouter, service: Service, settings: WebhookSettings, forge: Forge) -> None:
    @router.post(
        f"/{forge.name}",
        name=f"{forge.name}_hook",
        summary=f"{forge.title} Webhook",
        description="Needs no token: the delivery's signature authenticates it.",
        response_description="Stored. `detail` says why nothing new runs.",
        responses={202: {"model": deliveries.Delivery, "description": "Stored, and it will run."}}
        | documented(400, 401, 403, 413, 503),
    )
    async def hook(
        request: Request, response: Response, afterwards: BackgroundTasks
    ) -> deliveries.Delivery:
        body = await read_body(request, _MAX_BODY_BYTES, "a webhook")
        delivery = await run_in_threadpool(
            deliveries.receive, service, settings, forge, request.headers, body
        )
        if delivery.outcome in ("queued", "deferred"):
            response.status_code = 202
            afterwards.add_task(dispatch, service)
        return delivery


@operations.get("/deliveries")
def list_deliveries(
    service: CurrentService, _: Reader, query: Annotated[Page, Query()]
) -> list[deliveries.Delivery]:
    """What the forges have sent, newest first."""
    with service.database.read() as connection:
        return deliveries.list_deliveries(connection, **query.model_dump())


@operations.get("/messages")
def list_messages(
    service: CurrentService, _: Reader, query: Annotated[MessageQuery, Query()]
) -> list[outbox.Message]:
    """Outgoing statuses and callbacks with their attempts, newest first."""
    with service.database.read() as connection:
        return outbox.list_messages(connection, **query.model_dump())


@operations.post("/messages/{id}/redeliver", responses=documented(404, 409))
def redeliver_message(service: CurrentService, _: Admin, id: int) -> outbox.Message:
    return outbox.redeliver(service, id)


@operations.get("/approvals")
def list_held(service: CurrentService, _: Reader) -> list[approval.Held]:
    """The commits from forks that wait for approval."""
    with service.database.read() as connection:
        return approval.list_held(connection)


@operations.post("/approvals", status_code=202, responses=documented(404, 429))
def approve_commit(
    service: CurrentService, caller: Admin, query: Annotated[Approval, Query()]
) -> Job:
    """Run one commit from a fork. Its code gets the worker's rights, so read it first."""
    return approval.approve(service, query.repository, query.commit, caller.name)
