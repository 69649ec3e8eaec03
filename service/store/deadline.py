"""Lifts the time limit on queries, for upkeep whose time grows with the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_unlimited = ContextVar("unlimited", default=False)
is_unlimited = _unlimited.get


@contextmanager
def without_deadline() -> Iterator[None]:
    token = _unlimited.set(True)
    try:
        yield
    finally:
        _unlimited.reset(token)
