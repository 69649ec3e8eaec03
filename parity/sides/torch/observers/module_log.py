"""Watches the tensors that enter and leave each module in one pass, and can replace them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import same_layout
from parity.sides.request import ModuleCall, Request
from parity.sides.torch.calls import Invocation, intercepted, with_outputs
from parity.sides.torch.copying import is_plain
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import uncompiled, version, without_modes
from parity.sides.torch.observers.sketches import Layout, Sketch, sketch

Boundary = Literal["input", "output", "output_grad", "input_grad"]
#: Whole tensors, by their call, their boundary and their key there.
Values = dict[tuple[ModuleCall, Boundary, str], Tensor]

#: The most that one pass keeps of whole tensors. BERT-base on 2 x 128 tokens has 1.0 GB in float64.
KEPT_BYTES = 2**29
# A recurrent model calls its cell thousands of times; the calls past this count as its own code.
_CALLS = 2048


def eagerly(wanted: bool = True) -> AbstractContextManager[Any]:
    """A context in which compiled code runs uncompiled, so that its modules can be watched."""
    return uncompiled() if wanted else nullcontext()


@contextmanager
def call_stack(
    modules: Mapping[str, nn.Module], around: Callable[[Invocation], Any] = Invocation.run
) -> Iterator[list[ModuleCall]]:
    """As `intercepted`, and yields the list of the calls in progress, outermost first."""
    stack: list[ModuleCall] = []

    def call(invocation: Invocation) -> Any:
        stack.append(invocation.call)
        try:
            return around(invocation)
        finally:
            stack.pop()

    with intercepted(modules, call):
        yield stack


@dataclass
class CallLog:
    #: The calls around it, innermost first.
    callers: list[ModuleCall]
    #: Its place among the calls in the order that they start.
    start: int
    #: False inside a reentrant checkpoint, which turns gradients off.
    grad_enabled: bool
    tensors: dict[Boundary, dict[str, Sketch]] = field(default_factory=lambda: defaultdict(dict))
    changes_input: bool = False
    #: Its first input requires a gradient.
    input_requires_grad: bool = False
    #: An input or a weight requires a gradient, and its first output does not.
    detaches: bool = False


@dataclass(kw_only=True)
class ModuleLog:
    """A sketch of each tensor at each module's boundary, in the pass made while it is `active`."""

    layout: Layout
    #: Gradients are logged too, and it is those that are kept or replaced.
    backward: bool
    #: The reference's modules, whose names for their arguments are used on both sides.
    names_from: Mapping[str, nn.Module]
    #: Called before each module. It may raise to stop the pass.
    check: Callable[[], None]
    #: Whose whole tensors are copied to `values`. `overflowed` says that some did not fit.
    keep: Callable[[ModuleCall], bool] = lambda call: False
    values: Values = field(default_factory=dict)
    overflowed: bool = False
    #: These replace the pass's own tensors, after those have been logged.
    given: Values = field(default_factory=dict)
    #: In the order that the calls end, so children come before their parent.
    calls: dict[ModuleCall, CallLog] = field(default_factory=dict)

    @contextmanager
    def active(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        self._started = self._bytes = 0
        # One module's output is mostly the next one's input, and need not be stored twice.
        self._last: tuple[Tensor, int, Sketch] | None = None
        self._last_copy: Tensor | None = None
        with call_stack(modules, self._around) as self._stack:
            yield
        self.given, self._last, self._last_copy = {}, None, None

    def _around(self, invocation: Invocation) -> Any:
        self.check()
        if self._started >= _CALLS:
            return invocation.run()
        call, passed = invocation.call, list[tuple[Tensor, int]]()
        entry = CallLog(self._stack[-2::-1], self._started, torch.is_grad_enabled())
        self._started += 1

        def going_in(key: str, tensor: Tensor) -> Tensor:
            tensor = self._cross(call, entry, "input", key, tensor)
            passed.append((tensor, version(tensor)))
            entry.input_requires_grad |= not key and tensor.requires_grad
            return tensor

        def coming_out(key: str, tensor: Tensor) -> Tensor:
            if self.backward and not key and not tensor.requires_grad:
                sources = (*(t for t, _ in passed), *invocation.module.parameters())
                entry.detaches = any(source.requires_grad for source in sources)
            return self._cross(call, entry, "output", key, tensor)

        invocation = invocation.with_inputs(going_in, self.names_from.get(call.name))
        try:
            result = with_outputs(invocation.run(), coming_out)
        finally:
            self.calls[call] = entry
        entry.changes_input = any(version(tensor) != before for tensor, before in passed)
        return result

    def _cross(
        self, call: ModuleCall, entry: CallLog, boundary: Boundary, key: str, tensor: Tensor
    ) -> Tensor:
        if not _is_ordinary(tensor):
            return tensor
        last = self._last
        if last is None or last[0] is not tensor or last[1] != version(tensor):
            made = sketch(tensor, self.layout.real(tensor.shape))
            last = tensor, version(tensor), made
            self._last, self._last_copy = last, None
        entry.tensors[boundary][key] = last[2]
        if not self.backward or boundary.endswith("grad"):
            return self._exchange((call, boundary, key), tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            # On a copy, the hook gets this module's share of the gradient and not a residual's too.
            tensor = same_layout(tensor)
            back: Boundary = "input_grad" if boundary == "input" else "output_grad"
            tensor.register_hook(partial(self._cross, call, entry, back, key))
        return tensor

    def _exchange(self, place: tuple[ModuleCall, Boundary, str], tensor: Tensor) -> Tensor:
        if self.keep(place[0]):
            if self._last_copy is None:
                self._bytes += tensor.nbytes
                self.overflowed = self._bytes > KEPT_BYTES
                self._last_copy = None if self.overflowed else tensor.detach().clone()
            if self._last_copy is not None:
                self.values[place] = self._last_copy
        other = self.given.get(place)
        if other is None or other.shape != tensor.shape or not _same_kind(other, tensor):
            return tensor
        # With this side's own strides and need of a gradient, since either may select its path.
        copy = tensor.contiguous().clone() if 0 in tensor.stride() else same_layout(tensor)
        copy.detach().copy_(other)
        return copy


def _is_ordinary(tensor: Tensor | None) -> bool:
    """A hook gets None for an undefined gradient."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_complex():
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _same_kind(first: Tensor, second: Tensor) -> bool:
    """A boolean mask is left alone: the two sides may mean opposite things by it."""
    floats = first.is_floating_point() and second.is_floating_point()
    return floats or first.dtype == second.dtype != torch.bool


class Place(NamedTuple):
    call: ModuleCall
    is_input: bool
    #: Which of the call's tensors it is. Of its inputs, only the first is looked at.
    number: int


def visit_pass(
    instance: Instance,
    request: Request,
    visit: Callable[[Place, str, Tensor], None],
    calling: Callable[[Invocation], None] = lambda _: None,
    *,
    gradients: bool = False,
) -> None:
    """Make a pass, and show `visit` each tensor that enters or leaves a module, or else its
    gradient. It also gets the name of the module whose code was running."""
    stored = {id(tensor) for tensor in instance.tensors.values()}

    @without_modes()
    def shown(place: Place, maker: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            visit(place, maker, tensor)

    def show(call: ModuleCall, is_input: bool, maker: str, tensors: Iterable[Tensor]) -> None:
        for number, tensor in enumerate(tensors):
            usable = is_plain(tensor) and not tensor.is_nested and tensor.numel() > 1
            if not usable or id(tensor) in stored:
                continue
            if not gradients:
                shown(Place(call, is_input, number), maker, tensor)
            elif tensor.requires_grad:
                tensor.register_hook(partial(shown, Place(call, is_input, number), maker))

    def watch(invocation: Invocation) -> Any:
        inputs = list(tree.tensors((invocation.args, invocation.kwargs)).values())
        show(invocation.call, True, stack[-2].name if stack[1:] else "", inputs[:1])
        calling(invocation)
        returned = invocation.run()
        show(invocation.call, False, invocation.call.name, tree.tensors(returned).values())
        return returned

    def call(module: Any, inputs: Example) -> Any:
        # The fast path calls no submodule. The runner puts this setting back.
        torch.backends.mha.set_fastpath_enabled(False)
        if gradients:
            return request.call(module, inputs)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _):
            request.call(module, inputs)
        return None

    with uncompiled(), call_stack(dict(instance.module.named_modules()), watch) as stack:
        instance.run(replace(request, call=call, backward=gradients))
