"""Logs the tensors that enter and leave each module in one run.

It can also *force* them: put another run's values in their place.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parity.diagnosis.failure import Failure, comparable, scales, sketches
from parity.diagnosis.sketch import Sketch, sketch
from parity.judge.statistics import ratio
from parity.sides.inputs import same_layout
from parity.sides.request import ModuleCall
from parity.sides.result import Key
from parity.sides.torch.calls import Invocation, intercepted, with_outputs
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import version

Boundary = Literal["input", "output", "output_grad", "input_grad"]
Values = dict[tuple[ModuleCall, Boundary, str], Tensor]

# Whole tensors that one run keeps, to give to the other side. BERT-base on 2 x 128 tokens has
# 1.0 GB of them in float64, and so is taken in part: the modules nearest the first difference.
KEPT_BYTES = 2**29
# A recurrent model calls its cell thousands of times; the calls past this count as its own code.
_CALLS = 2048


@dataclass
class CallLog:
    parent: ModuleCall | None
    #: Its place among the calls in the order that they start.
    start: int
    boundaries: dict[Boundary, dict[str, Sketch]] = field(
        default_factory=lambda: {"input": {}, "output": {}, "output_grad": {}, "input_grad": {}}
    )
    changes_input: bool = False
    #: Gradients were enabled when it was called; a reentrant checkpoint turns them off.
    tracked: bool = False
    #: What went in could take a gradient, and what came out cannot.
    detaches: bool = False
    #: Its first input can take a gradient.
    input_is_tracked: bool = False


@dataclass
class RunLog:
    #: In the order that the calls end, so children come before their parent.
    records: dict[ModuleCall, CallLog] = field(default_factory=dict)
    values: Values = field(default_factory=dict)
    #: Some tensors did not fit in `values`.
    overflowed: bool = False
    #: The run's outputs or, for a failure in the backward pass, its gradients.
    final: dict[Key, Sketch] = field(default_factory=dict)
    #: Those of the reference's that this side has a counterpart for, even if it gave no value.
    known: frozenset[Key] = frozenset()

    def gap(self, other: "RunLog") -> float:
        """The largest relative error among the other's final tensors."""
        errors = (
            ratio(self.final[key].distance(other.final.get(key)).rms, scale)
            for key, scale in scales(self.final).items()
            if key.kind == "output" or key in other.known
        )
        return max(errors, default=0.0)

    def ancestors(self, call: ModuleCall) -> list[ModuleCall]:
        found = []
        while (parent := self.records[call].parent) is not None:
            found.append(call := parent)
        return found


def record(
    failure: Failure,
    instance: Instance,
    modules: Mapping[str, nn.Module],
    *,
    keep: bool | Collection[ModuleCall] = False,
    forced: Values | None = None,
) -> RunLog:
    """One run. It `keep`s whole tensors of all calls or of some; `forced` ones take the place of
    the run's own, after those have been recorded."""
    recorder = _Recorder(failure, keep, forced or {})
    with intercepted(modules, recorder.around):
        results = failure.run(instance)
    log = recorder.log
    log.final = sketches(results, failure.trial, gradients=failure.backward)
    log.known = frozenset(key for key in results.tensors if comparable(key, results))
    return log


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_complex()


class _Recorder:
    def __init__(
        self, failure: Failure, keep: bool | Collection[ModuleCall], forced: Values
    ) -> None:
        self.failure, self.keep, self.forced = failure, keep, forced
        self.log = RunLog()
        self._reference = dict(failure.reference.module.named_modules())
        self._open: list[ModuleCall] = []
        self._started = self._bytes = 0
        # One module's output is mostly the next one's input, and need not be stored twice.
        self._last: tuple[Tensor, int, Sketch, Tensor | None] | None = None

    def around(self, invocation: Invocation) -> Any:
        self.failure.clock.check()
        if self._started >= _CALLS:
            return invocation.run()
        call = invocation.call
        entry = CallLog(self._open[-1] if self._open else None, self._started)
        entry.tracked = torch.is_grad_enabled()
        self._started += 1
        passed: list[tuple[Tensor, int]] = []

        def going_in(key: str, tensor: Tensor) -> Tensor:
            tensor = self._cross(call, entry, "input", key, tensor)
            passed.append((tensor, version(tensor)))
            entry.input_is_tracked |= not key and tensor.requires_grad
            return tensor

        def coming_out(key: str, tensor: Tensor) -> Tensor:
            if self.failure.backward and not key and not tensor.requires_grad:
                sources = (*(t for t, _ in passed), *invocation.module.parameters())
                entry.detaches = any(source.requires_grad for source in sources)
            return self._cross(call, entry, "output", key, tensor)

        invocation = invocation.with_inputs(going_in, self._reference.get(call.name))
        self._open.append(call)
        try:
            result = with_outputs(invocation.run(), coming_out)
        finally:
            self._open.pop()
            self.log.records[call] = entry
        entry.changes_input = any(version(tensor) != before for tensor, before in passed)
        return result

    def _cross(
        self, call: ModuleCall, entry: CallLog, boundary: Boundary, key: str, tensor: Tensor
    ) -> Tensor:
        if not _is_ordinary(tensor):
            return tensor
        if not self.failure.backward:
            return self._note(call, entry, boundary, key, tensor)
        entry.boundaries[boundary][key] = self._sketch(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # On a copy, the hook gets this module's share of the gradient and not a residual's too.
        tensor = same_layout(tensor)
        back: Boundary = "input_grad" if boundary == "input" else "output_grad"
        tensor.register_hook(partial(self._note, call, entry, back, key))
        return tensor

    def _sketch(self, tensor: Tensor) -> Sketch:
        last = self._last
        if last is None or last[0] is not tensor or last[1] != version(tensor):
            made = sketch(tensor, self.failure.layout.real(tensor.shape))
            last = self._last = (tensor, version(tensor), made, None)
        return last[2]

    def _note(
        self, call: ModuleCall, entry: CallLog, boundary: Boundary, key: str, tensor: Tensor
    ) -> Tensor:
        if tensor is None or not _is_ordinary(tensor):  # An undefined gradient is None.
            return tensor
        entry.boundaries[boundary][key] = self._sketch(tensor)
        if self.keep is True or (self.keep and call in self.keep):
            self._keep((call, boundary, key), tensor)
        other = self.forced.get((call, boundary, key))
        if other is None or other.shape != tensor.shape or not _same_kind(other, tensor):
            return tensor
        # With this side's own strides and need of a gradient, since either may select its path.
        copy = tensor.contiguous().clone() if 0 in tensor.stride() else same_layout(tensor)
        copy.detach().copy_(other)
        return copy

    def _keep(self, place: tuple[ModuleCall, Boundary, str], tensor: Tensor) -> None:
        assert self._last is not None
        if (copy := self._last[3]) is None:
            self._bytes += tensor.nbytes
            if self._bytes > KEPT_BYTES:
                self.log.overflowed = True
                return
            copy = tensor.detach().clone()
            self._last = (*self._last[:3], copy)
        self.log.values[place] = copy


def _same_kind(first: Tensor, second: Tensor) -> bool:
    """A boolean mask is left alone: the two sides may mean opposite things by it."""
    floats = first.is_floating_point() and second.is_floating_point()
    return floats or first.dtype == second.dtype != torch.bool
