"""Ranks that are started here. As a script, this file is one of them."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parity.core.errors import Refusal
from parity.report.figures import ranks_named
from parity.sides.devices import accelerator_count
from parity.sides.ranks.group import Group, Lost, Reply, message, refusal, reply_to
from parity.sides.ranks.rank import Rank

#: Ranks that wait for each other use no CPU. A loaded machine still gives a busy one far more than
#: this share of a core, and a rank that sleeps or reads for this long is rare.
IDLE_SECONDS, _IDLE_SHARE = 30.0, 0.04
#: NCCL spins while it waits. This is torch's own limit on a collective.
LONGEST_SECONDS = 600.0
# After one rank has raised, for the others to raise too and not be left in a collective.
_GRACE_SECONDS = 5.0


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.wait()


class SpawnedGroup(Group):
    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._device = size, device
        self._ranks: dict[Connection, subprocess.Popen[bytes]] = {}
        self._started = ExitStack()
        weakref.finalize(self, self._started.close)

    def close(self) -> None:
        self._started.close()
        self._ranks, self.is_open = {}, False

    def _start(self) -> None:
        kind, count = self._device.type, accelerator_count()
        if kind not in dist.Backend.default_device_backend_map:
            raise Refusal(f"torch.distributed has no back end for {kind}; set device to cpu")
        if kind != "cpu" and count < self.size:
            raise Refusal(
                f"{self.size} ranks need a {kind} device each, and there are {count}; "
                "lower ranks, or set device to cpu"
            )
        store = Path(self._started.enter_context(TemporaryDirectory()), "store")
        variables = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], **os.environ} | {
            "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.size)),
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
        }
        for rank in range(self.size):
            near, far = socket.socketpair()
            with far:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(far.fileno()), store, kind],
                    env=variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[far.fileno()],
                )
            self._started.callback(_end, process)
            self._ranks[self._started.enter_context(Connection(near.detach()))] = process

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        sent = message(method, *arguments)
        try:
            if not self._ranks:
                self._start()
            for connection in self._ranks:
                with suppress(OSError):  # It has died, which the wait for its reply reports.
                    connection.send_bytes(sent)
            replies = self._replies()
        except BaseException:
            self.close()
            raise
        if error := refusal(replies):
            if len({reply.error for reply in replies.values()}) > 1 or len(replies) < self.size:
                self.close()  # They are out of step.
            raise error
        return [replies[rank].value for rank in range(self.size)]

    def _replies(self) -> dict[int, Reply]:
        """In the order of arrival. Some are missing only if another is an error."""
        numbers = {connection: rank for rank, connection in enumerate(self._ranks)}
        replies: dict[int, Reply] = {}
        start = since = last = time.monotonic()
        used = self._cpu_seconds()
        while waiting := [each for each, rank in numbers.items() if rank not in replies]:
            ready = wait(waiting, 1)
            for connection in (each for each in waiting if each in ready):
                try:
                    replies[numbers[connection]] = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    status = self._ranks[connection].wait()
                    raise Lost(f"rank {numbers[connection]} died with status {status}") from None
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
                    f"{ranks_named([numbers[each] for each in waiting])} hung for "
                    f"{now - start:.0f} s; check that every rank makes the same collective calls"
                )
        return replies

    def _cpu_seconds(self) -> float:
        """With their children's, such as a compiler's."""
        total = 0.0
        for process in self._ranks.values():
            with suppress(psutil.Error):
                family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                total += sum(sum(each.cpu_times()[:4]) for each in family)
        return total


def _end_with_parent(parent: int) -> None:
    """A rank that is inside a collective would not notice that its connection has closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(descriptor: str, store: str, kind: str) -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    served = Rank(device)
    with Connection(int(descriptor)) as connection, suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            connection.send_bytes(pickle.dumps(reply_to(served, connection.recv_bytes())))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
