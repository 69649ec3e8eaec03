"""Connections to Postgres on which nothing waits for ever."""

from typing import Any

import psycopg
import sqlalchemy as sa

from ..settings import Settings
from .deadline import is_unlimited

# A frozen server's kernel still accepts connections, so this follows a query that timed out.
_CONNECT_SECONDS = 3


class _Connection(psycopg.Connection[Any]):
    """`statement_timeout` would not do: a frozen server enforces nothing."""

    seconds: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None or is_unlimited():
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(gen, interval, self.seconds)
        except psycopg.errors._WaitTimeout:
            self.close()
            message = f"no answer within {self.seconds:g} s (PARITY_DATABASE_TIMEOUT)"
            raise psycopg.OperationalError(message) from None


def postgres_engine(url: sa.URL, settings: Settings, client_name: str) -> sa.Engine:
    seconds = settings.database_timeout
    engine = sa.create_engine(
        url,
        connect_args={
            "application_name": client_name,
            "connect_timeout": max(_CONNECT_SECONDS, int(seconds / 2)),
            "keepalives_idle": 10,
            "tcp_user_timeout": 30_000,
        },
        pool_pre_ping=True,
        pool_size=5,
        max_overflow=10 + settings.slots,
        pool_timeout=seconds,
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, arguments: Any, keywords: Any) -> _Connection:
        connection = _Connection.connect(*arguments, **keywords)
        connection.seconds = seconds
        # A frozen process must not keep a job's row locked against the worker that takes over.
        idle_ms = int(max(settings.worker_timeout, 10) * 1000)
        connection.execute(f"SET idle_in_transaction_session_timeout = {idle_ms}")
        # Or the server would go on waiting for each client that has given up.
        connection.execute(f"SET lock_timeout = {int(seconds * 1000)}")
        connection.commit()
        return connection

    return engine
