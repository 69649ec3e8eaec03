"""The interface to a set of ranks, and the set that the caller of `compare` already has."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from parity.core.errors import Refusal, SpecError, describe
from parity.report.figures import ranks_named
from parity.sides.process.host import described
from parity.sides.ranks.rank import Rank

Found = TypeVar("Found")


class Lost(Exception):
    """A rank died or hung. Unlike a refusal, this ends the case."""


def refusal(replies: Mapping[int, Mapping[str, Any]]) -> Refusal | None:
    """The first error to arrive, since the later ones may be only its consequences."""
    errors = {
        rank: reply["error"]["message"] for rank, reply in replies.items() if "error" in reply
    }
    first = next(iter(errors.values()), None)
    ranks = sorted(rank for rank, error in errors.items() if error == first)
    return Refusal(f"on {ranks_named(ranks)}: {first}") if errors else None


class Group(ABC):
    size: int
    #: Whether its ranks have built the side.
    is_open = False

    @abstractmethod
    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `Rank` on each. Raises `Refusal` if one raises, and `Lost`."""

    def close(self) -> None:  # noqa: B027
        """End the processes that it started. The next `ask` starts new ones."""


class JoinedGroup(Group):
    """The caller's own ranks, each of which has called `compare`. Rank 0 judges."""

    def __init__(self, device: torch.device, side: Callable[..., Any]) -> None:
        self.size, self._served = dist.get_world_size(), Rank(device, side)
        # A group of our own, with a long timeout: the others wait while rank 0 runs the oracle.
        self._channel = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def _broadcast(self, value: Any = None) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._channel)
        return box[0]

    def _answer(self, sent: bytes) -> list[dict[str, Any]]:
        try:
            method, arguments = pickle.loads(sent)
            reply = {"value": getattr(self._served, method)(*arguments)}
        except Exception as error:
            reply = {"error": described(error)}
        replies: Any = [None] * self.size if dist.get_rank() == 0 else None
        dist.gather_object(reply, replies, dst=0, group=self._channel)
        return list(replies or ())

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        sent = cloudpickle.dumps((method, arguments))
        try:
            replies = self._answer(self._broadcast(sent))
        except RuntimeError as error:
            raise Lost(f"a rank has left the group ({describe(error)[:200]})") from error
        if refused := refusal(dict(enumerate(replies))):
            raise refused
        return [reply["value"] for reply in replies]

    def on_rank_0(self, work: Callable[[], Found]) -> Found:
        """Every rank gets what `work` returns there, or its `SpecError`."""
        if dist.get_rank() == 0:
            ended: Any = RuntimeError("The comparison was stopped on rank 0.")
            try:
                ended = work()
            except SpecError as error:
                ended = error
            finally:
                with suppress(RuntimeError):  # A rank has left, which the report says.
                    self._broadcast([pickle.dumps(ended)])
        else:
            while isinstance(ended := self._broadcast(), bytes):
                self._answer(ended)
            ended = pickle.loads(ended[0])
        dist.destroy_process_group(self._channel)
        if isinstance(ended, Exception):
            raise ended
        found: Found = ended
        return found
