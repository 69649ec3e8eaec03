"""Sends the outbox's due messages, and decides from each reply whether to retry."""

import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache

import httpx

from parity import __version__

from ..context import Service
from ..errors import ApiError
from ..logs import log
from ..settings import is_loopback
from ..store.columns import now
from .outbox import Attempt, ClaimedMessage, Kind, SendResult, claim, record_result

# The shortest timeout that Standard Webhooks suggests.
_TIMEOUT_SECONDS = 15
_REPLY_LENGTH = 2048
# GitHub asks for this pause after a rate limit that names no time. A host that hangs gets the same
# pause, so that it does not delay the messages for other hosts.
_DEFAULT_PAUSE = 60.0
_LONGEST_PAUSE = 86_400


@dataclass(frozen=True, kw_only=True)
class Request:
    """Where to send one message, and how to read the reply."""

    url: str
    headers: dict[str, str]
    #: Removed from the stored reply, which may quote the request.
    secret: str
    #: HTTP statuses after which a retry is pointless.
    permanent_errors: tuple[int, ...]
    #: From an error's status and text, whether it only says that the message arrived before.
    is_duplicate: Callable[[int, str], bool] = lambda status, reply: False


def send_due(
    service: Service, kind: Kind, make_request: Callable[[ClaimedMessage], Request]
) -> None:
    """`make_request` is called for each try, so that a new token or a changed setting applies."""
    while message := claim(service, kind):
        try:
            result = _send(message, make_request(message))
        except ApiError as refusal:
            attempt = Attempt(at=now(), status=None, reply=refusal.detail, seconds=0)
            result = SendResult(attempt, "failed")
        record_result(service, message, result)
        if result.state != "delivered":
            answer = result.attempt.status or result.attempt.reply
            log.warning("Could not send %s (try %d): %s", message.title, message.tries, answer)


def pause_asked(status: int, headers: httpx.Headers, reply: str) -> float:
    """For how many seconds a reply asks us to send nothing more."""
    waits = []
    if status >= 300 and (after := headers.get("retry-after", "").strip()):
        with suppress(ValueError, OverflowError):
            at = None if after.isdecimal() else parsedate_to_datetime(after).timestamp()
            waits.append(float(after) if at is None else at - time.time())
    for prefix in ("x-ratelimit", "ratelimit"):  # GitHub's, and GitLab's.
        reset = headers.get(f"{prefix}-reset", "")
        if headers.get(f"{prefix}-remaining") == "0" and reset.isdecimal():
            waits.append(float(reset) - time.time())
    if not waits and (status == 429 or (status == 403 and "rate limit" in reply.lower())):
        return _DEFAULT_PAUSE
    return min(max([0.0, *waits]), _LONGEST_PAUSE)


def _send(message: ClaimedMessage, request: Request) -> SendResult:
    at, started = now(), time.monotonic()

    def attempt(status: int | None, reply: str) -> Attempt:
        text = reply.replace(request.secret, "***")[:_REPLY_LENGTH]
        return Attempt(at=at, status=status, reply=text, seconds=time.monotonic() - started)

    try:
        status, headers, reply = _post(request, message.body)
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        pause = _DEFAULT_PAUSE if isinstance(error, httpx.TimeoutException) else 0.0
        return SendResult(attempt(None, f"{type(error).__name__}: {error}"), "waiting", pause)
    pause = pause_asked(status, headers, reply)
    if 200 <= status < 300 or request.is_duplicate(status, reply):
        return SendResult(attempt(status, reply), "delivered", pause)
    if 300 <= status < 400:
        reply = "Redirects are not followed. Give the final address."
    permanent = status in request.permanent_errors
    return SendResult(attempt(status, reply), "failed" if permanent else "waiting", pause)


def _post(request: Request, body: str) -> tuple[int, httpx.Headers, str]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"parity/{__version__}",
        "Accept-Encoding": "identity",
    }
    # A client for each request, so that no cookie passes from one to the next.
    with (
        httpx.Client(
            verify=_certificates(),
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=False,
            trust_env=not is_loopback(httpx.URL(request.url).host),
        ) as client,
        client.stream("POST", request.url, content=body, headers=headers | request.headers) as got,
    ):
        reply = b""
        with suppress(httpx.HTTPError):  # The status has arrived, and is all that counts.
            for chunk in got.iter_raw():
                reply += chunk
                if len(reply) > 2 * _REPLY_LENGTH or time.monotonic() > deadline:
                    break
        return got.status_code, got.headers, reply.decode(errors="replace")


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
