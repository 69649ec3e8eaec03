"""This machine's cores and memory, within its container's limits."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from parity.report.schema import Environment

from ..settings import Settings
from ..store.records import Offer

# The rest is for the worker itself, the warm parent and the system.
_MEMORY_SHARE = 0.8
_CGROUP = Path("/sys/fs/cgroup")


def job_threads(settings: Settings) -> int:
    if settings.threads:
        return settings.threads
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        return int(asked)
    return max(1, _cores() // settings.slots)


def job_memory(settings: Settings) -> int:
    return int(settings.job_memory or total_memory() * _MEMORY_SHARE / settings.slots)


def make_offer(settings: Settings, environment: Environment, *, sandbox: bool = False) -> Offer:
    folders = [folder.expanduser().absolute() for folder in settings.allowed_folders]
    return Offer(
        devices=environment.devices,
        labels=sorted(settings.labels),
        versions=environment.versions,
        slots=settings.slots,
        threads=job_threads(settings),
        memory=job_memory(settings),
        folders=list(dict.fromkeys(map(str, [*folders, *map(Path.resolve, folders)]))),
        hosts=settings.allowed_hosts,
        sandbox=sandbox,
        commits=sandbox or settings.sandbox == "off",
        uploads=sandbox and settings.run_uploads,
    )


def total_memory() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores
