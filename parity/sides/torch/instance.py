"""One side's module, built in one dtype with one set of weights, and a pass through it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.judge.statistics import identical
from parity.report.progress import Progress
from parity.sides.devices import current_device, generator_state, seed_generators, synchronize
from parity.sides.example import Example
from parity.sides.inputs import private_inputs, snapshot, upstream_gradient
from parity.sides.isolation import Switches, in_full_precision, in_widened_run, switched
from parity.sides.request import Perturbation, Request
from parity.sides.result import Key, Result
from parity.sides.runner import running
from parity.sides.torch.arithmetic.choices import FlippedChoices
from parity.sides.torch.arithmetic.constants import RoundedConstants
from parity.sides.torch.arithmetic.half_products import fast_half_products
from parity.sides.torch.arithmetic.rounding import OtherRounding
from parity.sides.torch.arithmetic.streaming import Stream
from parity.sides.torch.arithmetic.tf32 import LIKE_TF32, Tf32Products
from parity.sides.torch.arithmetic.widening import Bfloat16Watcher, Widening
from parity.sides.torch.autograd_graph import input_gradients, reaches_other_tensors
from parity.sides.torch.autotuning import without_retuning
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.compilers import has_compiled_part
from parity.sides.torch.copying import distinct
from parity.sides.torch.dropout import WithoutDropout
from parity.sides.torch.gradients import WeightGradients, take_gradient
from parity.sides.torch.memory_guard import MemoryGuard
from parity.sides.torch.passed_inputs import PassedInputs
from parity.sides.torch.patches import Patches, patched
from parity.sides.torch.weights.links import pull
from parity.sides.torch.weights.mapping import WeightMap, is_learnt, weights_of
from parity.spec.contract import UPSTREAM


@dataclass(frozen=True, kw_only=True)
class Instance:
    role: str
    module: nn.Module
    map: WeightMap
    #: The plain module's tensors, for their names, their shapes and whether they train.
    plain: Mapping[str, Tensor]
    device: torch.device
    #: What every operator is widened to; None leaves the side untouched.
    dtype: torch.dtype | None
    job_dtype: torch.dtype
    seed: int
    #: What its build changed in torch's settings and in libraries. They hold only while it runs.
    switches: Switches
    patches: Patches
    progress: Progress
    #: Its matrices are still in the job's dtype, or on the host, and are converted when read.
    streamed: bool = False
    is_large: bool = False
    full_precision: bool = False
    dropout: bool = True
    autocast: torch.dtype | None = None
    emulates_tf32: bool = False
    #: It returns the arguments that it has written to, by `contract.outputs`.
    returns_arguments: bool = False

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return distinct(weights_of(self.module))

    @cached_property
    def _is_compiled(self) -> bool:
        return has_compiled_part(self.module)

    def submodule(self, name: str) -> nn.Module:
        # Not `get_submodule`, which TorchScript lacks.
        return dict(self.module.named_modules())[name] if name else self.module

    @contextmanager
    def running(self, stage: str) -> Iterator[None]:
        """Run this side's code under its own settings, and attribute any exception to it."""
        stage = f"float64 {stage}" if self.dtype == torch.float64 else stage
        with (
            running(self.progress, self.role, stage),
            current_device(self.device),
            in_full_precision() if self.full_precision else nullcontext(),
            switched(self.switches),
            in_widened_run() if self.dtype == torch.float32 else nullcontext(),
            patched(self.patches),
            torch.autocast(self.device.type, self.autocast, cache_enabled=False)
            if self.autocast and stage != "backward"
            else nullcontext(),
            without_retuning() if self.dtype or self.progress.probe else nullcontext(),
            nullcontext() if self.dropout or self._is_compiled else WithoutDropout(),
        ):
            yield

    def arithmetic(
        self, result: Result, keep_bfloat16: bool = False
    ) -> AbstractContextManager[None]:
        """A context in which the module computes in this instance's dtype."""
        if self.dtype is None and self.emulates_tf32:
            return Tf32Products().active()
        if self.dtype is None:
            return Bfloat16Watcher(result).active() if keep_bfloat16 else nullcontext()
        scores = self.role == "reference"
        return Widening(
            self.dtype, result, watch_scores=scores, keep_bfloat16=keep_bfloat16
        ).active()

    def run(self, request: Request) -> Result:
        """One pass. The request's `dtype` and `weights` are those that this was built with."""
        example, result = request.example, Result(has_derived_weights=bool(self.map.derived))
        inputs, leaves = private_inputs(example.to(self.device, self.dtype), grad=request.grad)
        module = self.submodule(request.module)
        for tensor in self.tensors.values() if request.backward else ():
            if tensor.is_leaf:
                tensor.grad = None  # A backward pass that raised has left some behind.
        guard = MemoryGuard(request.zeroed) if request.guarded else None
        inputs = inputs.map(guard.enclose) if guard else inputs
        passed = PassedInputs(inputs, returned=self.returns_arguments or bool(example.results))
        seed_generators(self.seed if request.seed is None else request.seed, self.device)
        random_state = generator_state(self.device)
        gradients = WeightGradients(self.map, self.plain, request.condense)
        slow = self.is_large and self.device.type == "cpu"
        with (
            fast_half_products(self.dtype or self.job_dtype) if slow else nullcontext(),
            self._restoring_buffers(result),
            self._streaming(gradients),
            self._recording(request, result),
            # Under a dispatch mode, compiled code would run uncompiled.
            guard.active() if guard and not self._is_compiled else nullcontext(),
            self.arithmetic(result, request.keep_bfloat16),
            self._perturbed(request.perturbation, inputs)
            if request.perturbation
            else nullcontext(),
        ):
            with self.running("forward"), torch.set_grad_enabled(request.grad):
                returned = request.call(module, inputs)
                synchronize(self.device)
                outputs = passed.without_stale_graphs(result.add_outputs(returned), returned)
            result.drew_random = generator_state(self.device) != random_state or passed.drew_random
            if request.grad:
                result.detached = [
                    name
                    for name, t in outputs.items()
                    if t.is_floating_point() and not t.requires_grad
                ]
            if request.backward:
                with self.running("backward"):
                    self._backward(outputs, leaves, example, result, guard, gradients)
        result.overrun = guard.overrun() if guard else []
        passed.note_effects(result, outputs)
        return result

    def _streaming(self, gradients: WeightGradients) -> AbstractContextManager[None]:
        if not self.streamed:
            return nullcontext()
        layers = (nn.Linear, nn.Embedding, nn.functional)
        patched = any(owner in layers for owner, _ in self.patches)
        place = self.device, self.dtype or self.job_dtype
        pending = {n: t for n, t in self.tensors.items() if (t.device, t.dtype) != place}
        stream = Stream(pending if self.dtype else self.tensors, self.device, self.dtype, gradients)
        return stream.active(self.module, patched=patched)

    @contextmanager
    def _perturbed(self, perturbation: Perturbation, inputs: Example) -> Iterator[None]:
        kind, draw, dtype = perturbation
        how = dtype or (LIKE_TF32 if self.emulates_tf32 else self.job_dtype), self.seed, draw
        first = (
            RoundedConstants(*how)
            if kind == "constants"
            else FlippedChoices(*how, inputs.tensors().values(), wide_ranks="ranks" in kind)
        )
        with first.active(), OtherRounding(*how).active() if "rounding" in kind else nullcontext():
            yield

    def _recording(self, request: Request, result: Result) -> AbstractContextManager[None]:
        def record(invocation: Invocation) -> Any:
            if invocation.call in request.record:
                arguments = Example(args=invocation.args, kwargs=invocation.kwargs)
                result.module_inputs[invocation.call] = snapshot(arguments)
            return invocation.run()

        modules = {call.name: self.submodule(call.name) for call in request.record}
        return intercepted(modules, record)

    def _backward(
        self,
        outputs: Mapping[str, Tensor],
        leaves: Mapping[str, Tensor],
        example: Example,
        result: Result,
        guard: MemoryGuard | None,
        gradients: WeightGradients,
    ) -> None:
        def upstream_of(tensors: Mapping[str, Tensor]) -> list[Tensor]:
            drawn = (
                upstream_gradient(name, tensor, example, self.seed, self.job_dtype)
                for name, tensor in tensors.items()
            )
            return [guard.enclose(UPSTREAM, t) if guard else t for t in drawn]

        live = {name: output for name, output in outputs.items() if output.requires_grad}
        trained = {name: t for name, t in self.tensors.items() if t.requires_grad and t.is_leaf}
        wanted = [*leaves.values(), *trained.values()]
        if example.second_order:
            live = input_gradients(
                list(live.values()),
                upstream_of(live),
                {name: leaf for name, leaf in leaves.items() if name in example.second_order},
                required=example.second_order_required,
            )
        upstream = upstream_of(live)
        given = [gradient.clone() for gradient in upstream]
        foreign = reaches_other_tensors(live.values(), wanted)
        with gradients.taking(trained):
            if live and wanted:
                # Not `autograd.grad`, which reentrant checkpointing refuses. `inputs` keeps
                # gradients off any tensor that belongs to the caller.
                torch.autograd.backward(
                    list(live.values()), upstream, inputs=wanted if foreign else None
                )
        synchronize(self.device)
        if not all(map(identical, upstream, given)):
            result.changed_inputs.append(UPSTREAM)
        for name, leaf in leaves.items():
            result.tensors[Key("input_grad", name)] = take_gradient(leaf)
        paired = {
            link.target.name
            for link in self.map.links
            if self.plain[link.source.name].requires_grad
            or isinstance(self.plain[link.source.name], nn.Parameter)
        }
        unmapped = sum(
            trained[n].numel()
            for n in gradients.reached
            if n in self.map.derived or n not in paired
        )
        unpaired = sum(
            t.numel()
            for n, t in self.plain.items()
            if t.requires_grad and n not in self.map.by_source
        )
        result.has_unmapped_gradients = foreign or unmapped > 0
        result.has_extra_trainable_weights = foreign or unmapped > unpaired
        result.extra_trainable_elements = None if foreign else unmapped - unpaired
        for name in self.map.by_source:
            if self.plain[name].requires_grad:
                result.tensors[Key("param_grad", name)] = gradients.found.get(name)

    @contextmanager
    def _restoring_buffers(self, result: Result) -> Iterator[None]:
        """In train mode a pass updates running statistics: report them, then put them back."""
        owners = list(self.module.modules()) if getattr(self.module, "training", False) else []
        saved = [
            (owner, name, buffer, buffer.clone())
            for owner in owners
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        try:
            yield
            # Read afresh, since a norm written by hand rebinds its buffers.
            current = distinct(weights_of(self.module)) if saved else {}
            for name, links in self.map.by_source.items() if saved else ():
                plain = self.plain[name]
                if is_learnt(name, plain) and not isinstance(plain, nn.Parameter):
                    value = pull(links, plain.shape, current, add=False)
                    copied = None if value is None else value.detach().clone()
                    result.tensors[Key("buffer", name)] = copied
        finally:
            for owner, name, buffer, value in saved:
                if getattr(getattr(owner, name), "shape", None) == value.shape:
                    setattr(owner, name, buffer)
                    buffer.data.copy_(value)
