"""Asks another runtime, from around a call of it, for the values that it computes on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

#: Where it is to put its values; None for a plain run.
WANTED = ContextVar[dict[str, Tensor] | None]("inner values", default=None)


@contextmanager
def inner_values_to(values: dict[str, Tensor] | None) -> Iterator[None]:
    token = WANTED.set(values)
    try:
        yield
    finally:
        WANTED.reset(token)
