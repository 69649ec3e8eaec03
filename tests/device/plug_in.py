"""The device `simulated`. torch loads it on import, as it does a vendor's plug-in.

Like a GPU, it refuses CPU operands and generators, has its own random numbers and its own count of
memory, runs backward on another thread, and stays broken after an index out of range. On request
it sums in another order on each call, and reuses the memory of results.
"""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

NAME = "simulated"


def reusing_memory(function):
    """As under `torch.compile(mode="reduce-overhead")`, each call overwrites the result and the
    gradients of the one before."""
    kept = {}

    def in_place(place, tensor):
        buffer = kept.setdefault((place, tensor.shape, tensor.dtype), torch.empty_like(tensor))
        return buffer.data.copy_(tensor)

    class Reused(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor, place):
            context.place = place
            return in_place(place, tensor) if place == "result" else tensor.view_as(tensor)

        @staticmethod
        def backward(context, gradient):
            place = context.place
            return gradient if place == "result" else in_place(place, gradient), None

    def call(*tensors):
        return Reused.apply(function(*map(Reused.apply, tensors, range(len(tensors)))), "result")

    return call


def _module(library: ctypes.CDLL) -> ModuleType:
    """What torch expects as `torch.simulated`, and the switches for the habits."""
    generator = torch.ops.simulated.default_generator()

    @contextmanager
    def shuffled_sums():
        library.shuffle_sums(True)
        try:
            yield
        finally:
            library.shuffle_sums(False)

    library.is_broken.restype = ctypes.c_bool
    module = ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda device=None: "Simulated accelerator",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        shuffled_sums=shuffled_sums,
        reusing_memory=reusing_memory,
        is_broken=library.is_broken,
    )
    return module


def load() -> None:
    library = ctypes.CDLL(str(Path(__file__).with_name("backend.so")))
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module(library))
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
