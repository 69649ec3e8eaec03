"""Puts the API, the hooks and the dashboard together."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from parity import __version__
from parity.spec.schema import Spec

from ..context import Service
from ..dashboard.app import mount_dashboard
from ..forges.routes import mount_forges
from . import jobs, models, operations, repro, uploads
from .metrics import TimeRequests, make_registry
from .problems import ProblemDetails, add_handlers
from .waiting import Waiters


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the schemas that routes name only by reference, since they handle raw bytes."""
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
    add_handlers(app)
    app.add_middleware(TimeRequests, registry=app.state.metrics)
    for part in (jobs, repro, uploads, models, operations):
        app.include_router(part.router)
    mount_forges(app, service)
    mount_dashboard(app, service)
    return app
