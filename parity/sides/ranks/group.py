"""The interface to a set of ranks, and the messages that pass."""

import pickle
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import cloudpickle

from parity.core.errors import Refusal, describe
from parity.report.figures import ranks_named


class Lost(Exception):
    """A rank died or hung. Unlike a refusal, this ends the case."""


class Reply(NamedTuple):
    value: Any = None
    error: str | None = None


def message(method: str, *arguments: Any) -> bytes:
    """Functions go by value, so that one from a script or a notebook can be sent."""
    return bytes(cloudpickle.dumps((method, arguments)))


def reply_to(served: object, received: bytes) -> Reply:
    try:
        method, arguments = pickle.loads(received)
        return Reply(getattr(served, method)(*arguments))
    except Exception as error:
        return Reply(error=describe(error))


def refusal(replies: dict[int, Reply]) -> Refusal | None:
    """The first error to arrive, which the others may only follow from."""
    first = next((reply.error for reply in replies.values() if reply.error), None)
    ranks = sorted(rank for rank, reply in replies.items() if reply.error == first)
    return Refusal(f"on {ranks_named(ranks)}: {first}") if first else None


class Group(ABC):
    size: int
    #: Whether its ranks have built the side.
    is_open = False

    @abstractmethod
    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `Rank` on each. Raises `Refusal` if one raises, and `Lost`."""

    def close(self) -> None:  # noqa: B027
        """End the processes that it started. The next `ask` starts new ones."""
