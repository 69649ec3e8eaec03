"""The queue of outgoing messages. A message is stored in the transaction that caused it, so none is
lost. It is sent at least once, by whichever process claims it."""

import random
from collections import defaultdict
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import Field

from ..context import Service
from ..errors import ApiError
from ..store.columns import now
from ..store.records import Record
from ..store.tables import attempts, messages

Kind = Literal["status", "callback"]
MessageState = Literal["waiting", "delivered", "failed", "superseded"]

#: Seconds before each retry: quick at first, since a merge waits for a status, and then as
#: Standard Webhooks suggests, for about two days in all.
BACKOFF = (1, 5, 15, 60, 300, 1800, 7200, 18_000, 36_000, 50_400, 72_000)
# How long a claim lasts: four times the sender's timeout. After that, its process counts as dead.
_LEASE = timedelta(seconds=60)

_other = messages.alias("other")
_REPLACED = sa.exists().where(_other.c.subject == messages.c.subject, _other.c.id > messages.c.id)
# An earlier message with the same subject is still waiting.
_BLOCKED = sa.exists().where(
    _other.c.subject == messages.c.subject, _other.c.id < messages.c.id, _other.c.state == "waiting"
)


@dataclass(frozen=True, kw_only=True)
class NewMessage:
    """Its fields are explained beside the table's columns."""

    kind: Kind
    job_id: str | None
    title: str
    subject: str
    destination: str
    address: str
    body: str
    repository: str | None = None


class ClaimedMessage(Record):
    id: int
    kind: Kind
    title: str
    subject: str
    address: str
    repository: str | None
    body: str
    #: This one included.
    tries: int


class Attempt(Record):
    at: datetime
    status: int | None = Field(description="The reply's HTTP status; null if there was none.")
    reply: str = Field(description="The start of the reply, or what went wrong.")
    seconds: float


@dataclass(frozen=True)
class SendResult:
    attempt: Attempt
    state: Literal["delivered", "failed", "waiting"]
    #: Seconds for which nothing is to be sent to this destination.
    pause: float = 0


class Message(Record):
    id: int
    kind: Kind
    job_id: str | None
    title: str
    state: MessageState
    created_at: datetime
    next_attempt_at: datetime | None
    can_redeliver: bool = Field(description="False once a later status has replaced it.")
    attempts: list[Attempt]


def enqueue(connection: sa.Connection, message: NewMessage) -> None:
    fresh = {"state": "waiting", "tries": 0, "created_at": now(), "due_at": now()}
    connection.execute(messages.insert(), asdict(message) | fresh)


def claim(service: Service, kind: Kind) -> ClaimedMessage | None:
    """Reserve the next message that is due. It is the caller's until `record_result`."""
    while True:
        moment = now()
        free = (messages.c.state == "waiting") & (
            messages.c.leased_until.is_(None) | (messages.c.leased_until < moment)
        )
        paused = sa.select(_other.c.destination).where(_other.c.paused_until > moment)
        ready = (messages.c.due_at <= moment) & messages.c.destination.not_in(paused) & ~_BLOCKED
        # Do not retry a replaced message: an old `pending` would only delay the verdict.
        outdated = (messages.c.tries > 0) & _REPLACED
        query = sa.select(messages.c.id, messages.c.tries, outdated.label("outdated"))
        query = query.where(free, messages.c.kind == kind, ready | outdated)
        with service.database.read() as connection:
            found = connection.execute(query.order_by(messages.c.id).limit(1)).first()
        if found is None:
            return None
        update = messages.update().where(free, messages.c.id == found.id)
        update = update.where(messages.c.tries == found.tries)
        with service.database.write() as connection:
            if found.outdated:
                connection.execute(update.values(state="superseded"))
                continue
            lease = update.values(tries=found.tries + 1, leased_until=now() + _LEASE)
            if row := connection.execute(lease.returning(messages)).first():
                return ClaimedMessage.model_validate(row)


def record_result(service: Service, message: ClaimedMessage, result: SendResult) -> None:
    changes: dict[str, Any] = {"state": result.state, "leased_until": None}
    if result.pause:
        changes["paused_until"] = now() + timedelta(seconds=result.pause)
    if result.state == "waiting" and message.tries > len(BACKOFF):
        changes["state"] = "failed"
    elif result.state == "waiting":
        delay = BACKOFF[message.tries - 1] * random.uniform(1, 1.2)
        changes["due_at"] = now() + timedelta(seconds=max(delay, result.pause))
    update = messages.update().where(messages.c.id == message.id, messages.c.tries == message.tries)
    with service.database.write() as connection:
        connection.execute(update.values(changes))
        attempt = result.attempt.model_dump() | {"message_id": message.id}
        connection.execute(attempts.insert(), attempt)


def list_messages(
    connection: sa.Connection,
    job_id: str | None = None,
    state: MessageState | None = None,
    limit: int = 50,
    before: int | None = None,
) -> list[Message]:
    """Newest first. `before` is the id of the last message on the previous page."""
    query = sa.select(messages, _REPLACED.label("replaced")).order_by(messages.c.id.desc())
    if job_id is not None:
        query = query.where(messages.c.job_id == job_id)
    if state is not None:
        query = query.where(messages.c.state == state)
    if before is not None:
        query = query.where(messages.c.id < before)
    rows = connection.execute(query.limit(limit)).all()
    by_message = defaultdict(list)
    tried = attempts.select().where(attempts.c.message_id.in_([row.id for row in rows]))
    for attempt in connection.execute(tried.order_by(attempts.c.id)):
        by_message[attempt.message_id].append(Attempt.model_validate(attempt))
    pause = sa.select(messages.c.destination, messages.c.paused_until)
    pause = pause.where(messages.c.paused_until > now()).order_by(messages.c.paused_until)
    pauses = {row.destination: row.paused_until for row in connection.execute(pause)}
    return [
        Message(
            **row._mapping,
            next_attempt_at=max(row.due_at, pauses.get(row.destination, row.due_at))
            if row.state == "waiting"
            else None,
            can_redeliver=not row.replaced,
            attempts=by_message[row.id],
        )
        for row in rows
    ]


def redeliver(service: Service, message_id: int) -> Message:
    """Send it again as soon as its destination's rate limit allows, with a fresh set of retries."""
    with service.database.write() as connection:
        by_id = messages.c.id == (message_id if 0 <= message_id < 2**62 else 0)
        query = sa.select(messages.c.leased_until, _REPLACED.label("replaced")).where(by_id)
        if (found := connection.execute(query.with_for_update(of=messages)).first()) is None:
            raise ApiError(404, "no-such-message", f"There is no message {message_id}.")
        if found.replaced:
            raise ApiError(
                409,
                "message-replaced",
                "The commit has a later status, which this one would overwrite. Redeliver that.",
            )
        if found.leased_until is None or found.leased_until < now():  # Else it is being sent.
            again = messages.update().where(by_id).values(state="waiting", tries=0, due_at=now())
            connection.execute(again)
        return list_messages(connection, limit=1, before=message_id + 1)[0]
