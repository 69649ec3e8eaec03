"""Changes a module's mathematics from outside, one torch function at a time.

So a cause needs to know nothing of a model: an epsilon is an argument of `layer_norm` or a small
number that is added, whichever class makes the call.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parity.diagnosis.causes.opened import ATTENTION, FORMULAS
from parity.sides import tree
from parity.sides.request import ModuleCall
from parity.sides.torch.calls import Invocation, intercepted, with_outputs
from parity.sides.torch.indices import checking_indices

#: The names of the two operations that stand for a module's boundary.
INPUT, OUTPUT = "input", "output"
#: The same for an argument that holds integers or booleans.
DISCRETE_INPUT = "discrete input"
# These compute nothing.
_PLUMBING = re.compile(
    r"[gs]et(item)?|size|dim|numel|stride|len|is_?\w+|element_size|(view|reshape|expand)(_as)?|t|"
    r"transpose|permute|contiguous|(un)?(squeeze|flatten)|split|chunk|unbind|narrow|movedim|clone|"
    r"detach|cat|stack|repeat\w*|dropout|item|bool|any|all|eq|ne|[lg][te]|new_\w+|\w+_like"
)
CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "type", "type_as"})
# The results that an operation could be given by mistake: about as many as a formula has names for.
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

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def in_place(self) -> bool:
        name = getattr(self.function, "__name__", "")
        marked = name.endswith("_") and not name.endswith("__")
        return marked or name.startswith("__i") or bool(self.kwargs.get("inplace"))

    @property
    def computes(self) -> bool:
        return not (_PLUMBING.fullmatch(self.name) or self.name in CASTS) and bool(self.floats)

    @property
    def floats(self) -> list[Tensor]:
        values = (*self.args, *self.kwargs.values())
        return [v for v in values if isinstance(v, Tensor) and v.is_floating_point()]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def with_argument(self, position: int, name: str, value: Any) -> "Op":
        if position < len(self.args):
            return replace(self, args=(*self.args[:position], value, *self.args[position + 1 :]))
        return replace(self, kwargs={**self.kwargs, name: value})

    def with_floats(self, change: Callable[[Tensor], Tensor]) -> "Op":
        def each(value: Any) -> Any:
            return (
                change(value) if isinstance(value, Tensor) and value.is_floating_point() else value
            )

        kwargs = {name: each(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(each, self.args)), kwargs=kwargs)


@dataclass(frozen=True)
class Alteration:
    matches: Callable[[Op], bool]
    #: What a matching operation gives instead.
    apply: Callable[[Op], Any]
    #: Which of the matches within one call of the module, counted from 0; None for all.
    sites: frozenset[int] | None = None
    #: Run in the place of every other operation.
    others: Callable[[Op], Any] = Op.run
    #: It applies throughout the model, and not only in the modules at fault.
    everywhere: bool = False
    #: Run in the place of the module's whole call.
    instead: Callable[[Invocation], Any] | None = None

    def in_backward_only(self) -> "Alteration":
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


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "").strip("_").removeprefix("safe_")
    return name[1:] if name in ("iadd", "radd", "imul", "rmul", "isub", "rmatmul") else name


class _Altering(TorchFunctionMode):
    def __init__(self, alteration: Alteration, places: list[str], opened: bool) -> None:
        super().__init__()
        self.alteration, self.places, self.opened = alteration, places, opened
        self._matched = 0
        self._earlier: deque[tuple[str, Tensor]] = deque(maxlen=_REMEMBERED)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name(func)
        if name in ATTENTION:
            with self:  # A mode is off inside its own handler.
                return ATTENTION[name](*args, **(kwargs or {}))
        if self.opened and name in FORMULAS:
            self.places.append(f"{name} of {self.places[-1]}" if self.places[1:] else name)
            try:
                with self:
                    result = FORMULAS[name](*args, **(kwargs or {}))
            finally:
                self.places.pop()
            if result is not None:
                return result
        if name in ("get", "size", "dim"):
            return func(*args, **(kwargs or {}))
        return self.handle(Op(name, func, args, kwargs or {}, self.places[-1]))

    def handle(self, op: Op) -> Any:
        result = self._result(replace(op, earlier=tuple(self._earlier)))
        if op.computes and isinstance(result, Tensor) and result.is_floating_point():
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

    def boundary(self, name: str) -> Callable[[str, Tensor], Tensor]:
        def cross(key: str, tensor: Tensor) -> Tensor:
            discrete = not tensor.is_floating_point()
            if discrete and (name != INPUT or tensor.is_complex()):
                return tensor
            op = Op(DISCRETE_INPUT if discrete else name, _same, (tensor,), {}, key)
            crossed: Tensor = self.handle(op)
            return crossed

        return cross


def _same(tensor: Tensor) -> Tensor:
    return tensor


def run_altered(
    invocation: Invocation, alteration: Alteration, places: list[str], *, opened: bool
) -> Any:
    if alteration.instead:
        return alteration.instead(invocation)
    mode = _Altering(alteration, places, opened)
    invocation = invocation.with_inputs(mode.boundary(INPUT))
    with checking_indices(), mode:
        result = invocation.run()
    return with_outputs(result, mode.boundary(OUTPUT))


@contextmanager
def altered(
    modules: Mapping[str, nn.Module],
    scope: Collection[ModuleCall],
    alteration: Alteration,
    *,
    opened: bool = False,
) -> Iterator[None]:
    """Apply `alteration` during the calls in `scope`. `modules` are those that name a place.
    With `opened`, norms and activations run step by step."""
    places: list[str] = []

    def around(invocation: Invocation) -> Any:
        if not places and invocation.call not in scope:
            return invocation.run()
        places.append(invocation.call.name)
        try:
            if len(places) > 1:
                return invocation.run()
            return run_altered(invocation, alteration, places, opened=opened)
        finally:
            places.pop()

    with intercepted(modules, around):
        yield
