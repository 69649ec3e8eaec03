"""Measures a sandbox's files from outside. They take memory that no process is charged for."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .sandbox import SCRATCH, SHARED_MEMORY

# What Linux's tmpfs reckons for a file, apart from its contents.
_BYTES_PER_FILE = 1024
# The errors from looking at a process that has ended.
_ENDED = (FileNotFoundError, ProcessLookupError, PermissionError)


def scratch_bytes(pids: Sequence[int]) -> int:
    return _in_folders(pids) + _in_no_folder(pids)


def _in_folders(pids: Sequence[int]) -> int:
    folders = (SCRATCH, SHARED_MEMORY)
    # bubblewrap's own first process still sees the machine's folders.
    seen, total = {Path(folder).stat().st_dev for folder in folders if Path(folder).exists()}, 0
    for path in (Path(f"/proc/{pid}/root{folder}") for pid in pids for folder in folders):
        with suppress(*_ENDED):
            if (device := path.stat().st_dev) not in seen:
                usage = os.statvfs(path)
                total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
                total += (usage.f_files - usage.f_ffree) * _BYTES_PER_FILE
                seen.add(device)
    return total


def _in_no_folder(pids: Sequence[int]) -> int:
    """The files from `memfd_create`."""
    sizes = {}
    for pid in pids:
        with suppress(*_ENDED):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):  # It was closed.
                    if str(link.readlink()).startswith("/memfd:"):
                        status = link.stat()
                        sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
