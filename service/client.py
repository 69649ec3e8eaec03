"""The command line's side of the HTTP API."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx

from parity.core.errors import Refusal, shown

from .errors import SetupError

_PASSING = (429, 502, 503, 504)


class Client:
    """Rides out an outage of up to `patience` seconds, so each request must be safe to repeat."""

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

    def submit(self, specs: object, query: Mapping[str, Any], key: str) -> dict[str, Any]:
        headers = {b"Idempotency-Key": key.encode()}
        return self._ask(
            lambda: self._http.post("/v1/jobs", json=specs, params=query, headers=headers)
        )

    def job(self, job_id: str, wait: float) -> dict[str, Any]:
        return self._ask(lambda: self._http.get(f"/v1/jobs/{job_id}", params={"wait": wait}))

    def upload(self, path: Path) -> str:
        def send() -> httpx.Response:
            with path.open("rb") as file:
                return self._http.post("/v1/uploads", content=file, params={"name": path.name})

        return str(self._ask(send)["path"])

    def _ask(self, send: Callable[[], httpx.Response]) -> dict[str, Any]:
        deadline, pause = None, 0.25
        while True:
            try:
                response = send()
                if response.status_code not in _PASSING:
                    return self._read(response)
                trouble, asked = _detail(response), response.headers.get("Retry-After", "")
            except httpx.TransportError as error:
                trouble, asked = str(error) or type(error).__name__, ""
            deadline = deadline or time.monotonic() + self._patience
            if (left := deadline - time.monotonic()) <= 0:
                raise Refusal(f"Gave up on {self.url}: {trouble}")
            self._notify(f"Waiting for {self.url}: {trouble}")
            time.sleep(min(int(asked) if asked.isdecimal() else pause, left))
            pause = min(pause * 2, 4)

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        if response.is_client_error:
            raise SetupError(_detail(response))
        try:
            body = response.json()
        except ValueError:
            body = None
        if not response.is_success or not isinstance(body, dict) or "id" not in body:
            raise Refusal(f"{self.url} gave no usable answer. {_detail(response)}")
        return body


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        return f"It answered {response.status_code} {response.reason_phrase}. Is that parity?"
