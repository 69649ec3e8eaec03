"""Runs pieces of work in other processes, and replaces one that dies or breaks its device."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

Result = dict[str, object]
#: From a name, its result, and whether the process can go on.
Perform = Callable[[str], tuple[Result, bool]]


def perform_all(
    perform: Perform, names: Iterable[str], jobs: int, seconds: float
) -> dict[str, Result]:
    """What has not ended after `seconds` gets no verdict."""
    results = {name: _no_verdict("There was no time left for it.") for name in names}
    waiting, deadline = iter(list(results)), time.monotonic() + seconds
    with ThreadPoolExecutor(jobs) as threads:
        for found in threads.map(lambda _: dict(_feed(perform, waiting, deadline)), range(jobs)):
            results |= found
    return results


def _feed(perform: Perform, names: Iterator[str], deadline: float) -> Iterator[tuple[str, Result]]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    name = next(names, None)
    while name and time.monotonic() < deadline:
        near, far = context.Pipe()
        with far:
            (process := context.Process(target=_serve, args=(perform, far))).start()
        usable = True
        while name and usable:
            result, usable = _ask(near, name, deadline)
            yield name, result
            name = next(names, None)
        process.kill()
        process.join()


def _ask(connection: Connection, name: str, deadline: float) -> tuple[Result, bool]:
    try:
        connection.send(name)
        if connection.poll(max(0, deadline - time.monotonic())):
            return connection.recv()
    except (EOFError, OSError):
        return _no_verdict("Its process crashed."), False
    return _no_verdict("It did not end in time."), False


def _serve(perform: Perform, connection: Connection) -> None:
    while True:
        connection.send(perform(connection.recv()))


def _no_verdict(why: str) -> Result:
    return {"verdict": None, "summary": why}
