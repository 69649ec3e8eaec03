"""The caller's own ranks, each of which has called `compare`. Rank 0 judges."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from parity.core.errors import SpecError, describe
from parity.sides.ranks.group import Group, Lost, Reply, message, refusal, reply_to
from parity.sides.ranks.rank import Rank

Found = TypeVar("Found")


class JoinedGroup(Group):
    def __init__(self, device: torch.device, side: Callable[..., Any]) -> None:
        self.size, self._served = dist.get_world_size(), Rank(device, side)
        # Apart from the caller's group, and patient: the others wait while the oracle runs.
        self._channel = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def _broadcast(self, value: Any = None) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._channel)
        return box[0]

    def _answer(self, sent: bytes) -> list[Reply]:
        replies: Any = [None] * self.size if dist.get_rank() == 0 else None
        dist.gather_object(reply_to(self._served, sent), replies, dst=0, group=self._channel)
        return list(replies or ())

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        sent = message(method, *arguments)
        try:
            replies = self._answer(self._broadcast(sent))
        except RuntimeError as error:
            raise Lost(f"a rank has left the group ({describe(error)[:200]})") from error
        if refused := refusal(dict(enumerate(replies))):
            raise refused
        return [reply.value for reply in replies]

    def on_rank_0(self, work: Callable[[], Found]) -> Found:
        """Every rank gets what `work` returns there, or its `SpecError`."""
        if dist.get_rank() == 0:
            ended: Any = RuntimeError("The comparison was stopped on rank 0.")
            try:
                ended = work()
            except SpecError as error:
                ended = error
            finally:
                self._tell(ended)
        else:
            while isinstance(ended := self._broadcast(), bytes):
                self._answer(ended)
            ended = pickle.loads(ended[0])
        dist.destroy_process_group(self._channel)
        if isinstance(ended, Exception):
            raise ended
        found: Found = ended
        return found

    def _tell(self, ended: object) -> None:
        with suppress(RuntimeError):  # A rank has left, which the report says.
            self._broadcast([pickle.dumps(ended)])
