"""One HTTP request to a forge or a callback, bounded in time and size."""

import json
import ssl
import time
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import httpx

from parity import __version__

from ..settings import is_loopback

# The shortest timeout that Standard Webhooks suggests.
_TIMEOUT_SECONDS = 15
# A page of 100 pipelines or merge requests is well under this.
_LONGEST_ANSWER = 2**22
#: What a request that gets no reply raises.
UNANSWERED = (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError)


class Reply(NamedTuple):
    status: int
    headers: httpx.Headers
    text: str


class Rejected(Exception):
    def __init__(self, reply: Reply) -> None:
        super().__init__(f"HTTP {reply.status}: {reply.text[:300]}")
        self.reply = reply


def exchange(url: str, headers: dict[str, str], body: str | None, longest: int) -> Reply:
    """A POST, or without `body` a GET. It stops reading after `longest` bytes."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"parity/{__version__}",
        "Accept-Encoding": "identity",
    } | headers
    # A client for each request, so that no cookie passes from one to the next.
    with (
        httpx.Client(
            verify=_certificates(),
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=False,
            trust_env=not is_loopback(httpx.URL(url).host),
        ) as client,
        client.stream("GET" if body is None else "POST", url, content=body, headers=headers) as got,
    ):
        reply = b""
        with suppress(httpx.HTTPError):  # The status has arrived, which may be all that counts.
            for chunk in got.iter_raw():
                reply += chunk
                if len(reply) > longest or time.monotonic() > deadline:
                    break
        return Reply(got.status_code, got.headers, reply.decode(errors="replace"))


def ask(url: str, headers: dict[str, str], body: object = None) -> Any:
    """The JSON of a successful reply. Raises `Rejected`, or one of `UNANSWERED`."""
    reply = exchange(url, headers, None if body is None else json.dumps(body), _LONGEST_ANSWER)
    if 200 <= reply.status < 300:
        with suppress(ValueError):
            return json.loads(reply.text)
    secret = headers["Authorization"].rpartition(" ")[2]
    raise Rejected(reply._replace(text=reply.text.replace(secret, "***")))


@cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
