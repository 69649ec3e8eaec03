"""The plain loop: transfer a micro-batch, compute, transfer its outputs back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.models.overlapped_io import Schedule
from parity.sides import tree

#: The model's positional arguments for one micro-batch. Tensors may be nested in them.
MicroBatch = tuple[Any, ...]
HOST = torch.device("cpu")


class Transfers:
    """Moves micro-batches to the device and outputs to the host, with no overlap."""

    def __init__(
        self, source: Iterator[MicroBatch], deliver: Callable[[Any], None], device: torch.device
    ) -> None:
        self.source = source
        self.deliver = deliver
        self.device = device

    def receive(self) -> MicroBatch:
        batch: MicroBatch = tree.map_tensors(lambda _, t: t.to(self.device), next(self.source))
        return batch

    def send(self, outputs: Any) -> None:
        self.deliver(tree.map_tensors(lambda _, t: t.detach().to(HOST, copy=True), outputs))

    def end_iteration(self, *, last: bool) -> None:
        """Called after each iteration. After the `last`, all outputs must have been delivered."""

    def close(self) -> None:
        """Called when the run ends, even after an exception."""


class Executor:
    """Runs `model` over a schedule's micro-batches. In training, the model returns a mapping
    with a `loss`, and its weights are updated in place."""

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        self.model = model
        self.schedule = schedule
        self.device = next((weight.device for weight in model.parameters()), HOST)

    def __call__(self, *stacked: Any) -> Any:
        """Run on arguments that hold all the micro-batches along axis 0."""
        count = self.schedule.micro_batches
        for name, tensor in tree.tensors(stacked).items():
            if not tensor.dim() or not len(tensor) or len(tensor) % count:
                raise Refusal(
                    f"Argument {name} is {list(tensor.shape)}, but its axis 0 must be a multiple "
                    f"of device_iterations x gradient_accumulation, which is {count}."
                )

        def micro_batch(index: int) -> Any:
            return tree.map_tensors(
                lambda _, t: t.detach().unflatten(0, (count, -1))[index], stacked
            )

        return self.stream(map(micro_batch, range(count)))

    def stream(
        self, source: Iterable[MicroBatch], sink: Callable[[Any], None] | None = None
    ) -> Any:
        """Run on micro-batches as `source` gives them. `sink` sees each one's outputs, in order."""
        schedule, outputs = self.schedule, []

        def deliver(returned: Any) -> None:
            outputs.append(returned)
            if sink:
                sink(returned)

        transfers = self.transfers(_exactly(schedule.micro_batches, source), deliver)
        with closing(transfers), torch.set_grad_enabled(schedule.training):
            for iteration in range(1, schedule.device_iterations + 1):
                self.model.zero_grad()
                for _ in range(schedule.gradient_accumulation):
                    returned = self.model(*transfers.receive())
                    if schedule.training:
                        returned["loss"].backward()
                    transfers.send(returned)
                if schedule.training:
                    self.step()
                transfers.end_iteration(last=iteration == schedule.device_iterations)
        return self._combine(outputs)

    def transfers(self, source: Iterator[MicroBatch], deliver: Callable[[Any], None]) -> Transfers:
        return Transfers(source, deliver, self.device)

    @torch.no_grad()
    def step(self) -> None:
        schedule = self.schedule
        count = schedule.gradient_accumulation if schedule.reduction == "mean" else 1
        for weight in self.model.parameters():
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=schedule.lr / count)

    def _combine(self, outputs: list[Any]) -> Any:
        mode, period = self.schedule.output_mode, self.schedule.output_period or 1
        if mode == "final":
            return outputs[-1]
        named = [tree.tensors(each) for each in outputs[period - 1 :: period]]

        def join(name: str, first: Tensor) -> Tensor:
            parts = [each[name] for each in named]
            if mode == "sum":
                return torch.stack(parts).sum(0)
            return torch.cat(parts) if first.dim() else torch.stack(parts)

        return tree.map_tensors(join, outputs[0])


def _exactly(count: int, source: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
    batches = iter(source)
    for index in range(count):
        if (batch := next(batches, None)) is None:
            raise Refusal(f"The source ended after {index} of {count} micro-batches.")
        yield batch
