"""Markers that a model puts on its inputs and outputs to ask for their transfers to overlap.

They change no value. One traced forward pass, before the first real one, finds them.
"""

import inspect
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal, unknown_name
from parity.models.overlapped_io import Overlap
from parity.sides import tree
from parity.sides.torch.observers.call_log import tensors_read

Nested = TypeVar("Nested")


@dataclass(frozen=True)
class Plan:
    """The overlap mode of each marked tensor, by its dotted path in the inputs or outputs."""

    inputs: dict[str, Overlap]
    outputs: dict[str, Overlap]


@dataclass(frozen=True)
class _Mark:
    original: Tensor
    marked: Tensor
    mode: Overlap


@dataclass
class _Trace:
    #: By `id`, every tensor whose values an operation has read.
    read: dict[int, Tensor]
    marks: dict[str, list[_Mark]]

    def mark(self, kind: str, tensor: Tensor, mode: Overlap) -> Tensor:
        """Return a new tensor object with the same values, to tell marked from unmarked uses."""
        already_read = id(tensor) in self.read
        marked = tensor.detach()
        if kind == "input" and not already_read:
            self.read.pop(id(tensor))
        self.marks[kind].append(_Mark(tensor, marked, mode))
        return marked


_TRACE: ContextVar[_Trace | None] = ContextVar("trace", default=None)


def overlap_input(value: Nested, mode: Overlap) -> Nested:
    """Mark inputs of the model: a tensor, or tuples, lists and dicts of them."""
    return _mark("input", value, mode)


def overlap_output(value: Nested, mode: Overlap) -> Nested:
    """Mark values that the model returns. They may be used further, before or after the mark."""
    return _mark("output", value, mode)


def _mark(kind: str, value: Nested, mode: Overlap) -> Nested:
    if mode not in get_args(Overlap):
        raise Refusal(unknown_name("overlap mode", mode, get_args(Overlap)))
    if (trace := _TRACE.get()) is None:
        return value
    marked: Nested = tree.map_tensors(lambda _, tensor: trace.mark(kind, tensor, mode), value)
    return marked


def plan(model: nn.Module, batch: tuple[Any, ...], device: torch.device) -> Plan:
    """Where `model` has its markers. Raises `Refusal` for one that is misplaced."""
    batch = tree.map_tensors(lambda _, tensor: tensor.to(device, copy=True), batch)
    # This extra pass must not change running statistics or the random generator's state.
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    accelerators = [] if device.type == "cpu" else [device]
    same_draws = torch.random.fork_rng(accelerators, device_type=device.type)
    with torch.no_grad(), same_draws, tensors_read() as read:
        trace, context = _Trace(read, {"input": [], "output": []}), copy_context()
        context.run(_TRACE.set, trace)
        returned = tree.tensors(context.run(torch.func.functional_call, model, buffers, batch))
    names = list(inspect.signature(model.forward).parameters)
    inputs = _input_modes(trace, tree.tensors(batch), returned, names)
    outputs = _output_modes(trace, returned)
    return Plan(
        inputs={place: mode for place, mode in inputs.items() if mode != "none"},
        outputs={place: mode for place, mode in outputs.items() if mode != "none"},
    )


def _input_modes(
    trace: _Trace, inputs: dict[str, Tensor], returned: dict[str, Tensor], names: list[str]
) -> dict[str, Overlap]:
    places = {id(tensor): place for place, tensor in inputs.items()}
    used = trace.read.keys() | {id(tensor) for tensor in returned.values()}
    modes: dict[str, Overlap] = {}
    for mark in trace.marks["input"]:
        if (place := places.get(id(mark.original))) is None:
            raise Refusal(
                f"overlap_input was given a {list(mark.original.shape)} tensor that is not an "
                "input of the model. Mark the input itself, before any operation on it."
            )
        if id(mark.original) in used or place in modes:
            position, dot, rest = place.partition(".")
            name = names[int(position)] if int(position) < len(names) else position
            raise Refusal(
                f"The input {name}{dot}{rest} is marked for overlap, and also used apart from "
                "that marker. Use only what overlap_input returns."
            )
        modes[place] = mark.mode
    return modes


def _output_modes(trace: _Trace, returned: dict[str, Tensor]) -> dict[str, Overlap]:
    marks = trace.marks["output"]
    modes: dict[str, Overlap] = {}
    for mark in marks:
        same = [mark.original, *(each.marked for each in marks if each.original is mark.original)]
        places = [place for place, tensor in returned.items() if any(tensor is s for s in same)]
        if len(places) > 1:
            raise Refusal(
                f"An output marked for overlap is returned twice, at {places[0]} and {places[1]}. "
                "Return it once."
            )
        if not places or returned[places[0]] is not mark.marked:
            raise Refusal(
                f"overlap_output was given a {list(mark.original.shape)} tensor, and its result "
                "is not returned by the model. Mark the returned value itself."
            )
        modes[places[0]] = mark.mode
    return modes
