"""The web application: the API and the dashboard, put together and served by uvicorn."""

import math
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from parity import __version__
from parity.spec.schema import Spec

from .access.tokens import tokens_in_use
from .api import commits, jobs, models, operations, repro, uploads
from .api.hooks import hooks_router
from .api.metrics import TimeRequests, make_registry
from .api.waiting import Waiters
from .context import Service
from .dashboard.mount import mount_dashboard
from .errors import SetupError
from .logs import log
from .settings import is_loopback
from .web.problems import ProblemDetails, add_handlers


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas that FastAPI cannot find, because their routes handle raw bytes."""
        if self.openapi_schema is None:
            _, named = models_json_schema(
                [(Spec, "validation"), (ProblemDetails, "serialization")],
                ref_template="#/components/schemas/{model}",
            )
            schemas = super().openapi()["components"]["schemas"]
            schemas.update(named["$defs"] | schemas)
        return super().openapi()


def create_app(service: Service) -> FastAPI:
    app = _App(
        title="parity",
        version=__version__,
        summary="Is the faster implementation still the same model? If not, where and why?",
        # FastAPI's own pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.waiters = Waiters(service)
    app.state.metrics = make_registry(service)
    app.state.stored_at = -math.inf
    add_handlers(app)
    app.add_middleware(TimeRequests, registry=app.state.metrics)
    for part in (jobs, commits, repro, uploads, models, operations):
        app.include_router(part.router)
    app.include_router(hooks_router(service))
    mount_dashboard(app, service)
    return app


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        with service.database.read() as connection:
            if not tokens_in_use(connection):
                _without_tokens(service)
        self._app = create_app(service)
        config = uvicorn.Config(
            self._app, log_config=None, access_log=False, timeout_graceful_shutdown=5
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.waiters.close()
        await super().shutdown(sockets)


def _without_tokens(service: Service) -> None:
    settings, advice = service.settings, "`parity token create NAME --scope admin`"
    if not is_loopback(settings.host):
        raise SetupError(
            f"Serving on {settings.host} would let anyone on the network run jobs. "
            f"First make a token with {advice}."
        )
    if settings.is_local:
        log.info("Open to everyone on this machine: %s has no token", service.database.name)
    else:
        log.warning("With PARITY_PUBLIC_URL, only webhooks work until there is a token: %s", advice)
