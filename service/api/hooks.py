"""Routes under /v1/hooks: the forges' webhooks, and the log of messages in and out."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import IO, Annotated

from fastapi import APIRouter, BackgroundTasks, FastAPI, Query, Request, Response
from pydantic import Field

from ..background import start_background_tasks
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
from ..web.requests import IN_MEMORY_BYTES, Page, StrictQuery, body_file

# Neither GitHub nor GitLab sends more.
_MAX_BODY_BYTES = 25 * 2**20
# For large bodies: anyone can send them, and each is in memory while its signature is checked.
_ONE_AT_A_TIME = ThreadPoolExecutor(1)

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
        start_background_tasks(service, settings, stopped)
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
        | documented(400, 401, 403, 413, 503, 507),
    )
    async def hook(
        request: Request, response: Response, afterwards: BackgroundTasks
    ) -> deliveries.Delivery:
        def receive(file: IO[bytes]) -> deliveries.Delivery:
            file.seek(0)
            return deliveries.receive(service, settings, forge, request.headers, file.read())

        async with body_file(request, _MAX_BODY_BYTES, "a webhook") as file:
            threads = _ONE_AT_A_TIME if file.tell() > IN_MEMORY_BYTES else None
            delivery = await asyncio.get_running_loop().run_in_executor(threads, receive, file)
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
