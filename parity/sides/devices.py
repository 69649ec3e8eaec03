"""Choosing a device, and the few things that differ between kinds of device."""

import zlib
from contextlib import AbstractContextManager, nullcontext

import torch

from parity.core.errors import SpecError

#: The worker's slot that this process runs in. Each slot takes the next accelerator.
slot: int | None = None


def accelerator() -> str | None:
    """The kind that this torch was built for or has a plug-in for. There may be no such device."""
    found = torch.accelerator.current_accelerator()
    return None if found is None else found.type


def accelerator_in_use() -> str | None:
    """None until this process has used it. Asking does not start it, so a fork stays possible."""
    if kind := accelerator():
        module = torch.get_device_module(kind)
        if getattr(module, "is_initialized", module.is_available)():
            return kind
    return None


def accelerator_count() -> int:
    # A GPU is counted even if its driver is too old to be used.
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def available_devices() -> list[str]:
    """Best first."""
    names = (f"{accelerator()}:{index}" for index in range(accelerator_count()))
    return [*(name.replace("mps:0", "mps") for name in names), "cpu"]


def resolve_device(name: str, field: str = "device") -> torch.device:
    present = available_devices()
    kind, numbered, _ = present[0].partition(":")
    if name in ("auto", kind) and numbered:
        if slot is None:
            return torch.device(kind, torch.accelerator.current_device_index())
        return torch.device(kind, slot % accelerator_count())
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
    if device.type != accelerator():
        return nullcontext()
    return torch.accelerator.device_index(device.index)


def synchronize(device: torch.device) -> None:
    """Waits for every stream, and raises any fault of a kernel that was still running."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def move_in_place(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`tensor.data = values`, which torch refuses between the CPU and a plug-in's device."""
    try:
        tensor.data = values
    except RuntimeError:
        twin = values.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
        vars(twin).update(vars(tensor))
        torch.utils.swap_tensors(tensor, twin)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed only what a run on `device` draws from: `torch.manual_seed` touches every device."""
    torch.default_generator.manual_seed(seed)
    if device.type == accelerator():
        with current_device(device):
            torch.get_device_module(device).manual_seed(seed)


def generator_state(device: torch.device) -> bytes:
    """Changes whenever a run on `device` draws a random number."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def generator(seed: int, *purpose: object) -> torch.Generator:
    """A CPU generator for one purpose, so that a draw depends on no other draw and no device."""
    return torch.Generator().manual_seed(zlib.crc32(repr((seed, *purpose)).encode()))
