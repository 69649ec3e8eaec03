"""JSON over HTTP, with a deadline, and errors that say what to do."""

import json
import os
import time
from typing import Any

import httpx

from parity.core.errors import Refusal, describe

KEY_VARIABLE = "PARITY_INFERENCE_KEY"
#: Python's words for a NaN or an infinity in a reply. Most servers only log them.
NOT_JSON = "not JSON compliant"
# An echo of 100,000 tokens with their top 20 is about a third of this.
_MOST_BYTES = 2**28


class Rejected(Refusal):
    """The server turned this request down, and may take others."""


class Undecodable(Rejected):
    """llama.cpp cannot answer if what it has generated is not whole characters."""


class Failed(Refusal):
    """The server failed on this request. A NaN or an infinity does that, since JSON has neither."""


class Client:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._key = seconds, os.environ.get(KEY_VARIABLE, "").strip()
        # No connection is kept: a server may close an idle one while the oracle runs.
        self._http = httpx.Client(timeout=seconds, limits=httpx.Limits(max_keepalive_connections=0))

    def ask(self, url: str, body: dict[str, Any] | None = None) -> Any:
        """A POST if there is a body. Redirects are not followed. Raises `Refusal`."""
        status, text = self._exchange(url, body)
        said = f"{url} answered {status} ({' '.join(self._hidden(text).split())[:300]})"
        if status in (401, 403):
            raise Refusal(
                f"{said}; set {KEY_VARIABLE}, which a worker passes to its jobs only with "
                f"PARITY_JOB_VARIABLES={KEY_VARIABLE}"
            )
        if status == 500 and "Failed to parse input" in text:
            raise Undecodable(said)
        if status == 500 or (status != 200 and NOT_JSON in text):
            raise Failed(said)
        if status != 200:
            raise (Rejected if 400 <= status < 500 else Refusal)(said)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise Refusal(f"{said}, which is not JSON; check the url") from None

    def _exchange(self, url: str, body: dict[str, Any] | None) -> tuple[int, str]:
        deadline, received = time.monotonic() + self._seconds, bytearray()
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, url, json=body, headers=headers) as response:
                for part in response.iter_bytes():
                    received += part
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
                    if len(received) > _MOST_BYTES:
                        raise Refusal(f"{url} answered with over {_MOST_BYTES >> 20} MiB")
        except httpx.TimeoutException:
            message = f"{url} did not answer in {self._seconds:g} s; raise the candidate's timeout"
            raise Refusal(message) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            reason = self._hidden(describe(error))
            raise Refusal(f"{url} cannot be reached ({reason}); is it running?") from None
        return response.status_code, received.decode(errors="replace")

    def _hidden(self, text: str) -> str:
        """A server may quote the key that it refuses."""
        return text.replace(self._key, "...") if self._key else text
