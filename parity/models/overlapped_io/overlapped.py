"""The executor's loop, with marked inputs prefetched and marked outputs sent in the background."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from parity.core.errors import Refusal
from parity.models.overlapped_io import Schedule, markers
from parity.models.overlapped_io.executor import HOST, Executor, MicroBatch, Transfers
from parity.sides import tree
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


class OverlappedTransfers(Transfers):
    def __init__(
        self,
        source: Iterator[MicroBatch],
        deliver: Callable[[Any], None],
        device: torch.device,
        *,
        plan: markers.Plan,
        schedule: Schedule,
        buffers: int,
    ) -> None:
        super().__init__(source, deliver, device)
        self.plan = plan
        self.schedule = schedule
        self.inward, self.outward = Lane(device, buffers), Lane(device, buffers)
        self._loading: deque[Future[MicroBatch]] = deque()
        self._unloading: deque[Future[None]] = deque()
        self._received = self._sent = 0

    def receive(self) -> MicroBatch:
        if not self.plan.inputs:
            return super().receive()
        current, per_step = self._received, self.schedule.gradient_accumulation
        step_end = (current // per_step + 1) * per_step
        across_steps = {name for name, mode in self.plan.inputs.items() if mode == "iterations"}
        # The previous micro-batch is finished, so its slot is free again.
        horizon = min(
            current + self.inward.size, self.schedule.micro_batches if across_steps else step_end
        )
        for index in range(current + len(self._loading), horizon):
            names = set(self.plan.inputs) if index < step_end else across_steps
            load = self.inward.thread.submit(self._load, index, names, self.inward.progress())
            self._loading.append(load)
        self._received += 1
        with record_function("overlapped input"):
            batch = self._loading.popleft().result()
        # What was not fetched ahead moves now.
        moved: MicroBatch = tree.map_tensors(lambda _, tensor: tensor.to(self.device), batch)
        return moved

    def send(self, outputs: Any) -> None:
        if not self.plan.outputs:
            return super().send(outputs)
        with record_function("overlapped output"):
            self._wait_until(self.outward.size - 1)
        tensors = tree.tensors(outputs)
        # Copy now: an output may be a view of an input buffer or a weight, which soon changes.
        staged = self.outward.stage(self._sent, {name: tensors[name] for name in self.plan.outputs})
        rest = {n: t.detach().to(HOST, copy=True) for n, t in tensors.items() if n not in staged}
        frame = _replace_tensors(outputs, {**rest, **staged})
        after = self.outward.progress()
        self._unloading.append(
            self.outward.thread.submit(self._unload, self._sent, frame, staged, after)
        )
        self._sent += 1
        return None

    def end_iteration(self, *, last: bool) -> None:
        if last or "accumulation" in self.plan.outputs.values():
            self._wait_until(0)

    def close(self) -> None:
        self.inward.close()
        self.outward.close()

    def _wait_until(self, in_flight: int) -> None:
        while len(self._unloading) > in_flight:
            self._unloading.popleft().result()

    def _load(self, index: int, names: set[str], after: Any) -> MicroBatch:
        batch = next(self.source)
        marked = {name: tensor for name, tensor in tree.tensors(batch).items() if name in names}
        loaded: MicroBatch = _replace_tensors(batch, self.inward.upload(index, marked, after))
        return loaded

    def _unload(self, index: int, frame: Any, staged: Mapping[str, Tensor], after: Any) -> None:
        self.deliver(_replace_tensors(frame, self.outward.download(index, staged, after)))


def _replace_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    return tree.map_tensors(lambda name, tensor: tensors.get(name, tensor), value)


class OverlappedExecutor(Executor):
    """Honours the model's markers. The source and the sink are then called on other threads."""

    def __init__(self, model: nn.Module, schedule: Schedule, *, buffers: int = 2) -> None:
        super().__init__(model, schedule)
        self.buffers = buffers
        self._plan: markers.Plan | None = None

    def transfers(self, source: Iterator[MicroBatch], deliver: Callable[[Any], None]) -> Transfers:
        if self._plan is None:
            first = next(source)
            self._plan = markers.plan(self.model, first, self.device)
            source = chain([first], source)
        if self._plan.inputs or self._plan.outputs:
            self._check_settings()
        return OverlappedTransfers(
            source,
            deliver,
            self.device,
            plan=self._plan,
            schedule=self.schedule,
            buffers=self.buffers,
        )

    def _check_settings(self) -> None:
        if self.buffers < 2:
            raise Refusal(
                f"Overlap needs at least 2 buffers, one in use and one in transfer; got "
                f"{self.buffers}. Raise buffers, or set every marker's mode to none."
            )
        if self.schedule.output_mode not in ("all", "sum"):
            raise Refusal(
                f"Overlap needs output_mode all or sum; got {self.schedule.output_mode}. "
                "Change it, or set every marker's mode to none."
            )
