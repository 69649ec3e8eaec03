"""Changes what a module computes from outside, one call of a torch function at a time.

This needs no knowledge of the model: an epsilon is an argument of `layer_norm`, or a small number
that is added, whichever class makes the call.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parity.sides import tree
from parity.sides.request import ModuleCall
from parity.sides.torch.calls import Invocation, intercepted, with_outputs
from parity.sides.torch.formulas import ATTENTION, FORMULAS
from parity.sides.torch.indices import checking_indices
from parity.sides.torch.internals import SAFE_SOFTMAX, without_dispatch

#: A tensor that enters or leaves the module is shown as an operation of one of these names.
#: A discrete input holds integers or booleans.
INPUT, DISCRETE_INPUT, OUTPUT = BOUNDARIES = "input", "discrete input", "output"
CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "type", "type_as"})
_NO_ARITHMETIC = re.compile(
    r"[gs]et(item)?|size|dim|numel|stride|len|is_?\w+|element_size|(view|reshape|expand)(_as)?|t|"
    r"transpose|permute|contiguous|(un)?(squeeze|flatten)|split|chunk|unbind|narrow|movedim|clone|"
    r"detach|cat|stack|repeat\w*|dropout|item|bool|any|all|eq|ne|[lg][te]|new_\w+|\w+_like"
)
# How many earlier results `Op.earlier` holds: about as many as a formula has variables.
_REMEMBERED = 8


@dataclass(frozen=True)
class Op:
    """One call of a torch function."""

    #: Without underscores around it: `add` for `+` and for `add_`.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: The innermost module that it is in, where that is known; for a boundary, the tensor's key.
    place: str = ""
    #: The module's last few inputs and results before it, the latest first, with what each is.
    earlier: tuple[tuple[str, Tensor], ...] = ()

    def run(self, **kwargs: Any) -> Any:
        return self.function(*self.args, **{**self.kwargs, **kwargs})

    def run_on(self, first_argument: Tensor) -> Any:
        return self.with_argument(0, "input", first_argument).run()

    @property
    def in_place(self) -> bool:
        name = getattr(self.function, "__name__", "")
        marked = name.endswith("_") and not name.endswith("__")
        return marked or name.startswith("__i") or bool(self.kwargs.get("inplace"))

    @property
    def computes(self) -> bool:
        return not (_NO_ARITHMETIC.fullmatch(self.name) or self.name in CASTS) and bool(self.floats)

    @property
    def is_safe_softmax(self) -> bool:
        """It gives zeros for a row of -inf, where `softmax` gives NaN."""
        return self.function is SAFE_SOFTMAX

    @property
    def floats(self) -> list[Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if _is_float(value)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_argument(self, position: int, name: str, value: Any) -> "Op":
        if position < len(self.args):
            return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))
        return replace(self, kwargs={**self.kwargs, name: value})

    def map(self, change: Callable[[Any], Any]) -> "Op":
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(change, self.args)), kwargs=kwargs)

    def with_floats(self, change: Callable[[Tensor], Tensor]) -> "Op":
        return self.map(lambda value: change(value) if _is_float(value) else value)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def named(*names: str) -> Callable[[Op], bool]:
    return lambda op: op.name in names


@dataclass(frozen=True)
class Alteration:
    matches: Callable[[Op], bool] = lambda op: False
    #: What a matching operation gives instead.
    apply: Callable[[Op], Any] = Op.run
    #: Which of the matches within one call of the module, counted from 0; None for all.
    sites: frozenset[int] | None = None
    #: Run in the place of every other operation.
    others: Callable[[Op], Any] = Op.run
    #: It applies throughout the model, and not only in the modules at fault.
    everywhere: bool = False
    #: Run in the place of the module's whole call.
    instead: Callable[[Invocation], Any] | None = None

    def in_backward_only(self) -> "Alteration":
        """Gradients are those of the altered code, and values stay as they were."""

        def apply(op: Op) -> Any:
            altered = self.apply(op.with_floats(lambda t: t.clone() if op.in_place else t))
            if not isinstance(altered, Tensor):
                return op.run()
            return altered + (op.run() - altered).detach()

        def instead(invocation: Invocation) -> Any:
            assert self.instead is not None
            altered = tree.tensors(self.instead(invocation))
            return tree.map_tensors(
                lambda name, t: altered[name] + (t - altered[name]).detach(), invocation.run()
            )

        return replace(self, apply=apply, instead=self.instead and instead)


def at_boundary(name: str, key: str, change: Callable[[Tensor], Tensor]) -> Alteration:
    """Change one of the module's inputs or outputs."""
    return Alteration(lambda op: (op.name, op.place) == (name, key), lambda op: change(op.args[0]))


def on_tensors(changes: Mapping[Tensor, Callable[[Tensor], Tensor]]) -> Alteration:
    """Change these weights or buffers wherever an operation reads them."""
    return Alteration(
        lambda op: any(t in changes for t in op.floats),
        lambda op: op.with_floats(lambda t: changes[t](t) if t in changes else t).run(),
    )


def on_gradient(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same values, whose gradient passes through `change` on its way back."""
    if isinstance(value, Tensor) and value.requires_grad:
        value = value.clone()
        value.register_hook(change)
    return value


def listing(ops: list[Op]) -> Alteration:
    """Changes nothing, and appends each operation to `ops`. To save memory, only parameters and
    the module's inputs keep their values there. Other tensors are on the meta device."""

    def note(op: Op) -> Any:
        copies: dict[Tensor, Tensor] = {}
        device = None if op.name == INPUT else "meta"

        def copied(value: Any) -> Any:
            if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
                return None if isinstance(value, list | tuple) and tree.tensors(value) else value
            empty = torch.empty(value.shape, dtype=value.dtype, device=device or value.device)
            copy = empty if device else empty.copy_(value.detach())
            return copies.setdefault(value, copy.requires_grad_(value.requires_grad))

        with without_dispatch():
            earlier = tuple((what, copied(t)) for what, t in op.earlier if device)
            ops.append(replace(op.map(copied), earlier=earlier))
        return op.run()

    return Alteration(others=note)


class _Altering(TorchFunctionMode):
    def __init__(self, alteration: Alteration, places: list[str], in_steps: bool) -> None:
        super().__init__()
        self.alteration, self.places, self.in_steps = alteration, places, in_steps
        self._matched = 0
        self._earlier: deque[tuple[str, Tensor]] = deque(maxlen=_REMEMBERED)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_").removeprefix("safe_"), kwargs or {}
        name = name[1:] if name in ("iadd", "radd", "imul", "rmul", "isub", "rmatmul") else name
        if name in ATTENTION:
            with self:  # A mode is off inside its own handler.
                return ATTENTION[name](*args, **kwargs)
        if self.in_steps and name in FORMULAS:
            self.places.append(f"{name} of {self.places[-1]}" if self.places[1:] else name)
            try:
                with self:
                    if (result := FORMULAS[name](*args, **kwargs)) is not None:
                        return result
            finally:
                self.places.pop()
        if name in ("get", "size", "dim"):
            return func(*args, **kwargs)
        return self._handle(Op(name, func, args, kwargs, self.places[-1], tuple(self._earlier)))

    def cross(self, boundary: str, key: str, tensor: Tensor) -> Any:
        if not tensor.is_floating_point():
            if boundary != INPUT or tensor.is_complex():
                return tensor
            boundary = DISCRETE_INPUT
        return self._handle(Op(boundary, lambda t: t, (tensor,), {}, key, tuple(self._earlier)))

    def _handle(self, op: Op) -> Any:
        result = self._result(op)
        if op.computes and _is_float(result):
            what = f"the input {op.place}" if op.name == INPUT else f"the result of {op.name}"
            self._earlier.appendleft((what.strip(), result))
        return result

    def _result(self, op: Op) -> Any:
        if not self.alteration.matches(op):
            return self.alteration.others(op)
        self._matched += 1
        if self.alteration.sites is not None and self._matched - 1 not in self.alteration.sites:
            return op.run()
        result = self.alteration.apply(op)
        if op.in_place and result is not op.args[0] and isinstance(result, Tensor):
            return op.args[0].copy_(result)
        return result


def run_altered(call: Invocation, alteration: Alteration, places: list[str], in_steps: bool) -> Any:
    """With `in_steps`, fused norms and activations run as their formulas."""
    if alteration.instead:
        return alteration.instead(call)
    mode = _Altering(alteration, places, in_steps)
    call = call.with_inputs(partial(mode.cross, INPUT))
    with checking_indices(), mode:
        result = call.run()
    return with_outputs(result, partial(mode.cross, OUTPUT))


def altered(
    modules: Mapping[str, nn.Module],
    scope: Collection[ModuleCall],
    alteration: Alteration,
    in_steps: bool = False,
) -> AbstractContextManager[None]:
    """Apply `alteration` during the calls in `scope`. An `Op.place` is one of `modules`."""
    places: list[str] = []

    def around(invocation: Invocation) -> Any:
        if not places and invocation.call not in scope:
            return invocation.run()
        places.append(invocation.call.name)
        try:
            if len(places) > 1:
                return invocation.run()
            return run_altered(invocation, alteration, places, in_steps)
        finally:
            places.pop()

    return intercepted(modules, around)
