"""Runs the small cases of a sweep in several processes at once.

A small case spends its time in Python and in operators too short to share out, so a second thread
gains it nothing, and a second process halves the sweep.
"""

import queue
import threading
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

from parity.spec.cases import Case, expand

from .supervisor import Run, Update

# Above this estimate, products are large enough for torch's own threads to pay.
_SMALL_BYTES = 2**29
# Below this one, waking a second thread costs more than it gives.
_TINY_BYTES = 2**22
# A new process costs about as much as two small cases.
_GROUPS_PER_LANE = 4
# A process with torch and one small case stays well under this.
_LANE_BYTES = 2**30
_ENDED = object()


def _shares_a_machine(case: Case, devices: Collection[str]) -> bool:
    """False for a case that is timed, or that runs code which may not expect company."""
    on_cpu = all(d == "cpu" or (d == "auto" and set(devices) <= {"cpu"}) for d in case.devices)
    sides = case.reference, case.candidate
    ours = not any(
        side.implementation.user_code or side.implementation.costly or side.spec.environment
        for side in sides
    )
    timed = "speed" in case.checks or case.family.timed
    small = 0 < case.estimated_bytes <= _SMALL_BYTES and not case.spec.pretrained
    return on_cpu and ours and small and not timed


def plan_lanes(
    cases: Sequence[Case], devices: Collection[str], threads: int, memory: int | None
) -> list[list[int]]:
    """The cases' indices, by process. Cases that share a reference stay together."""
    groups = {group: at for at, group in enumerate(dict.fromkeys(case.group for case in cases))}
    count = min(threads, len(groups) // _GROUPS_PER_LANE, (memory or 2**63) // _LANE_BYTES)
    if count < 2 or not all(_shares_a_machine(case, devices) for case in cases):
        count = 1
    return [[c.index for c in cases if groups[c.group] % count == lane] for lane in range(count)]


def updates_in_lanes(
    run: Run, only: Sequence[int], devices: Collection[str], threads: int
) -> Generator[Update, None, None]:
    """As `run.updates(only)`, on a machine with these devices and threads for the job."""
    cases = expand(run.specs, only)
    lanes = plan_lanes(cases, devices, threads, run.limits.memory)
    tiny = all(_shares_a_machine(c, devices) and c.estimated_bytes <= _TINY_BYTES for c in cases)
    share = 1 if tiny else threads // len(lanes)
    each = run if share == threads else replace(run, threads=share)
    return _merged([each.updates(lane) for lane in lanes]) if lanes[1:] else each.updates(only)


def _merged(sources: Sequence[Generator[Update, None, None]]) -> Generator[Update, None, None]:
    """Each source gives a tick every so often, at which its thread sees that it should stop."""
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
