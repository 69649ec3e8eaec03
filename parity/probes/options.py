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
from parity.probes.sizes.parameters import example_with, shrunk
from parity.report.schema import Gap
from parity.runners.request import Request
from parity.runners.runner import Runner
from parity.runners.spread import is_unchanged
from parity.runners.torch.copying import Function
from parity.runners.torch.internals import before_compiling
from parity.runners.torch.signatures import parameters_of, reads_parameter, words_in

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


def _other_values(parameter: inspect.Parameter, default: Any, words: list[str]) -> list[Any]:
    annotation = str(parameter.annotation)
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, float) and math.isfinite(default):
        # An epsilon shows only if it is far larger.
        return [0.1 if default <= 0 else 0.01 if default < 1e-3 else default * 0.75]
    if isinstance(default, int):
        return [2 if default <= 1 else default // 2]
    if isinstance(default, str):
        listed = [each for each in typing.get_args(parameter.annotation) if isinstance(each, str)]
        known = listed or (_REDUCTIONS if default in _REDUCTIONS else words)
        return [each for each in known if each != default]
    if default is None and "Tensor" not in annotation:
        return [0.5] if "float" in annotation else [2] if "int" in annotation else []
    return []


def _own_signature(side: Runner) -> list[str] | None:
    """Its parameters; None if the function that takes them is the reference's own."""
    module, plain = (before_compiling(each) for each in (side.instance().module, side.plain))
    shared = inspect.getattr_static(module, "forward") is inspect.getattr_static(plain, "forward")
    return None if shared and not isinstance(module, Function) else list(parameters_of(module))


def _is_comparable(pair: Pair, name: str, value: Any) -> bool:
    """A switch that only the candidate reads, such as `inplace` or `fast_math`, may allow it to
    differ. So may a dropout's rate."""
    with suppress(SideError):
        found = pair.reference.run(Request(example=pair.example.with_arguments({name: value})))
        before = pair.original.reference.result(False).outputs
        same = found.outputs.keys() == before.keys()
        same = same and is_unchanged(pair.reference, pair.example, before, found.outputs)
        is_read = not same or type(value) is int
        is_read |= type(value) is bool and reads_parameter(pair.reference.plain, name)
        return is_read and not found.drew_random
    return False


def options(pair: Pair) -> Iterator[Change | Gap]:
    reachable = pair.candidate.abilities.parts and pair.reference.abilities.modules
    own = pair.candidate.call(_own_signature) if reachable and not pair.known_model else None
    given, plain, found = pair.example.named(), pair.reference.plain, False
    for name, parameter in parameters_of(plain).items() if own is not None else ():
        value = given.get(name, parameter.default)
        is_default = (
            type(value) is type(parameter.default)
            and not isinstance(value, Tensor)
            and value == parameter.default
        )
        is_shared = is_default and value is not parameter.empty and name in (own or ())
        # An integer that was given may be a size, and so tied to the tensors.
        if name not in pair.vary and (
            is_shared or (name in given and type(value) in (float, bool, str))
        ):
            found, values = True, _other_values(parameter, value, words_in(plain))
            yield from (_change(pair, {name: v}) for v in values if _is_comparable(pair, name, v))
            if value is None and not values:
                yield Gap(
                    what=f"the argument {name}", why="it was never given; list a value in vary"
                )
    if not found:
        raise NotApplicable("the two sides share no option")
