"""Sends the outbox's due messages, and decides from each reply whether to retry."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx

from ..context import Service
from ..errors import ApiError
from ..logs import log
from ..store.columns import now
from .exchange import UNANSWERED, Rejected, exchange
from .outbox import Attempt, ClaimedMessage, Kind, SendResult, claim, record_result

_REPLY_LENGTH = 2048
# GitHub asks for this pause after a rate limit that names no time, and for longer ones if it lasts.
# A host that hangs gets this pause too, so that it does not delay the messages for other hosts.
_DEFAULT_PAUSE = 60.0
_LONGEST_PAUSE = 86_400


@dataclass(frozen=True, kw_only=True)
class Request:
    """Where to send one message, and how to read the reply."""

    #: Each URL, with its body.
    posts: list[tuple[str, str]]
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
        result = _send(message, make_request)
        record_result(service, message, result)
        if result.state != "delivered":
            answer = result.attempt.status or result.attempt.reply
            log.warning("Could not send %s (try %d): %s", message.title, message.tries, answer)


def pause_asked(status: int, headers: httpx.Headers, reply: str, tries: int = 1) -> float:
    """For how many seconds a reply asks us to send nothing more, after so many tries."""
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
        waits.append(_DEFAULT_PAUSE * 2 ** (tries - 1))
    return min(max([0.0, *waits]), _LONGEST_PAUSE)


def _send(message: ClaimedMessage, make_request: Callable[[ClaimedMessage], Request]) -> SendResult:
    at, started = now(), time.monotonic()

    def attempt(status: int | None, reply: str) -> Attempt:
        text = reply[:_REPLY_LENGTH]
        return Attempt(at=at, status=status, reply=text, seconds=time.monotonic() - started)

    try:
        request = make_request(message)
        replies = []
        for url, body in request.posts:
            replies.append(reply := exchange(url, request.headers, body, 2 * _REPLY_LENGTH))
            if reply.status >= 300 and pause_asked(*reply):
                break
    except ApiError as refusal:
        return SendResult(attempt(None, refusal.detail), "failed")
    except Rejected as error:
        pause = pause_asked(*error.reply, message.tries)
        return SendResult(attempt(error.reply.status, error.reply.text), "waiting", pause)
    except UNANSWERED as error:
        pause = _DEFAULT_PAUSE if isinstance(error, httpx.TimeoutException) else 0.0
        return SendResult(attempt(None, f"{type(error).__name__}: {error}"), "waiting", pause)
    pause = max(pause_asked(*reply, message.tries) for reply in replies)
    refused = [
        reply
        for reply in replies
        if not (200 <= reply.status < 300 or request.is_duplicate(reply.status, reply.text))
    ]
    status, _, text = (refused or replies)[0]
    text = text.replace(request.secret, "***")
    if 300 <= status < 400:
        text = "Redirects are not followed. Give the final address."
    if not refused:
        return SendResult(attempt(status, text), "delivered", pause)
    permanent = all(reply.status in request.permanent_errors for reply in refused)
    return SendResult(attempt(status, text), "failed" if permanent else "waiting", pause)
