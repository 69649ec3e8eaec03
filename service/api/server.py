"""Runs the API on uvicorn."""

import socket

import uvicorn

from ..access.tokens import tokens_in_use
from ..context import Service
from ..errors import SetupError
from ..settings import is_loopback
from .app import create_app


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        _require_tokens_beyond_loopback(service)
        self._app = create_app(service)
        config = uvicorn.Config(
            self._app, log_config=None, access_log=False, timeout_graceful_shutdown=5
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.waiters.close()
        await super().shutdown(sockets)


def _require_tokens_beyond_loopback(service: Service) -> None:
    with service.database.read() as connection:
        if not is_loopback(service.settings.host) and not tokens_in_use(connection):
            raise SetupError(
                f"Serving on {service.settings.host} would let anyone on the network run jobs. "
                "First make a token with `parity token create NAME --scope admin`."
            )
