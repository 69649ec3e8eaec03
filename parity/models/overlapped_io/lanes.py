"""One direction of transfer: a thread, a ring of buffers and, on an accelerator, a stream."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parity.models.overlapped_io.executor import HOST
from parity.sides.memory import shares_host_memory


class Lane:
    """Micro-batch `index` goes through slot `index % size`, so the caller may have `size` of them
    in flight. `upload` and `download` run on `thread`, and return when the copy is complete."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self.size = size
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="parity-transfer")
        self._stream = None if shares_host_memory(device) else torch.Stream(device)
        self._buffers: dict[tuple[int, str, bool], Tensor] = {}

    def progress(self) -> Any:
        """An event for the compute queued so far, which a later copy on the stream waits for."""
        return (
            torch.accelerator.current_stream(self.device).record_event() if self._stream else None
        )

    def upload(self, index: int, tensors: Mapping[str, Tensor], after: Any) -> dict[str, Tensor]:
        with self._copying(after):
            return self.stage(index, self._pinned(index, tensors))

    def download(self, index: int, staged: Mapping[str, Tensor], after: Any) -> dict[str, Tensor]:
        with self._copying(after):
            pinned = self._pinned(index, staged)
        return {name: tensor.to(HOST, copy=True) for name, tensor in pinned.items()}

    def stage(self, index: int, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors in this micro-batch's slot on the device."""
        return {name: self._fill(index, name, each, pinned=False) for name, each in tensors.items()}

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        if self._stream:  # Kernels still queued may read the buffers that are about to be freed.
            torch.accelerator.synchronize(self.device)

    def _pinned(self, index: int, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Copies run beside compute only to and from page-locked memory."""
        if not self._stream:
            return tensors
        return {name: self._fill(index, name, each, pinned=True) for name, each in tensors.items()}

    def _fill(self, index: int, name: str, tensor: Tensor, *, pinned: bool) -> Tensor:
        slot = (index % self.size, name, pinned)
        buffer = self._buffers.get(slot)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            device = HOST if pinned else self.device
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
            self._buffers[slot] = buffer
        return buffer.copy_(tensor.detach(), non_blocking=self._stream is not None)

    @contextmanager
    def _copying(self, after: Any) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with self._stream:
            self._stream.wait_event(after)
            yield
        self._stream.synchronize()  # Only this lane's thread waits.
