"""Records what crosses each module's boundary in one run, and can put other values there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parity.diagnosis.scene import Scene, comparable, scales, sketches
from parity.diagnosis.sketch import Sketch, sketch
from parity.judge.statistics import ratio
from parity.runners.inputs import same_layout
from parity.runners.request import ModuleCall
from parity.runners.result import Key
from parity.runners.torch.calls import Invocation, intercepted, with_outputs
from parity.runners.torch.instance import Instance
from parity.runners.torch.internals import version

Port = Literal["input", "output", "output_grad", "input_grad"]
Values = dict[tuple[ModuleCall, Port, str], Tensor]

# Whole tensors that one run keeps, to give to the other side. BERT-base on 2 x 128 tokens has
# 1.0 GB of them in float64, and so is taken in part: the modules nearest the first difference.
KEPT_BYTES = 2**29
# A recurrent model calls its cell thousands of times; the calls past this count as its own code.
_CALLS = 2048


@dataclass
class Record:
    parent: ModuleCall | None
    #: Its place among the calls in the order that they start.
    start: int
    ports: dict[Port, dict[str, Sketch]] = field(
        default_factory=lambda: {"input": {}, "output": {}, "output_grad": {}, "input_grad": {}}
    )
    changes_input: bool = False
    #: Gradients were enabled when it was called; a reentrant checkpoint turns them off.
    tracked: bool = False
    #: What went in could take a gradient, and what came out cannot.
    detaches: bool = False


@dataclass
class Tape:
    #: In the order that the calls end, so children come before their parent.
    records: dict[ModuleCall, Record] = field(default_factory=dict)
    values: Values = field(default_factory=dict)
    #: Some tensors did not fit in `values`.
    overflowed: bool = False
    #: The run's outputs or, in a scene of the backward pass, its gradients.
    final: dict[Key, Sketch] = field(default_factory=dict)
    #: Those of the reference's that this side has a counterpart for, even if it gave no value.
    known: frozenset[Key] = frozenset()

    def gap(self, other: "Tape") -> float:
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
    scene: Scene,
    instance: Instance,
    modules: Mapping[str, nn.Module],
    *,
    keep: bool | Collection[ModuleCall] = False,
    forced: Values | None = None,
) -> Tape:
    """One run. It `keep`s whole tensors of all calls or of some; `forced` ones take the place of
    the run's own, after those have been recorded."""
    recorder = _Recorder(scene, keep, forced or {})
    with intercepted(modules, recorder.around):
        results = scene.run(instance)
    tape = recorder.tape
    tape.final = sketches(results, scene.trial, gradients=scene.backward)
    tape.known = frozenset(key for key in results.tensors if comparable(key, results))
    return tape


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_complex()


class _Recorder:
    def __init__(self, scene: Scene, keep: bool | Collection[ModuleCall], forced: Values) -> None:
        self.scene, self.keep, self.forced = scene, keep, forced
        self.tape = Tape()
        self._reference = dict(scene.reference.module.named_modules())
        self._open: list[ModuleCall] = []
        self._started = self._bytes = 0
        # One module's output is mostly the next one's input, and need not be stored twice.
        self._last: tuple[Tensor, int, Sketch, Tensor | None] | None = None

    def around(self, invocation: Invocation) -> Any:
        self.scene.clock.check()
        if self._started >= _CALLS:
            return invocation.run()
        call = invocation.call
        entry = Record(self._open[-1] if self._open else None, self._started)
        entry.tracked = torch.is_grad_enabled()
        self._started += 1
        passed: list[tuple[Tensor, int]] = []

        def going_in(key: str, tensor: Tensor) -> Tensor:
            tensor = self._cross(call, entry, "input", key, tensor)
            passed.append((tensor, version(tensor)))
            return tensor

        def coming_out(key: str, tensor: Tensor) -> Tensor:
            if self.scene.backward and not key and not tensor.requires_grad:
                sources = (*(t for t, _ in passed), *invocation.module.parameters())
                entry.detaches = any(source.requires_grad for source in sources)
            return self._cross(call, entry, "output", key, tensor)

        invocation = invocation.with_inputs(going_in, self._reference.get(call.name))
        self._open.append(call)
        try:
            result = with_outputs(invocation.run(), coming_out)
        finally:
            self._open.pop()
            self.tape.records[call] = entry
        entry.changes_input = any(version(tensor) != before for tensor, before in passed)
        return result

    def _cross(
        self, call: ModuleCall, entry: Record, port: Port, key: str, tensor: Tensor
    ) -> Tensor:
        if not _is_ordinary(tensor):
            return tensor
        if not self.scene.backward:
            return self._note(call, entry, port, key, tensor)
        entry.ports[port][key] = self._sketch(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        # On a copy, the hook gets this module's share of the gradient and not a residual's too.
        tensor = same_layout(tensor)
        back: Port = "input_grad" if port == "input" else "output_grad"
        tensor.register_hook(partial(self._note, call, entry, back, key))
        return tensor

    def _sketch(self, tensor: Tensor) -> Sketch:
        last = self._last
        if last is None or last[0] is not tensor or last[1] != version(tensor):
            made = sketch(tensor, self.scene.layout.real(tensor.shape))
            last = self._last = (tensor, version(tensor), made, None)
        return last[2]

    def _note(
        self, call: ModuleCall, entry: Record, port: Port, key: str, tensor: Tensor
    ) -> Tensor:
        if tensor is None or not _is_ordinary(tensor):  # An undefined gradient is None.
            return tensor
        entry.ports[port][key] = self._sketch(tensor)
        if self.keep is True or (self.keep and call in self.keep):
            self._keep((call, port, key), tensor)
        other = self.forced.get((call, port, key))
        if other is None or other.shape != tensor.shape or not _same_kind(other, tensor):
            return tensor
        # With this side's own strides and need of a gradient, since either may select its path.
        copy = tensor.contiguous().clone() if 0 in tensor.stride() else same_layout(tensor)
        copy.detach().copy_(other)
        return copy

    def _keep(self, place: tuple[ModuleCall, Port, str], tensor: Tensor) -> None:
        assert self._last is not None
        if (copy := self._last[3]) is None:
            self._bytes += tensor.nbytes
            if self._bytes > KEPT_BYTES:
                self.tape.overflowed = True
                return
            copy = tensor.detach().clone()
            self._last = (*self._last[:3], copy)
        self.tape.values[place] = copy


def _same_kind(first: Tensor, second: Tensor) -> bool:
    """A boolean mask is left alone: the two sides may mean opposite things by it."""
    floats = first.is_floating_point() and second.is_floating_point()
    return floats or first.dtype == second.dtype != torch.bool
