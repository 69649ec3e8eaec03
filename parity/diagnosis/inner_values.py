"""Names a module for a candidate that has other modules than the reference, or none.

Each value between the reference's modules is looked for among all that the candidate computed,
whatever it is called there. One that is missing may only have been fused away, so it counts only
if nothing that was computed from it is found.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.failure import Failure
from parity.judge.rule import LOGIC_LIMIT
from parity.judge.statistics import distance
from parity.runners import tree
from parity.runners.devices import generator
from parity.runners.request import ModuleCall, Request
from parity.runners.torch.calls import MAIN, Invocation, intercepted
from parity.runners.torch.instance import Instance
from parity.runners.torch.internals import without_modes

# Enough elements to tell a tensor from all others.
_SAMPLE = 256
# An unrelated tensor is off by the whole of the value's size, or more.
_RELATED = 0.9
# A value often occurs a few times over, reshaped or cast.
_NEAREST = 6


@dataclass
class _Value:
    """What goes into or comes out of one call of one of the reference's modules."""

    module: str
    #: The module that made it: this one for an output, and the one around it for an input.
    maker: str
    is_output: bool
    values: Tensor
    node: Any
    gradient: Tensor | None = None


@dataclass(frozen=True)
class _Match:
    #: The nearest of the candidate's values, if any is related.
    name: str | None = None
    agrees: bool = False
    #: The nearest of those that are related and do not agree.
    others: tuple[str, ...] = ()


def _record(
    instance: Instance, request: Request, given: Mapping[ModuleCall, Tensor] | None = None
) -> dict[tuple[ModuleCall, bool], _Value]:
    """In the order of the pass. The calls in `given` get that as their first input."""
    found: dict[tuple[ModuleCall, bool], _Value] = {}
    callers = [""]

    def keep(call: ModuleCall, maker: str, is_output: bool, held: object) -> None:
        first = next(iter(tree.tensors(held).values()), None)
        if first is not None and first.grad_fn is not None and first.is_floating_point():
            with without_modes():
                value = _Value(call.name, maker, is_output, first.detach().clone(), first.grad_fn)
            found[call, is_output] = value
            first.register_hook(lambda gradient: setattr(value, "gradient", gradient))

    def around(invocation: Invocation) -> Any:
        call = invocation.call
        if (other := (given or {}).get(call)) is not None:
            invocation = invocation.with_inputs(
                lambda key, t: t * 0 + other.to(t).reshape(t.shape) if key == MAIN else t
            )
        keep(call, callers[-1], False, (invocation.args, invocation.kwargs))
        callers.append(call.name)
        returned = invocation.run()
        keep(call, callers.pop(), True, returned)
        return returned

    with intercepted(dict(instance.module.named_modules()), around):
        instance.run(replace(request, grad=True))
    return found


@dataclass
class _Pool:
    """The candidate's values."""

    failure: Failure
    values: Mapping[str, list[Tensor]]
    _by_size: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        for name, copies in self.values.items():
            if len({each.shape for each in copies}) == 1 and copies[0].is_floating_point():
                self._by_size[copies[0].numel()].append(name)

    def _places(self, exact: Tensor) -> Tensor:
        """The elements that are finite and no padding, in a random order."""
        keep = exact.isfinite()
        for real in self.failure.trial.example.real.values():
            if real.shape[:2] == exact.shape[:2] and real.shape[2:].numel() == 1:
                keep &= real.cpu().reshape(*real.shape[:2], *[1] * (exact.ndim - 2))
        places = keep.flatten().nonzero().flatten()
        return places[torch.randperm(len(places), generator=generator(0, "places"))]

    def find(self, exact: Tensor | None, rounded: Tensor | None) -> _Match:
        if exact is None or rounded is None or exact.shape != rounded.shape:
            return _Match()
        self.failure.clock.check()
        places = self._places(exact := exact.cpu())

        def error(copies: Iterable[Tensor], at: Tensor) -> float:
            gaps = (distance(each.cpu().flatten()[at], exact.flatten()[at]) for each in copies)
            return max(each.rms if each.finite else torch.inf for each in gaps)

        names = self._by_size[exact.numel()] if len(places) else []
        ranked = sorted(names, key=lambda name: error(self.values[name], places[:_SAMPLE]))
        errors = {name: error(self.values[name], places) for name in ranked[:_NEAREST]}
        wanted = exact.flatten()[places]
        size = distance(wanted, torch.zeros_like(wanted))
        limit = self.failure.precision_limit(
            size, distance(rounded.cpu().flatten()[places], wanted)
        ).rms
        limit = LOGIC_LIMIT * size.rms if self.failure.kind == "logic" else limit
        related = [name for name, found in errors.items() if found <= _RELATED * size.rms]
        others = tuple(name for name in related if errors[name] > limit)
        return _Match(next(iter(related), None), len(others) < len(related), others)


def _made_from(nodes: Iterable[Any]) -> set[Any]:
    pending, found = list(nodes), set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return found


def _around(names: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    return ".".join(os.path.commonprefix([name.split(".") for name in names]))  # noqa: RUF071


def locate_by_values(failure: Failure) -> tuple[str, str | None] | None:
    """The module, and the candidate's own name for the first wrong value. None if none is found."""
    request = replace(failure.request(failure.reference), weights=failure.trial.weights)
    watched = failure.pair.candidate.run(replace(request, dtype=failure.dtype, inner_values=True))
    pool = _Pool(failure, watched.inner_values)
    exact = _record(failure.oracle, request)
    rounded = exact if failure.oracle is failure.reference else _record(failure.reference, request)
    keys = [key for key in exact if key in rounded]
    if failure.backward:
        matches = [pool.find(exact[key].gradient, rounded[key].gradient) for key in keys]
        return _in_backward(failure, [exact[key] for key in keys], matches)
    found = {key: pool.find(exact[key].values, rounded[key].values) for key in keys}
    cleared = _made_from(exact[key].node for key in keys if found[key].agrees)
    first = next((key for key in keys if exact[key].node not in cleared), None)
    if first is None:
        return None
    (call, is_output), value, name = first, exact[first], found[first].name
    if is_output and name is None:  # It may have been fused with its neighbours.
        return value.maker.rpartition(".")[0], None
    # The right input was there, but the module may have been given another.
    for other in found.get((call, False), _Match()).others if is_output else ():
        output = _record(failure.oracle, request, {call: pool.values[other][0]})[first].values
        again = pool.find(output, output + (rounded[first].values - value.values))
        if again.agrees and again.name == name != other:
            return exact[call, False].maker, other
    return value.maker, name


def _in_backward(
    failure: Failure, values: list[_Value], matches: list[_Match]
) -> tuple[str, str | None] | None:
    pairs = list(zip(values, matches, strict=True))
    owners = {
        row.name.rpartition(".")[0] for row in failure.failed_rows if row.kind == "param_grad"
    }
    given_right = {value.module for value, match in pairs if value.is_output and match.agrees}
    if wrong := owners & given_right:
        return _around(wrong), None
    # The first wrong gradient of the backward pass was made by whatever read that value.
    for value, match in reversed(pairs):
        if match.name and not match.agrees and value.is_output:
            readers = [each for each in values if each.node is value.node and not each.is_output]
            names = {each.module for each in readers}
            outermost = [each.module for each in readers if each.maker not in names]
            return (_around(outermost) if outermost else value.module.rpartition(".")[0]), None
    return None
