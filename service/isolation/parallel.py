"""Runs the small cases of a sweep in several processes at once.

A small case spends its time in Python and in operators too short to split across threads. A second
thread gains it nothing, but a second process halves the sweep's time.
"""

import queue
import threading
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

from parity.spec.cases import Case, expand

from .supervisor import Supervisor, Update

# Above this memory estimate, matrix products are large enough to gain from torch's threads.
_SMALL_BYTES = 2**29
# Below this one, waking a second thread costs more than it gives.
_TINY_BYTES = 2**22
# A new process costs about as much as two small cases.
_GROUPS_PER_PROCESS = 4
# A process with torch and one small case stays well under this.
_PROCESS_BYTES = 2**30
_ENDED = object()


def _can_run_in_parallel(case: Case, devices: Collection[str]) -> bool:
    """Only small, untimed CPU cases of built-in code: other code may expect to run alone."""
    on_cpu = all(d == "cpu" or (d == "auto" and set(devices) <= {"cpu"}) for d in case.devices)
    sides = case.reference, case.candidate
    built_in = not any(
        side.implementation.user_code or side.implementation.costly or side.spec.environment
        for side in sides
    )
    timed = "speed" in case.checks or case.family.timed
    small = 0 < case.estimated_bytes <= _SMALL_BYTES and not case.spec.pretrained
    return on_cpu and built_in and small and not timed


def split_across_processes(
    cases: Sequence[Case], devices: Collection[str], threads: int, memory: int | None
) -> list[list[int]]:
    """The indices of the cases for each process. Cases that share a reference stay together."""
    groups = {group: at for at, group in enumerate(dict.fromkeys(case.group for case in cases))}
    count = min(threads, len(groups) // _GROUPS_PER_PROCESS, (memory or 2**63) // _PROCESS_BYTES)
    if count < 2 or not all(_can_run_in_parallel(case, devices) for case in cases):
        count = 1
    return [[c.index for c in cases if groups[c.group] % count == part] for part in range(count)]


def parallel_updates(
    supervisor: Supervisor, only: Sequence[int], devices: Collection[str], threads: int
) -> Generator[Update, None, None]:
    """Like `supervisor.updates(only)`, but in parallel where that is faster on this machine."""
    cases = expand(supervisor.specs, only)
    parts = split_across_processes(cases, devices, threads, supervisor.limits.memory)
    tiny = all(_can_run_in_parallel(c, devices) and c.estimated_bytes <= _TINY_BYTES for c in cases)
    share = 1 if tiny else threads // len(parts)
    each = supervisor if share == threads else replace(supervisor, threads=share)
    return _merged([each.updates(part) for part in parts]) if parts[1:] else each.updates(only)


def _merged(sources: Sequence[Generator[Update, None, None]]) -> Generator[Update, None, None]:
    """Interleave `sources`, with a thread for each. Sources tick regularly, so threads can stop."""
    arrived: queue.SimpleQueue[object] = queue.SimpleQueue()
    stop = threading.Event()

    def follow(source: Generator[Update, None, None]) -> None:
        try:
            with closing(source):
                for update in source:
                    if stop.is_set():
                        break
                    arrived.put(update)
        except Exception as error:
            arrived.put(error)
        finally:
            arrived.put(_ENDED)

    followers = [threading.Thread(target=follow, args=[each], daemon=True) for each in sources]
    for follower in followers:
        follower.start()
    try:
        for _ in followers:
            while (update := arrived.get()) is not _ENDED:
                if isinstance(update, Exception):
                    raise update
                yield cast(Update, update)
    finally:
        stop.set()
        for follower in followers:
            follower.join()
