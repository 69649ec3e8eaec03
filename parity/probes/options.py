"""Probes of options: the values listed in `vary`, and others than the two sides' defaults."""

import inspect
import math
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError, SpecError, shown, unknown_name
from parity.judge.statistics import identical
from parity.probes.sizes.parameters import example_with, shrunk
from parity.report.schema import Gap
from parity.runners.request import Request
from parity.runners.runner import Runner
from parity.runners.torch.copying import Function
from parity.runners.torch.internals import before_compiling
from parity.runners.torch.signatures import parameters_of

# With more combinations than this, each listed value is tried beside the others' defaults only.
_MOST_COMBINATIONS = 32
# The names of torch's losses' reductions.
_REDUCTIONS = ("mean", "sum", "none")


def check_vary(pair: Pair) -> None:
    own = parameters_of(pair.reference.plain)
    known = [*(pair.inputs.defaults if pair.inputs else ()), *own, *pair.example.arguments()]
    takes_any = not own or any(each.kind == each.VAR_KEYWORD for each in own.values())
    for name in pair.vary:
        if name not in known and not takes_any:
            raise SpecError.at("vary", unknown_name("parameter or keyword", name, known))


def _change(pair: Pair, values: Mapping[str, Any]) -> Change:
    sizes = {n: v for n, v in values.items() if pair.inputs and n in pair.inputs.defaults}

    def edit(trial: Trial) -> Trial:
        example = example_with(pair, sizes) if sizes else trial.example
        keywords = {name: value for name, value in values.items() if name not in sizes}
        return replace(trial, example=example.with_arguments(keywords), guarded=bool(sizes))

    label = ", ".join(
        f"{name} of shape {list(value.shape)}"
        if isinstance(value, Tensor)
        else f"{name}={shown(value)}"
        for name, value in values.items()
    )
    refine = partial(shrunk, pair, sizes) if len(sizes) == len(values) else None
    return Change(label=label, trigger=f"with {label}", edit=edit, refine=refine)


def vary(pair: Pair) -> Iterator[Change]:
    if not pair.vary:
        raise NotApplicable("vary lists no values")
    for name, values in pair.vary.items():
        yield from (_change(pair, {name: value}) for value in values)
    if len(pair.vary) > 1 and math.prod(map(len, pair.vary.values())) <= _MOST_COMBINATIONS:
        for each in product(*pair.vary.values()):
            yield _change(pair, dict(zip(pair.vary, each, strict=True)))


def _other_values(parameter: inspect.Parameter) -> list[Any]:
    default, annotation = parameter.default, str(parameter.annotation)
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, float) and math.isfinite(default):
        # An epsilon shows only if it is far larger.
        return [0.1 if default <= 0 else 0.01 if default < 1e-3 else default * 0.75]
    if isinstance(default, int):
        return [2 if default <= 1 else default // 2]
    if isinstance(default, str):
        listed = [each for each in typing.get_args(parameter.annotation) if isinstance(each, str)]
        known = listed or (_REDUCTIONS if default in _REDUCTIONS else ())
        return [each for each in known if each != default]
    if default is None and "Tensor" not in annotation:
        return [0.5] if "float" in annotation else [2] if "int" in annotation else []
    return []


def _own_signature(side: Runner) -> list[str]:
    """Its parameters, unless the function that takes them is the reference's own."""
    module, plain = (before_compiling(each) for each in (side.instance().module, side.plain))
    shared = inspect.getattr_static(module, "forward") is inspect.getattr_static(plain, "forward")
    return [] if shared and not isinstance(module, Function) else list(parameters_of(module))


def _matters(pair: Pair, change: Change) -> bool:
    """An option such as `inplace` or a dropout's rate is no other result to compare."""
    with suppress(SideError):
        found = pair.reference.run(
            Request(example=change.edit(Trial(example=pair.example)).example)
        )
        before = pair.original.reference.result(False)
        same = found.outputs.keys() == before.outputs.keys() and all(
            identical(tensor, before.outputs[name]) for name, tensor in found.outputs.items()
        )
        return not (same or found.drew_random)
    return False


def options(pair: Pair) -> Iterator[Change | Gap]:
    reachable = pair.candidate.abilities.parts and pair.reference.abilities.modules
    own = pair.candidate.call(_own_signature) if reachable and not pair.known_model else []
    given = pair.example.named()
    left = {
        name: each
        for name, each in parameters_of(pair.reference.plain).items()
        if name in own and name not in pair.vary and each.default is not each.empty
        if name not in given
        or (type(given[name]) is type(each.default) and given[name] == each.default)
    }
    if not left:
        raise NotApplicable("no option that both sides take is at its default")
    for name, parameter in left.items():
        changes = [_change(pair, {name: value}) for value in _other_values(parameter)]
        yield from (change for change in changes if _matters(pair, change))
        if parameter.default is None and not changes:
            yield Gap(what=f"the argument {name}", why="it was never given; list a value in vary")
