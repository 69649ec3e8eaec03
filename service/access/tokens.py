"""API tokens and the sessions opened with them. Only their digests are stored."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from parity.core.errors import shown, unknown_name

from ..errors import SetupError
from ..store.columns import now
from ..store.database import Database
from ..store.tables import sessions, tokens
from .scopes import Scope

SESSION_LIFETIME = timedelta(days=14)
_LIVE = tokens.c.revoked_at.is_(None)


@dataclass(frozen=True)
class Caller:
    #: The token's name; None where the service runs without tokens.
    name: str | None
    scope: Scope


def _digest(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow, salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_token(database: Database, name: str, scope: Scope) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise SetupError(f"{shown(name)} cannot name a token. Use up to 64 of A-Z a-z 0-9 . _ @ -")
    secret = f"parity_{secrets.token_urlsafe(32)}"
    with database.write() as connection:
        if connection.scalar(sa.select(tokens.c.name).where(_LIVE, tokens.c.name == name)):
            raise SetupError(f"There is a token named {name!r}. Revoke it, or choose another name.")
        row = {"digest": _digest(secret), "name": name, "scope": scope, "created_at": now()}
        connection.execute(tokens.insert(), row)
    return secret


def list_tokens(database: Database) -> list[sa.Row[Any]]:
    columns = (tokens.c.name, tokens.c.scope, tokens.c.created_at, tokens.c.revoked_at)
    with database.read() as connection:
        return list(connection.execute(sa.select(*columns).order_by(tokens.c.created_at)))


def revoke_token(database: Database, name: str) -> None:
    with database.write() as connection:
        revoke = tokens.update().where(_LIVE, tokens.c.name == name).values(revoked_at=now())
        if not connection.execute(revoke).rowcount:
            known = list(connection.scalars(sa.select(tokens.c.name).where(_LIVE)))
            raise SetupError(unknown_name("token", name, known or ["none"]))


def tokens_in_use(connection: sa.Connection) -> bool:
    """Revoked tokens count, so that revoking the last one does not open the service to all."""
    return connection.scalar(sa.select(tokens.c.digest).limit(1)) is not None


def token_caller(connection: sa.Connection, secret: str) -> Caller | None:
    return _caller(connection, tokens.select().where(tokens.c.digest == _digest(secret)))


def session_caller(connection: sa.Connection, secret: str) -> Caller | None:
    current = (sessions.c.digest == _digest(secret), sessions.c.expires_at > now())
    return _caller(connection, tokens.select().join(sessions).where(*current))


def open_session(database: Database, token: str) -> str | None:
    """The new session's secret, or None if the token is not valid."""
    secret = secrets.token_urlsafe(32)
    with database.read() as connection:
        if token_caller(connection, token) is None:
            return None
    with database.write() as connection:
        row = {"digest": _digest(secret), "token": _digest(token)}
        connection.execute(sessions.insert().values(**row, expires_at=now() + SESSION_LIFETIME))
    return secret


def close_session(database: Database, secret: str) -> None:
    with database.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.digest == _digest(secret)))


def _caller(connection: sa.Connection, query: sa.Select[Any]) -> Caller | None:
    row = connection.execute(query.where(_LIVE)).first()
    return None if row is None else Caller(row.name, Scope(row.scope))
