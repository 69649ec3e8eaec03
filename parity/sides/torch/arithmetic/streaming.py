"""Runs a model in a wider dtype, or on another device, without a whole copy of it there.

A matrix is converted when its module reads it, dropped after use, and converted again for the
backward pass. In a widened run, a linear layer goes in slices and an embedding by the rows used.
"""

import types
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from parity.sides.torch.arithmetic.slices import times, times_transposed
from parity.sides.torch.copying import modules_of
from parity.sides.torch.gradients import WeightGradients
from parity.sides.torch.internals import base_of, has_hooks, reading_parameters, without_modes
from parity.sides.torch.weights.storage import is_matrix


def can_be_streamed(tensor: Tensor) -> bool:
    """A hook on a weight must see its whole gradient."""
    return isinstance(tensor, nn.Parameter) and is_matrix(tensor) and not has_hooks(tensor)


class Stream:
    """Serves one pass. With a `dtype` of None, weights keep theirs."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype | None,
        gradients: WeightGradients,
    ) -> None:
        self.names = {id(t): name for name, t in weights.items() if can_be_streamed(t)}
        self.device, self.dtype, self.gradients = device, dtype, gradients
        self._origins: Any = WeakTensorKeyDictionary()

    def converted(self, values: Tensor) -> Tensor:
        # Moved first, since MPS has no float64.
        return values.detach().to(self.device).to(self.dtype or values.dtype)

    @contextmanager
    def active(self, module: nn.Module, *, patched: bool) -> Iterator[None]:
        """If torch's own layers may be `patched`, their code is what must run."""
        with ExitStack() as stack:
            for owner in modules_of(module):
                own = [p for p in owner.parameters(recurse=False) if id(p) in self.names]
                if own:
                    stack.enter_context(reading_parameters(owner, self._read))
                    if self.dtype and not patched and (forward := self._in_parts(owner, own[0])):
                        vars(owner)["forward"] = types.MethodType(forward, owner)
                        stack.callback(vars(owner).pop, "forward")
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
            yield

    def _read(self, weight: Tensor) -> Tensor:
        if id(weight) not in self.names:
            return weight
        with without_modes():
            values: Tensor = StreamedWeight.apply(weight, self)  # type: ignore[no-untyped-call]
        self._origins[values] = weight
        return values

    def _pack(self, saved: Tensor) -> Any:
        weight = self._origins.get(base_of(saved))
        if weight is None or saved.is_nested:
            return saved.detach()
        return weight, (saved.shape, saved.stride(), saved.storage_offset())

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with without_modes():
            return self.converted(packed[0]).as_strided(*packed[1])

    def _in_parts(self, owner: nn.Module, weight: Tensor) -> Any:
        if "forward" in vars(owner) or not self.gradients.is_unchanged(
            self.names[id(weight)], weight
        ):
            return None
        if type(owner) is nn.Linear:
            return partial(self._linear, weight)
        plain = type(owner) is nn.Embedding and not (owner.max_norm or owner.scale_grad_by_freq)
        return partial(self._embedding, weight) if plain else None

    # The regions give a trace the names that it has for the real layers.

    def _linear(self, weight: Tensor, layer: nn.Linear, input: Tensor) -> Tensor:
        with without_modes(), torch.profiler.record_function("aten::linear"):
            output: Tensor = StreamedLinear.apply(input.to(self.dtype), weight, self)  # type: ignore[no-untyped-call]
            return output if layer.bias is None else output + layer.bias

    def _embedding(self, weight: Tensor, layer: nn.Embedding, input: Tensor) -> Tensor:
        with without_modes(), torch.profiler.record_function("aten::embedding"):
            output: Tensor = StreamedRows.apply(input, weight, layer.padding_idx, self)  # type: ignore[no-untyped-call]
            return output


class StreamedWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, stream: Stream) -> Tensor:
        ctx.stream, ctx.name = stream, stream.names[id(weight)]
        values = stream.converted(weight)
        return values.clone() if values.data_ptr() == weight.data_ptr() else values

    @staticmethod
    @without_modes()
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.stream.gradients.add(ctx.name, gradient.to_dense())
        return None, None


class StreamedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stream: Stream) -> Tensor:
        ctx.stream, ctx.weight = stream, weight
        ctx.save_for_backward(x)
        rows = times_transposed(x.reshape(-1, x.shape[-1]), weight.detach())
        return rows.view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    @without_modes()
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (x,), stream, weight = ctx.saved_tensors, ctx.stream, ctx.weight
        upstream, inputs = upstream.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        if ctx.needs_input_grad[1] and not torch.is_grad_enabled():
            stream.gradients.add_product(stream.names[id(weight)], upstream, inputs)
        if not ctx.needs_input_grad[0]:
            return None, None, None
        return times(upstream, weight.detach()).view(x.shape), None, None


class StreamedRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, stream: Stream
    ) -> Tensor:
        ctx.stream, ctx.name, ctx.ids, ctx.padding = stream, stream.names[id(weight)], ids, padding
        return stream.converted(functional.embedding(ids.to(weight.device), weight))

    @staticmethod
    @without_modes()
    def backward(ctx: Any, upstream: Tensor) -> Any:
        ids, rows = ctx.ids.flatten().long(), upstream.reshape(-1, upstream.shape[-1])
        kept = ids != (-1 if ctx.padding is None else ctx.padding)
        ctx.stream.gradients.add_rows(ctx.name, ids[kept], rows[kept])
        return None, None, None, None
