"""The search over the parameters of `args`, where that is a function."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from parity.comparison.padding import with_padding_of
from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Refused, Trial
from parity.core.errors import SideError
from parity.probes.sizes.cost import Measured, calls_as_given, is_affordable, python_calls
from parity.probes.sizes.free_axes import STEPS, odd_multiple
from parity.probes.sizes.rules import LONG, MORE, PAST_A_BLOCK, rule_for
from parity.sides.example import Example
from parity.sides.torch.observers.usage import watch

_Fails = Callable[[Change], bool]


def example_with(pair: Pair, values: Mapping[str, Any], draw: int = 0) -> Example:
    assert pair.inputs is not None
    example = pair.inputs.example(values, pair.reference.plain, pair.example, draw)
    return (
        with_padding_of(example, pair.example, pair.reference)
        if example.tensors().keys() == pair.example.tensors().keys()
        else example
    )


def with_parameters(
    pair: Pair, values: Mapping[str, Any], affordable: Callable[[int], bool] | None = None
) -> Change:
    assert pair.inputs is not None
    return Change(
        label=", ".join(f"{name}={value!r}" for name, value in values.items()),
        trigger=f"with {pair.inputs.spelt(values)}",
        edit=lambda trial: replace(trial, example=example_with(pair, values), guarded=True),
        refine=partial(shrunk, pair, values, affordable=affordable),
    )


def _sizes(pair: Pair) -> dict[str, int]:
    """The parameters that are left to the search. A number below 1 is a switch, and no size."""
    defaults = pair.inputs.defaults if pair.inputs else {}
    return {n: v for n, v in defaults.items() if type(v) is int and v > 0 and n not in pair.vary}


def shrunk(
    pair: Pair,
    values: Mapping[str, Any],
    fails: _Fails,
    affordable: Callable[[int], bool] | None = None,
) -> str:
    """The smallest call that still fails, after the rule for the size that made it fail, if any."""
    assert pair.inputs is not None
    sizes, rule = _sizes(pair), None

    def fails_with(changes: Mapping[str, Any]) -> bool:
        with suppress(NotApplicable):
            return fails(with_parameters(pair, changes))
        return False

    if affordable:
        ((name, failing),) = values.items()

        def fails_at(size: int) -> bool:
            if not affordable(size):
                raise NotApplicable("it costs too much")
            return fails(with_parameters(pair, {name: size}))

        rule = (text := rule_for(fails_at, failing=failing, given=sizes[name])) and f"{name} {text}"
    least = dict(values)
    for name in sorted(sizes, key=lambda each: each not in values):
        low, high = 0, least.get(name, sizes[name])
        # From below, since many faults come and go with the size.
        for size in sorted(
            {1, *(2**n + step for n in range(high.bit_length()) for step in (0, 1))}
        ):
            if size < high:
                low, high = (low, size) if fails_with(least | {name: size}) else (size, high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails_with(least | {name: middle}) else (middle, high)
        least[name] = high
    call = pair.inputs.spelt(least)
    return f"only when {rule}, as in {call}" if rule else f"with {call}"


def _changes_of(pair: Pair, name: str, default: int) -> Iterator[Change | Refused]:
    """An odd size or, after each refusal, an odd multiple of the next power of two."""
    tried, refusals = None, []
    for step in (step for step in STEPS if default % step == 0):
        size = (
            2 * default
            if step == default > 1
            else odd_multiple(step, max(default * 3 // 4, 3), default)
        )
        try:
            example = example_with(pair, {name: size})
            usage = watch(pair.reference, example, grad=pair.plan.grad)
            tried = Measured(size, usage, 0 if pair.costly else python_calls(pair, example))
            break
        except (NotApplicable, SideError) as error:
            if isinstance(error, SideError) and error.side == "candidate":
                refusals.append(Refused(f"{name}={size}", error))
    yield from refusals[:1]
    if tried is None:
        return
    effort, given = (
        pair.plan.effort_of("parameters"),
        Measured(default, pair.usage, pair.once(calls_as_given)),
    )
    affordable = partial(is_affordable, given, tried, effort=effort)

    def fitted(sizes: tuple[int, ...]) -> list[int]:
        every = (math.ceil(size / step) * step for size in sizes)
        return [size for size in every if size > default and affordable(size)]

    sizes = [tried.size]
    if effort != "quick" and not pair.costly:
        sizes += [step, *fitted(PAST_A_BLOCK)[:1], *fitted(LONG)[:1]]
        sizes += fitted(MORE) if effort == "thorough" else []
    for size in dict.fromkeys(size for size in sizes if size != default):
        yield with_parameters(pair, {name: size}, affordable)


def parameters(pair: Pair) -> Iterator[Trial | Change | Refused]:
    if pair.inputs is None:
        raise NotApplicable("args is not a function")
    call = pair.inputs.spelt({})
    yield Trial(
        example=example_with(pair, {}, draw=1),
        label="another draw",
        trigger=f"with {call} under the seed {pair.seed + 1}",
    )
    for name, default in pair.inputs.defaults.items():
        if isinstance(default, bool) and name not in pair.vary:
            yield with_parameters(pair, {name: not default})
    for name, default in _sizes(pair).items() if pair.candidate.contract.shapes != "fixed" else ():
        yield from _changes_of(pair, name, default)
