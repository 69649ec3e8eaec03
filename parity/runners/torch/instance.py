"""One side, built in one dtype with one set of weights, and what a run of it gives."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from parity.core.errors import SideError, SpecError
from parity.runners import tree
from parity.runners.devices import generator_state, seed_generators
from parity.runners.example import Example
from parity.runners.isolation import Switches, switched
from parity.runners.torch.copying import distinct
from parity.runners.torch.patches import Patches, patched
from parity.runners.torch.weights.links import pull
from parity.runners.torch.weights.mapping import WeightMap, is_learnt, weights_of
from parity.runners.torch.widening import Float64


class Key(NamedTuple):
    kind: str
    name: str


@dataclass
class Results:
    """A gradient that was asked for and did not come is None."""

    tensors: dict[Key, Tensor | None] = field(default_factory=dict)
    #: Outputs that hold no numbers, such as text or a cache object.
    others: dict[str, object] = field(default_factory=dict)
    changed_inputs: list[str] = field(default_factory=list)
    drew_random: bool = False
    #: Gradients also reached trainable tensors that stand for none of the reference's.
    unlinked_gradients: bool = False
    #: Those are more than the reference's unpaired weights account for, so they may be derived
    #: from a paired one that is itself kept unused.
    spare_gradients: bool = False
    #: The side stores tensors that stand for none of the reference's.
    has_derived: bool = False
    #: What the profiler saw of a run in another process.
    events: list[str] = field(default_factory=list)
    #: From a float64 run: see `Float64`.
    leaks: set[torch.dtype] = field(default_factory=set)
    in_bfloat16: list[str] = field(default_factory=list)
    spreads: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {k.name: t for k, t in self.tensors.items() if k.kind == "output" and t is not None}

    @property
    def texts(self) -> dict[str, object]:
        """Those of `others` that can be compared."""
        return {n: v for n, v in self.others.items() if isinstance(v, str | bytes | torch.dtype)}


def generator(seed: int, *purpose: object) -> torch.Generator:
    """A CPU generator for one purpose, so that a draw depends on no other draw and no device."""
    return torch.Generator().manual_seed(zlib.crc32(repr((seed, *purpose)).encode()))


@_disable_current_modes()  # In a float64 run, the draw and its rounding must not be widened.
def upstream_gradient(
    name: str, output: Tensor, example: Example, seed: int, dtype: torch.dtype
) -> Tensor:
    """The same values for every side and dtype: drawn by name, contiguous, rounded to the job's
    `dtype`, and zero at padding."""
    if name in example.upstream:
        drawn = example.upstream[name]
        if drawn.shape != output.shape:
            raise SpecError.at(
                "upstream",
                f"{name} has shape {list(output.shape)}, but its gradient {list(drawn.shape)}.",
            )
    else:
        source = generator(seed, "upstream", name)
        drawn = torch.randn(output.shape, generator=source, dtype=torch.float32, device="cpu")
        # A lone number near 0 would silence the output, and one near 1 hide its being ignored.
        drawn = drawn.abs() + 1.5 if drawn.numel() == 1 else drawn
    drawn = drawn.to(dtype).to(output.dtype).to(output.device)
    real = real_part(example, name, output)
    return drawn if real is None else drawn.where(real, 0)


def real_part(example: Example, name: str, tensor: Tensor) -> Tensor | None:
    """Where the named tensor is not padding, in its shape; None if that is everywhere."""
    real = example.real.get(name)
    if real is None or real.ndim > tensor.ndim:
        return None
    sizes = zip(reversed(real.shape), reversed(tensor.shape), strict=False)
    if any(ours not in (1, theirs) for ours, theirs in sizes) or real.all():
        return None
    return real.to(tensor.device).expand(tensor.shape)


def same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which `clone` keeps only for a dense tensor."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    core = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    return core.new_empty_strided(core.shape, core.stride()).copy_(core).expand(tensor.shape)


def named_outputs(selected: object) -> dict[str, Any]:
    has_names = isinstance(selected, Mapping) or not isinstance(selected, tuple | list | Tensor)
    found: dict[str, Any] = {}
    for name, leaf in tree.leaves(selected, "" if has_names else "output"):
        # A cache's layout is each implementation's own; the decode check tests what it holds.
        opaque = isinstance(leaf, Tensor) or callable(leaf) or "Cache" in type(leaf).__name__
        inside = {} if opaque else tree.tensors(getattr(leaf, "__dict__", None), name)
        found |= inside or {name or "output": leaf}
    return found


@dataclass(frozen=True, kw_only=True)
class Instance:
    role: str
    module: nn.Module
    map: WeightMap
    #: The plain module's own tensors, for their names, shapes and whether they train.
    plain: Mapping[str, Tensor]
    device: torch.device
    #: What inputs are cast to; None leaves them as they are.
    dtype: torch.dtype | None
    job_dtype: torch.dtype
    #: Runs in true float64.
    promoted: bool = False
    #: See `Float64`.
    keep_bfloat16: bool = False
    seed: int = 0
    switches: Switches = field(default_factory=dict)
    patches: Patches = field(default_factory=dict)
    announce: Callable[[str, str], None] = lambda role, stage: None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return distinct(weights_of(self.module))

    @contextmanager
    def blamed(self, stage: str) -> Iterator[None]:
        """Run this side's code: under its own switches, with any exception put down to it."""
        stage = f"float64 {stage}" if self.promoted else stage
        self.announce(self.role, stage)
        try:
            with switched(self.switches), patched(self.patches):
                yield
        except (SideError, SpecError):
            raise
        except (Exception, SystemExit) as error:
            raise SideError(self.role, stage, error) from error

    def arithmetic(self) -> AbstractContextManager[None]:
        """To be entered around any other use of `module`, such as an optimiser's step."""
        return Float64().active() if self.promoted else nullcontext()

    def prepared(self, example: Example, *, grad: bool) -> tuple[Example, dict[str, Tensor]]:
        """Private copies of the arguments, here and in this dtype, and those that get gradients."""
        leaves: dict[str, Tensor] = {}

        def private(name: str, tensor: Tensor) -> Tensor:
            wanted = tensor.requires_grad or name in example.data
            tensor = same_layout(tensor) if tensor.is_inference() else tensor.detach()
            if grad and wanted and (tensor.is_floating_point() or tensor.is_complex()):
                # The model gets a copy of the leaf, which it may change in place.
                tensor = leaves[name] = tensor.requires_grad_()
            return same_layout(tensor)

        def own(name: str, leaf: Any) -> Any:
            # A cache object that one run has filled would change the next.
            stateful = hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor)
            if not stateful or callable(leaf):
                return leaf
            try:
                return copy.deepcopy(leaf)
            except Exception:
                return copy.copy(leaf)

        with torch.enable_grad():
            ready = example.to(self.device, self.dtype).map(private)
        return ready.map_leaves(own), leaves

    def run(
        self,
        example: Example,
        *,
        grad: bool = False,
        backward: bool = False,
        seed: int | None = None,
        call: Callable[[nn.Module, Example], Any] | None = None,
    ) -> Results:
        """One pass. `call` stands in for calling the module and selecting its outputs."""
        ready, leaves = self.prepared(example, grad=grad)
        results, mode = Results(), None
        if self.dtype:
            watch = self.role == "reference"
            mode = Float64(self.dtype, watch_scores=watch, keep_bfloat16=self.keep_bfloat16)
            results = Results(leaks=mode.leaks, spreads=mode.spreads, peaks=mode.peaks)
        passed = {name: (t, t.detach().clone()) for name, t in ready.tensors().items()}
        seed_generators(self.seed if seed is None else seed, self.device)
        before = generator_state(self.device)
        with self._buffers_kept(results), mode.active() if mode else nullcontext():
            with self.blamed("forward"), torch.set_grad_enabled(grad):
                if call is None:
                    selected = example.select(self.module(*ready.args, **ready.kwargs))
                else:
                    selected = call(self.module, ready)
                outputs = self._collect(selected, results)
            results.drew_random = generator_state(self.device) != before
            if backward:
                with self.blamed("backward"):
                    self._differentiate(outputs, leaves, example, results)
        results.in_bfloat16 = sorted(mode.in_bfloat16) if mode else []
        results.has_derived = bool(self.map.derived)
        for name, (tensor, old) in passed.items():
            if not identical(tensor, old):
                results.changed_inputs.append(name)
                results.tensors[Key("input", name)] = tensor.detach()
        return results

    def _collect(self, selected: object, results: Results) -> dict[str, Tensor]:
        outputs = {}
        for name, leaf in named_outputs(selected).items():
            if isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__"):
                leaf = torch.as_tensor(leaf)
            if isinstance(leaf, Tensor):
                leaf = leaf.to_padded_tensor(0.0) if leaf.is_nested else leaf.to_dense()
                outputs[name] = leaf = (
                    torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
                )
                # A copy, since a side may write its next result to the same memory.
                results.tensors[Key("output", name)] = leaf.detach().clone()
            elif leaf is not None:
                results.others[name] = leaf
        return outputs

    def _differentiate(
        self,
        outputs: Mapping[str, Tensor],
        leaves: Mapping[str, Tensor],
        example: Example,
        results: Results,
    ) -> None:
        live = {name: output for name, output in outputs.items() if output.requires_grad}
        trained = {name: t for name, t in self.tensors.items() if t.requires_grad and t.is_leaf}
        wanted = [*leaves.values(), *trained.values()]
        upstream = [
            upstream_gradient(name, output, example, self.seed, self.job_dtype)
            for name, output in live.items()
        ]
        strays = _reaches_others(list(live.values()), wanted)
        if live and wanted:
            # Not `autograd.grad`, which reentrant checkpointing refuses; but a tensor that is not
            # ours must not be left with a gradient.
            torch.autograd.backward(
                list(live.values()), upstream, inputs=wanted if strays else None
            )
        for name, leaf in leaves.items():
            results.tensors[Key("input_grad", name)] = _take_gradient(leaf)
        found = {n: g for n, t in trained.items() if (g := _take_gradient(t)) is not None}
        paired = {
            link.target.name
            for link in self.map.links
            if self.plain[link.source.name].requires_grad
            or isinstance(self.plain[link.source.name], nn.Parameter)
        }
        others = sum(
            g.numel() for n, g in found.items() if n in self.map.derived or n not in paired
        )
        unpaired = [
            t for n, t in self.plain.items() if t.requires_grad and n not in self.map.by_source
        ]
        results.unlinked_gradients = strays or others > 0
        results.spare_gradients = strays or others > sum(tensor.numel() for tensor in unpaired)
        for name, gradient in self.as_plain(found, add=True).items():
            results.tensors[Key("param_grad", name)] = gradient

    def as_plain(self, values: Mapping[str, Tensor], *, add: bool) -> dict[str, Tensor | None]:
        """`values`, one for each of this side's tensors, under the names and in the shapes of the
        plain module's trainable parameters. Those with no counterpart here are absent."""
        return {
            name: pull(links, self.plain[name].shape, values, add=add)
            for name, links in self.map.by_source.items()
            if self.plain[name].requires_grad
        }

    @contextmanager
    def _buffers_kept(self, results: Results) -> Iterator[None]:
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
                if is_learnt(name, self.plain[name]) and not isinstance(
                    self.plain[name], nn.Parameter
                ):
                    value = pull(links, self.plain[name].shape, current, add=False)
                    results.tensors[Key("buffer", name)] = (
                        None if value is None else value.detach().clone()
                    )
        finally:
            for owner, name, buffer, value in saved:
                if getattr(getattr(owner, name), "shape", None) == value.shape:
                    setattr(owner, name, buffer)
                    buffer.data.copy_(value)


def identical(first: Tensor, second: Tensor) -> bool:
    """Equal in every element, NaN included."""
    if first.shape != second.shape or first.layout != torch.strided:
        return first.shape == second.shape
    first, second = first.detach(), second.detach().to(first.device)
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def _take_gradient(tensor: Tensor) -> Tensor | None:
    gradient, tensor.grad = tensor.grad, None
    if gradient is None:
        return None
    gradient = gradient.detach().to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def _reaches_others(outputs: list[Tensor], known: list[Tensor]) -> bool:
    """Whether the autograd graph holds a trainable tensor that is not among `known`."""
    ours = {id(tensor) for tensor in known}
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable") and id(node.variable) not in ours:
            return True
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return False
