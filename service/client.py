"""The command line's side of the HTTP API."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import tenacity

from parity.core.errors import Refusal, shown

from .errors import SetupError

_RETRIED_STATUSES = (429, 502, 503, 504)
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=4)


class _Unavailable(Exception):
    def __init__(self, reason: str, retry_after: str = "") -> None:
        super().__init__(reason)
        self.seconds = int(retry_after) if retry_after.isdecimal() else None


class Rejected(SetupError):
    """The server has turned the request down."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(_detail(response))
        self.status = response.status_code


class Client:
    """Retries for up to `patience` seconds of outage, so each request must be safe to repeat."""

    def __init__(
        self, server: str, token: str | None, patience: float, notify: Callable[[str], None]
    ) -> None:
        self._patience, self._notify = patience, notify
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
            if url.scheme not in ("http", "https") or not url.host:
                raise httpx.InvalidURL("no host")
        except httpx.InvalidURL:
            raise SetupError(
                f"{shown(server)} is not a server's address: http://HOST:PORT."
            ) from None
        if token and not (token.strip().isascii() and token.strip().isprintable()):
            raise SetupError("PARITY_TOKEN has characters that no token has. Copy it again.")
        self.url = str(url.copy_with(userinfo=b"")).rstrip("/")
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._http = httpx.Client(
            base_url=url, headers=headers, timeout=httpx.Timeout(150, connect=5)
        )

    def submit(
        self,
        specs: object,
        query: Mapping[str, Any],
        key: str,
        files: Mapping[str, Path] | None = None,
    ) -> dict[str, Any]:
        """`files` are attached under their names."""
        headers = {b"Idempotency-Key": key.encode()}
        body: dict[str, Any] = {"json": specs}
        if files:
            parts = [("file", (name, path.read_bytes())) for name, path in files.items()]
            body = {"files": [("spec", ("spec.json", json.dumps(specs).encode())), *parts]}
        return self._request(
            lambda: self._http.post("/v1/jobs", params=query, headers=headers, **body)
        )

    def send_parents(self, repository: str | None, parents: Mapping[str, Sequence[str]]) -> None:
        text = "\n".join(" ".join([commit, *own]) for commit, own in parents.items())
        query = {"repository": repository} if repository else {}
        self._request(lambda: self._http.post("/v1/commits", params=query, content=text))

    def job(self, job_id: str, wait: float) -> dict[str, Any]:
        return self._request(lambda: self._http.get(f"/v1/jobs/{job_id}", params={"wait": wait}))

    def upload(self, path: Path) -> str:
        def send() -> httpx.Response:
            with path.open("rb") as file:
                return self._http.post("/v1/uploads", content=file, params={"name": path.name})

        return str(self._request(send)["path"])

    def _request(self, send: Callable[[], httpx.Response]) -> dict[str, Any]:
        # Counted from the first failure, because a request may itself be long, as an upload is.
        deadline = cache(lambda: time.monotonic() + self._patience)

        def wait(state: Any) -> float:
            asked: int | None = state.outcome.exception().seconds
            return min(_BACKOFF(state) if asked is None else asked, deadline() - time.monotonic())

        def report(state: Any) -> None:
            self._notify(f"Waiting for {self.url}: {state.outcome.exception()}")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Unavailable),
            wait=wait,
            stop=lambda _: time.monotonic() >= deadline(),
            before_sleep=report,
            reraise=True,
        )
        try:
            return retrying(self._request_once, send)
        except _Unavailable as error:
            raise Refusal(f"Gave up on {self.url}: {error}") from None

    def _request_once(self, send: Callable[[], httpx.Response]) -> dict[str, Any]:
        try:
            response = send()
        except httpx.TransportError as error:
            raise _Unavailable(str(error) or type(error).__name__) from None
        if response.status_code in _RETRIED_STATUSES:
            raise _Unavailable(_detail(response), response.headers.get("Retry-After", ""))
        if response.is_client_error:
            raise Rejected(response)
        try:
            body = response.json()
        except ValueError:
            body = None
        if (
            not response.is_success
            or not isinstance(body, dict)
            or not body.keys() & {"id", "commits"}
        ):
            raise Refusal(f"{self.url} gave no usable answer. {_detail(response)}")
        return body


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        return f"It answered {response.status_code} {response.reason_phrase}. Is that parity?"
