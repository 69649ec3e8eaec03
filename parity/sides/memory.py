"""How much memory this process may still use, and giving back what it has freed."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from parity.sides.devices import accelerator_in_use

#: Set by whoever supervises this process, and would end it past so many bytes.
supervised_limit: int | None = None
# With transformers loaded, a collection takes 0.3 s: as long as judging a block of SmolLM2-135M.
# A block of a 1B model leaves more than this, so those are still collected one by one.
_WORTH_COLLECTING = 200e6
_least_in_use = 0


def host_limit() -> int:
    """The least of the machine's memory, its container's and this process's own limits."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), supervised_limit]
    if sys.platform == "linux":
        import resource

        limits.append(max(resource.getrlimit(resource.RLIMIT_DATA)[0], 0))
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(filter(None, limits))


def shares_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


def available(device: torch.device) -> int:
    """Other processes on the host are not counted, so that a busy machine gets the same plan. An
    accelerator that does not tell is taken to have as much as the host."""
    if not shares_host_memory(device):
        with suppress(RuntimeError):
            counts = torch.accelerator
            cached = counts.memory_reserved(device) - counts.memory_allocated(device)
            return counts.get_memory_info(device)[0] + cached
    return host_limit() - _held_on_host()


def give_back() -> None:
    """Free what only cycles hold, and return to the system what the allocators keep for reuse."""
    gc.collect()
    if accelerator_in_use():
        with suppress(RuntimeError):  # Not every plug-in's allocator can.
            torch.accelerator.empty_cache()
    trim_heap()


def trim_heap() -> None:
    with suppress(AttributeError, OSError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def give_back_if_grown() -> None:
    """For a loop whose steps may each leave little behind."""
    global _least_in_use
    _least_in_use = min(_least_in_use, now := _in_use())
    if not now or now - _least_in_use > _WORTH_COLLECTING:
        give_back()
        _least_in_use = _in_use()


def _in_use() -> int:
    on_device = 0
    if accelerator_in_use():
        with suppress(RuntimeError):
            on_device = torch.accelerator.memory_allocated()
    return _held_on_host() + on_device


def _held_on_host() -> int:
    """Mapped files aside; 0 except on Linux. A side's own environment may have no psutil."""
    resident = from_files = 0
    with suppress(OSError):
        resident, from_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")
