"""Where a large model's weights are kept: in memory up to a share of it, and past that on disk.

A weight on disk is an ordinary tensor over a mapped file, so any kernel can read it, with no hook.
The system loads its pages as a pass reaches them, and a thread lets them go again.
"""

import ctypes
import math
import mmap
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from parity.core.cache_folder import cache_folder
from parity.sides.memory import host_limit

#: From this many weights on, a model is streamed. Its float64 copy would take half a gigabyte.
STREAMED = 2**26
# Elements in the least matrix that is worth streaming: half a megabyte in float64.
_MATRIX = 2**16
#: The rest is for the passes, whose needs are not known while the weights are loaded.
MEMORY_SHARE = 0.25
# A core reads under a gigabyte of weights in this time.
_RELEASE_SECONDS = 0.25

_in_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_on_disk: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_lock = threading.Lock()


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.numel() >= _MATRIX


def folder() -> Path:
    # The temporary folder comes last, since it is often memory itself.
    return cache_folder("weights") or Path(tempfile.gettempdir())


def stored_empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    with _lock:
        if sum(each.nbytes() for each in _in_memory) + size <= MEMORY_SHARE * host_limit():
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            _in_memory.add(tensor.untyped_storage())
            return tensor
        # Writing to a mapped file on a full disk would kill the process.
        if shutil.disk_usage(place := folder()).free < 2 * size:
            raise MemoryError(f"{place} is full; set PARITY_CACHE_DIR to a larger disk")
        with tempfile.NamedTemporaryFile(dir=place) as file:
            tensor = torch.from_file(file.name, True, math.prod(shape), dtype=dtype).view(shape)
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            threading.Thread(target=_keep_releasing, name=__name__, daemon=True).start()
        _on_disk.add(tensor.untyped_storage())
        return tensor


def stored_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not (tensor.is_cpu and is_matrix(tensor) and tensor.is_contiguous()):
        return tensor.detach().to(dtype or tensor.dtype, copy=True)
    return stored_empty(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())


def _release() -> bool:
    """Drop the mapped pages from this process. Their contents stay in the files."""
    with _lock:
        storages = list(_on_disk)  # Held, so that no address is reused meanwhile.
    for storage in storages:
        start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
    return bool(storages)


def _keep_releasing() -> None:
    while True:
        time.sleep(_RELEASE_SECONDS if _release() else 4 * _RELEASE_SECONDS)


@contextmanager
def storing_new_weights(dtype: torch.dtype) -> Iterator[None]:
    """While a model is built, once it has proved large, each further matrix is made in `dtype` and
    in its final place. So there is never a whole float32 copy."""
    count, thread = 0, threading.get_ident()

    def store(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal count
        ours = threading.get_ident() == thread and type(weight) is nn.Parameter
        if not (ours and weight.is_cpu and weight.is_floating_point() and is_matrix(weight)):
            return
        if (storage := weight.untyped_storage()) in _in_memory or storage in _on_disk:
            return
        count += weight.numel()
        if count >= STREAMED:
            # A new linear layer is initialised after this.
            unset = type(module) is nn.Linear and not hasattr(module, name)
            weight.data = stored_empty(weight.shape, dtype) if unset else stored_copy(weight, dtype)

    with nn.modules.module.register_module_parameter_registration_hook(store):
        yield
