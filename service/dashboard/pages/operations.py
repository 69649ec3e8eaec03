"""The queue, the workers, and what passes between the service and forges."""

from typing import Annotated

from fastapi import Path, Request, Response

from ...errors import ApiError
from ...forges import approval, deliveries
from ...jobs.progress import get_progress, stalled_jobs
from ...jobs.queries import count_jobs, list_jobs
from ...jobs.routing import list_workers
from ...notify import outbox
from ...store.records import State
from ...store.tables import jobs
from ...web.guard import Admin, CurrentService, Reader
from ..responses import PostedForm, page, page_router, redirect

router = page_router()
_ROWS = 25
RowId = Annotated[int, Path(ge=0, lt=2**53)]


@router.get("/ops")
def operations_page(request: Request, service: CurrentService, caller: Reader) -> Response:
    with service.database.read() as connection:
        states = (State.RUNNING, State.QUEUED)
        # Oldest first, which is roughly the order in which they run.
        active = [
            job
            for state in states
            for job in list_jobs(connection, [jobs.c.state == state], _ROWS, newest_first=False)
        ]
        return page(
            request,
            caller,
            "operations.html",
            counts=count_jobs(
                connection, [jobs.c.state.in_(states)], stalled_jobs(service, connection)
            ),
            queue=[(job, get_progress(service, connection, job)) for job in active],
            workers=list_workers(service, connection),
            queue_limit=service.settings.max_queued_jobs,
            held=approval.list_held(connection),
            outgoing=outbox.list_messages(connection, limit=_ROWS),
            incoming=deliveries.list_deliveries(connection, limit=_ROWS),
        )


@router.post("/ops/messages/{id}/redeliver")
def redeliver(request: Request, service: CurrentService, _: Admin, id: RowId) -> Response:
    outbox.redeliver(service, id)
    return redirect(request, "/ops#outgoing")


@router.post("/ops/approve")
def approve(request: Request, service: CurrentService, caller: Admin, form: PostedForm) -> Response:
    if not (form.get("repository") and form.get("commit")):
        raise ApiError(422, "invalid-form", "Name the repository and the commit to approve.")
    job = approval.approve(service, form["repository"], form["commit"], approver=caller.name)
    return redirect(request, f"/jobs/{job.id}")
