"""Ranks that parity starts itself, each as a `Peer`."""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack, closing, suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parity.core.errors import Refusal
from parity.report.figures import ranks_named
from parity.report.progress import Progress
from parity.sides.devices import accelerator_count
from parity.sides.process.peer import Peer
from parity.sides.ranks.group import Group, Lost, refusal
from parity.sides.ranks.rank import Rank

#: Ranks that wait for each other use no CPU. A loaded machine still gives a busy one far more than
#: this share of a core, and a rank that sleeps or reads for this long is rare.
IDLE_SECONDS, _IDLE_SHARE = 30.0, 0.04
#: NCCL spins while it waits. This is torch's own limit on a collective.
LONGEST_SECONDS = 600.0
# After one rank has raised, how long the others get to reply before they count as stuck.
_GRACE_SECONDS = 5.0


class SpawnedGroup(Group):
    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._ranks: list[Peer] = []
        self._started = ExitStack()
        weakref.finalize(self, self._started.close)

    def close(self) -> None:
        self._started.close()
        self._ranks, self.is_open = [], False

    def _start(self) -> None:
        kind, count = self._device.type, accelerator_count()
        if kind not in dist.Backend.default_device_backend_map:
            raise Refusal(f"torch.distributed has no back end for {kind}; set device to cpu")
        if kind != "cpu" and count < self.size:
            raise Refusal(
                f"{self.size} ranks need a {kind} device each, and there are {count}; "
                "lower ranks, or set device to cpu"
            )
        self._store = Path(self._started.enter_context(TemporaryDirectory()), "store")
        variables = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], **os.environ} | {
            "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.size)),
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
        }
        for rank in range(self.size):
            own = variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            peer = Peer(Progress(), "rank", torch.device("cpu"), env=own, stdin=subprocess.DEVNULL)
            self._ranks.append(self._started.enter_context(closing(peer)))

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        try:
            if not self._ranks:
                self._start()
            for peer in self._ranks:
                peer.send(_on_rank, (self._store, self._device.type, method, *arguments))
            replies = self._replies()
        except BaseException:
            self.close()
            raise
        if error := refusal(replies):
            messages = [reply.get("error", {}).get("message") for reply in replies.values()]
            if messages.count(messages[0]) < self.size:
                self.close()  # Not all raised the same error, so some may be inside a collective.
            raise error
        return [replies[rank]["value"] for rank in range(self.size)]

    def _replies(self) -> dict[int, dict[str, Any]]:
        """In the order of arrival. Some are missing only if another is an error."""
        replies: dict[int, dict[str, Any]] = {}
        start = since = last = time.monotonic()
        used = self._cpu_seconds()
        while waiting := [rank for rank in range(self.size) if rank not in replies]:
            ready = wait([self._ranks[rank].connection for rank in waiting], 1)
            for rank in (rank for rank in waiting if self._ranks[rank].connection in ready):
                try:
                    replies[rank] = self._ranks[rank].receive()
                except (EOFError, OSError):
                    status = (process := self._ranks[rank].process) and process.wait()
                    raise Lost(f"rank {rank} died with status {status}") from None
            now = time.monotonic()
            last = now if ready else last
            if refusal(replies) and now - last > _GRACE_SECONDS:
                break
            idle = now - since > IDLE_SECONDS
            least = used + _IDLE_SHARE * (now - since) * self.size
            if idle and (total := self._cpu_seconds()) > least:
                idle, since, used = False, now, total
            if not ready and (idle or now - start > LONGEST_SECONDS):
                raise Lost(
                    f"{ranks_named(waiting)} hung for "
                    f"{now - start:.0f} s; check that every rank makes the same collective calls"
                )
        return replies

    def _cpu_seconds(self) -> float:
        """Of the ranks and their child processes, such as a compiler."""
        total = 0.0
        for process in filter(None, (peer.process for peer in self._ranks)):
            with suppress(psutil.Error):
                family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                total += sum(sum(each.cpu_times()[:4]) for each in family)
        return total


def _end_with_parent(parent: int) -> None:
    """A rank that is inside a collective would not notice that its connection has closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


@cache
def _joined(store: Path, kind: str) -> Rank:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    return Rank(device)


def _on_rank(store: Path, kind: str, method: str, *arguments: Any) -> Any:
    return getattr(_joined(store, kind), method)(*arguments)
