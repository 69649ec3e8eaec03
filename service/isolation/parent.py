"""The warm parent: a program that imports the engine once and then only forks.

It is started afresh with a clean environment, so its memory holds no secret and no other job's
spec. When its control socket closes, however the worker died, it kills every job and exits.
"""

import gc
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from . import child


def serve(control: socket.socket, scratch: str) -> NoReturn:
    # Only Linux can safely go on after a fork: on macOS, Metal and Objective-C break.
    warm = sys.platform == "linux"
    if warm:
        from parity.engine import preload

        preload()
        child.adopt_orphans()
        gc.freeze()  # Or garbage collection in a child would touch, and so copy, every page.
    exits, exit_writer = socket.socketpair()
    exit_writer.setblocking(False)
    signal.set_wakeup_fd(exit_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, int] = {}
    while True:
        readable, _, _ = select.select([control, exits], [], [])
        if exits in readable:
            exits.recv(4096)
            _report_exits(children)
        if control not in readable:
            continue
        descriptors: list[int] = []
        with suppress(ConnectionError):
            _, descriptors, _, _ = socket.recv_fds(control, 1, 3)
        if not descriptors:
            for pid in children:
                _kill_group(pid)
            _kill_adopted(keep=())
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)
        status, events, output = descriptors
        sockets = [control.fileno(), exits.fileno(), exit_writer.fileno(), status]
        if (pid := os.fork()) == 0:
            _become_child(events, output, [*sockets, *children.values()], warm)
        os.close(events)
        os.close(output)
        children[pid] = status
        with suppress(OSError):
            os.write(status, b"%d\n" % pid)


def _kill_group(pid: int) -> None:
    """Kill a job's process group, and the process itself in case it has no group yet."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _report_exits(children: dict[int, int]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(OSError):
                os.write(children[pid], b"%d\n" % os.waitstatus_to_exitcode(status))
            os.close(children.pop(pid))
    _kill_adopted(keep=children)


def _kill_adopted(keep: Collection[int]) -> None:
    """Kill the processes that left a job's group, which we adopt when the job ends. Linux only."""
    listing = Path(f"/proc/self/task/{os.getpid()}/children")
    with suppress(OSError):
        while strays := [pid for pid in map(int, listing.read_text().split()) if pid not in keep]:
            for pid in strays:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _become_child(events: int, output: int, inherited: list[int], warm: bool) -> NoReturn:
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(events, not warm)
        if not warm:
            os.execv(sys.executable, [sys.executable, "-P", "-m", child.__name__, str(events)])
        child.main(events)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
