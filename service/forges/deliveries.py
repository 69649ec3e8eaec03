"""Verifies a webhook delivery, and stores it in one transaction with the job that it starts."""

import hashlib
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from pydantic import Field, ValidationError

from parity.core.errors import shown

from ..context import Service
from ..errors import ApiError
from ..settings import WebhookSettings
from ..store.columns import now
from ..store.records import Record
from ..store.tables import deliveries, jobs
from .changes import Decision, DeliveryOutcome, cancel_unfinished, close, decide
from .payloads import parse_payload
from .protocols.base import Change, Closed, Dequeued, Event, Forge, Headers, Ignored, json_text
from .repositories import Repository, find_repository, own_secrets
from .source import Source

_LABEL_LENGTH = 300


class Delivery(Record):
    id: int
    forge: str
    event: str
    forge_id: str | None = Field(description="The forge's own id for it.")
    repository: str | None
    outcome: DeliveryOutcome = Field(
        description="deferred: the queue is full, and it waits for room."
    )
    detail: str = Field(description="What was done, or why nothing ran.")
    job_id: str | None
    received_at: datetime


def receive(
    service: Service, settings: WebhookSettings, forge: Forge, headers: Headers, body: bytes
) -> Delivery:
    """Raises `ApiError`, with nothing stored, for a delivery that is not authentic or readable."""
    default = settings.webhook_secret and settings.webhook_secret.get_secret_value()
    # Only the body names the repository, and the body is not parsed until it is verified. So try
    # every secret now, and check below that the repository's own is among those that match.
    matching = _matching_secrets(service, forge, headers, body, default or None)
    text = json_text(body)
    payload = parse_payload(text)
    event = headers.get(forge.event_header) or headers.get("x-github-event", "")
    name = forge.repository_name(payload)
    columns: dict[str, Any] = {
        "forge": forge.name,
        "event": event[:_LABEL_LENGTH],
        "forge_id": headers.get(forge.id_header, "")[:_LABEL_LENGTH] or None,
        "repository": name and name[:_LABEL_LENGTH],
        "received_at": now(),
    }
    with service.database.write() as connection:
        repository = find_repository(connection, name, lock=True) if name else None
        if repository is None or repository.forge != forge.name:
            decision = Decision("ignored", _unregistered(forge, event, name))
        elif (repository.secret.get_secret_value() if repository.secret else default) in matching:
            read = _read(forge, event, payload)
            if isinstance(read, Change):
                site = service.settings.base_url
                source = Source(**read.model_dump(), repository=repository.name, site=site)
                digest = hashlib.sha256(text).hexdigest()
                columns |= {"digest": digest, "source": source.model_dump()}
                decision = _duplicate_of(connection, digest) or _decide(
                    service, connection, repository, source
                )
            else:
                decision = Decision("ignored", _handle_event(service, connection, repository, read))
        else:
            raise _not_authentic(forge)
        insert = deliveries.insert().values(columns | vars(decision)).returning(deliveries)
        return Delivery.model_validate(connection.execute(insert).one())


def resume_deferred(service: Service) -> None:
    """Retry the deliveries that met a full queue, since GitHub never resends one by itself."""
    deferred = deliveries.select().where(deliveries.c.outcome == "deferred")
    while True:
        with service.database.read() as connection:
            if (row := connection.execute(deferred.order_by(deliveries.c.id)).first()) is None:
                return
        source, by_id = Source.model_validate(row.source), deliveries.c.id == row.id
        with service.database.write() as connection:
            repository = find_repository(connection, source.repository, lock=True)
            if connection.execute(deferred.where(by_id)).first() is None:
                continue
            decision = Decision("ignored", "The repository was removed meanwhile.")
            if repository:
                decision = _decide(service, connection, repository, source)
            if decision.outcome == "deferred":
                return
            connection.execute(deliveries.update().where(by_id).values(vars(decision)))


def list_deliveries(
    connection: sa.Connection, limit: int = 50, before: int | None = None
) -> list[Delivery]:
    """Newest first. `before` is the id of the last delivery on the previous page."""
    query = deliveries.select().order_by(deliveries.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(deliveries.c.id < before)
    return [Delivery.model_validate(row) for row in connection.execute(query)]


def _matching_secrets(
    service: Service, forge: Forge, headers: Headers, body: bytes, default: str | None
) -> set[str]:
    with service.database.read() as connection:
        secrets = own_secrets(connection, forge.name) | ({default} if default else set())
    if not secrets:
        raise ApiError(
            403,
            "hooks-off",
            "Hooks are off until there is a secret. Set PARITY_WEBHOOK_SECRET, or give the "
            "repository its own with `parity repo add --secret-file`.",
        )
    if not (matching := forge.matching_secrets(headers, body, secrets)):
        raise _not_authentic(forge)
    return matching


def _not_authentic(forge: Forge) -> ApiError:
    return ApiError(
        401,
        "bad-signature",
        f"The signature or token is missing or wrong. Give the webhook on {forge.title} the secret "
        "that the repository is registered with.",
    )


def _read(forge: Forge, event: str, payload: dict[str, Any]) -> Event:
    try:
        return forge.read(event, payload)
    except ValidationError as error:
        first = error.errors()[0]
        raise ApiError(
            400,
            "bad-payload",
            f"This is not {forge.title}'s {shown(event)} event. "
            f"{'.'.join(map(str, first['loc']))}: {first['msg']}.",
        ) from None


def _unregistered(forge: Forge, event: str, name: str | None) -> str:
    lead = "This ping is" if event == "ping" else f"The event {shown(event)} is"
    if not name:
        return f"{lead} authentic, but about no repository, so nothing runs."
    return (
        f"{lead} authentic, but {shown(name)} is not registered for {forge.title}, so nothing "
        "runs. `parity repo add` registers it."
    )


def _duplicate_of(connection: sa.Connection, digest: str) -> Decision | None:
    query = deliveries.select().where(deliveries.c.digest == digest).order_by(deliveries.c.id)
    if (first := connection.execute(query.limit(1)).first()) is None:
        return None
    return Decision("duplicate", f"This was delivered before. {first.detail}", first.job_id)


def _decide(
    service: Service, connection: sa.Connection, repository: Repository, source: Source
) -> Decision:
    try:
        return decide(service, connection, repository, source)
    except ApiError as refusal:
        if refusal.status != 429:
            raise
        return Decision("deferred", f"{source.commit[:7]} waits for room in the queue.")


def _handle_event(
    service: Service,
    connection: sa.Connection,
    repository: Repository,
    event: Closed | Dequeued | Ignored,
) -> str:
    """Handle an event that starts no job, and return the reason."""
    if isinstance(event, Closed):
        close(connection, repository, event)
        return f"Request {event.pull_request} is closed, so there is nothing to test."
    if isinstance(event, Dequeued):
        summary = "Cancelled: its group has left the merge queue."
        cancel_unfinished(service, connection, repository, jobs.c.commit == event.commit, summary)
        return "The group has left the merge queue, so there is nothing to test."
    return event.reason
