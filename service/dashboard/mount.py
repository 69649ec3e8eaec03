"""Adds the dashboard to the application."""

import hashlib
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..context import Service
from ..web.problems import as_problem
from .pages import (
    accepted,
    api_reference,
    case,
    compare,
    history,
    job,
    jobs,
    new_job,
    operations,
    reproduction,
    session,
)
from .responses import error_page
from .templating import STATIC, environment

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no-referrer our own forms would post `Origin: null`, which the guard refuses.
    "Referrer-Policy": "same-origin",
}


class _SecurityHeaders:
    """Added to API responses too: they also hold users' text, and a browser can open them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, receive, send_with_headers)


async def _no_route(request: Request, error: Exception) -> Response:
    browsing = "text/html" in request.headers.get("accept", "")
    if browsing and not request.url.path.startswith("/v1/"):
        return await error_page(request, error)
    return await as_problem(request, error)


def _static_digest() -> str:
    """A hash that goes in each static file's URL, so that browsers reload it after an upgrade."""
    files = sorted(path for path in STATIC.rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:10]


def mount_dashboard(app: FastAPI, service: Service) -> None:
    """Called once, after the API's routes are in place."""
    app.state.templates = environment(urlsplit(service.settings.base_url).path)
    app.state.templates.globals["static_digest"] = _static_digest()
    pages = (jobs, job, case, accepted, reproduction, new_job, history, compare, operations)
    for part in (*pages, session, api_reference):
        app.include_router(part.router)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(_SecurityHeaders)
