"""Callbacks: a POST to a user's URL when a job ends, signed as Standard Webhooks specifies."""

import json
import secrets
from datetime import UTC, datetime

import httpx
import sqlalchemy as sa
from standardwebhooks.webhooks import Webhook

from parity.core.errors import shown

from ..context import Service
from ..errors import ApiError
from ..hosts import MAX_URL_LENGTH, host_and_port, is_listed
from ..jobs.history.baseline import compare_with_baseline
from ..settings import WebhookSettings, read_settings
from ..store.records import Job
from ..store.tables import callbacks
from .outbox import ClaimedMessage, NewMessage, enqueue
from .sender import Request, send_due


def check_callback(url: str, settings: WebhookSettings | None = None) -> None:
    """Raises `ApiError` (422) unless the operator allows callbacks to `url`."""
    settings = settings or read_settings(WebhookSettings)
    if not settings.callback_hosts or settings.callback_secret is None:
        raise _refusal(
            "Callbacks are off. The operator turns them on with PARITY_CALLBACK_HOSTS and "
            "PARITY_CALLBACK_SECRET."
        )
    if (address := host_and_port(url)) is None:
        raise _refusal(
            f"A callback is an http or https URL of at most {MAX_URL_LENGTH:,} characters, with "
            "no user or password in it."
        )
    if not is_listed(address, settings.callback_hosts):
        raise _refusal(
            f"Callbacks may not go to {shown(address)}. Have it added to PARITY_CALLBACK_HOSTS."
        )


def queue_callbacks(connection: sa.Connection, job: Job) -> None:
    """Put a message in the outbox for each URL that waits for the end of `job`."""
    for row in connection.execute(callbacks.select().where(callbacks.c.job_id == job.id)).all():
        enqueue(connection, _message(connection, job, row.url, row.site))


def send_callbacks(service: Service, settings: WebhookSettings) -> None:
    if settings.callback_secret is None:  # Leave them to a process that can sign them.
        return
    secret = settings.callback_secret.get_secret_value()

    def make_request(message: ClaimedMessage) -> Request:
        check_callback(message.address, settings)
        path = httpx.URL(message.address).raw_path.decode()
        return Request(
            posts=[(message.address, message.body)],
            headers=signed_headers(secret, message.subject, message.body),
            secret=path if path != "/" else secret,
            permanent_errors=(410,),
        )

    send_due(service, "callback", make_request)


def signed_headers(secret: str, message_id: str, body: str) -> dict[str, str]:
    """Every attempt has the same id and a new timestamp."""
    moment = datetime.now(UTC).replace(microsecond=0)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(moment.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, moment, body),
    }


def _message(connection: sa.Connection, job: Job, url: str, site: str) -> NewMessage:
    data = job.model_dump(mode="json")
    comparison = compare_with_baseline(connection, job) if job.verdict else None
    data |= {"url": f"{site}/jobs/{job.id}", "standing": comparison and comparison.label}
    body = {"type": f"job.{job.state}", "timestamp": data["finished_at"], "data": data}
    parsed = httpx.URL(url)
    origin = f"{parsed.scheme}://{parsed.netloc.decode()}"
    return NewMessage(
        kind="callback",
        job_id=job.id,
        # Only the origin is shown: many receivers use the rest of the URL as a password.
        title=f"{origin} {body['type']}",
        subject=f"msg_{secrets.token_hex(16)}",
        destination=origin,
        address=url,
        body=json.dumps(body),
    )


def _refusal(detail: str) -> ApiError:
    return ApiError(422, "callback-refused", detail)
