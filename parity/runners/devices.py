"""Choosing a device, and the few things that differ between kinds of device."""

import zlib
from contextlib import AbstractContextManager, nullcontext

import torch

from parity.core.errors import SpecError

#: The worker's slot that this process runs in. Each slot takes the next GPU.
slot: int | None = None


def available_devices() -> list[str]:
    """Best first."""
    # A GPU is counted even if its driver is too old to be used.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = [f"cuda:{index}" for index in range(count)]
    return [*found, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def resolve_device(name: str, field: str = "device") -> torch.device:
    present = available_devices()
    if name in ("auto", "cuda") and present[0] == "cuda:0":
        index = torch.cuda.current_device() if slot is None else slot % torch.cuda.device_count()
        return torch.device("cuda", index)
    name = present[0] if name == "auto" else name
    if name not in present:
        raise SpecError.at(
            field,
            f"This machine has no device {name.removesuffix(':0')!r}. "
            f"Use auto, or one of: {', '.join(present)}.",
        )
    return torch.device(name)


def in_a_group() -> bool:
    """Whether this process is one of several ranks of torch.distributed."""
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    """Waits for every stream, and raises any fault of a kernel that was still running."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed only what a run on `device` draws from: `torch.manual_seed` touches every device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def generator_state(device: torch.device) -> bytes:
    """Changes whenever a run on `device` draws a random number."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def generator(seed: int, *purpose: object) -> torch.Generator:
    """A CPU generator for one purpose, so that a draw depends on no other draw and no device."""
    return torch.Generator().manual_seed(zlib.crc32(repr((seed, *purpose)).encode()))
