"""Probes of options: the values listed in `vary`, and others than those that were given."""

import inspect
import math
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError, SpecError, shown, unknown_name
from parity.probes.sizes.parameters import example_with, shrunk
from parity.report.schema import Gap
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.instructions import profiled
from parity.sides.request import Request, call_once
from parity.sides.spread import is_unchanged
from parity.sides.torch.observers.branches import Taken, branches_taken
from parity.sides.torch.signatures import own_parameters, parameters_of

# With more combinations than this, each listed value is tried beside the others' defaults only.
_MOST_COMBINATIONS = 32
# The names of torch's losses' reductions.
_REDUCTIONS = ("mean", "sum", "none")
# What a number is given to choose a path, or to switch one off.
_CODES = (0, 1, 2, -1)
_AXIS, _OPTIONAL = re.compile("dim|axis"), re.compile(r"Optional|\bNone\b")
# For a parameter with no annotation and a default of None, what its name suggests.
_COUNT = re.compile(r"(^|_)(size|window|groups?|k)$|^num_")
_FACTOR = re.compile(r"(^|_)(scale|scaling|(soft)?cap|eps|temperature)$")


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
        example = example.with_arguments(keywords)
        data = tuple(name for name in example.data if name in example.tensors())
        return replace(trial, example=replace(example, data=data), guarded=bool(sizes))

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


class Option(NamedTuple):
    """Another value of one parameter, which the reference takes."""

    name: str
    value: Any
    change: Change
    taken: Taken
    #: It changes what the reference does. A switch that only the candidate reads, such as
    #: `fast_math`, may allow it to differ.
    matters: bool


def taken_as_given(pair: Pair) -> Taken:
    backward = pair.original.candidate.backward
    request = Request(example=pair.example, grad=pair.plan.grad, backward=backward)
    return branches_taken(pair.reference, request)


def taken_on(pair: Pair, trial: Trial) -> Taken:
    """Raises `SideError`."""
    request = Request(example=trial.example, weights=trial.weights, grad=pair.plan.grad)
    backward = pair.once(taken_as_given).has_backward
    return branches_taken(pair.reference, replace(request, backward=backward))


def _code_run(pair: Pair) -> list[CodeType]:
    """The Python functions in a pass of the reference, whatever wraps them."""
    found: dict[CodeType, None] = {}

    def call(module: Any, inputs: Example) -> Any:
        with profiled(lambda frame, *_: found.setdefault(frame.f_code)):
            return call_once(module, inputs)

    pair.reference.run(Request(example=pair.example, call=call))
    return list(found)


def _words(pair: Pair, name: str) -> list[str]:
    """The words in the code of each function that has a parameter of this name."""
    takers = (
        code
        for code in pair.once(_code_run)
        if name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    )
    constants = (leaf for code in takers for _, leaf in tree.leaves(code.co_consts))
    return [each for each in constants if isinstance(each, str) and each.isidentifier()]


def _other_values(pair: Pair, parameter: inspect.Parameter, value: Any) -> list[Any]:
    name, annotation = parameter.name, str(parameter.annotation)
    if isinstance(value, Tensor):
        return [None]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int) and _AXIS.fullmatch(name):
        return [0 if value else -1]
    if isinstance(value, int):
        # Any other integer that was given may be a size, and so tied to the tensors.
        return [2 if value <= 1 else value // 2] if value == parameter.default else []
    if isinstance(value, float) and math.isfinite(value):
        # An epsilon shows only if it is far larger.
        return [0.1 if value <= 0 else 0.01 if value < 1e-3 else value * 0.75]
    if isinstance(value, str):
        listed = [each for each in typing.get_args(parameter.annotation) if isinstance(each, str)]
        known = listed or [*_words(pair, name), *(_REDUCTIONS if value in _REDUCTIONS else ())]
        return [each for each in dict.fromkeys(known) if each != value]
    if value is None and "Tensor" not in annotation:
        unstated = parameter.annotation is parameter.empty
        if "float" in annotation or (unstated and _FACTOR.search(name)):
            return [0.1]
        return [2] if "int" in annotation or (unstated and _COUNT.search(name)) else []
    return []


def _codes(value: Any) -> list[Any]:
    """These are tried only if they lead the reference to other code."""
    if type(value) is float:
        return [each for each in (0.0, -1.0) if each != value]
    return [each for each in _CODES if each != value] if type(value) is int else []


def _is_option(parameter: inspect.Parameter, given: Mapping[str, Any], shared: bool) -> bool:
    """`shared` says that the candidate has a parameter of that name too."""
    value, default = given.get(parameter.name, parameter.default), parameter.default
    if isinstance(value, Tensor):
        return shared and (default is None or bool(_OPTIONAL.search(str(parameter.annotation))))
    if parameter.name in given and type(value) in (int, float, bool, str):
        return True
    return shared and value is not parameter.empty and value is default


def _parameters(pair: Pair) -> dict[str, tuple[inspect.Parameter, Any]]:
    """The options that both sides take, with their present values."""
    reachable = pair.candidate.abilities.parts and pair.reference.abilities.modules
    if not reachable or pair.known_model or pair.calls:
        return {}
    given, own = pair.example.named(), pair.candidate.call(own_parameters)
    return {
        name: (parameter, given.get(name, parameter.default))
        for name, parameter in parameters_of(pair.reference.plain).items()
        if own is not None and name not in pair.vary and _is_option(parameter, given, name in own)
    }


def other_options(pair: Pair) -> list[Option]:
    found, sizes = [], {size for t in pair.example.tensors().values() for size in t.shape}
    for name, (parameter, given) in pair.once(_parameters).items():
        before, values = pair.once(taken_as_given), _other_values(pair, parameter, given)
        is_size = type(given) is int and given > 2 and given in sizes
        codes = [] if is_size or _AXIS.fullmatch(name) else _codes(given)
        paths = [before.calls]
        for value in [*values, *(each for each in codes if each not in values)]:
            change = _change(pair, {name: value})
            with suppress(SideError):
                taken = taken_on(pair, change.edit(Trial(example=pair.example)))
                first, second = before.result.outputs, taken.result.outputs
                differs = first.keys() != second.keys() or not is_unchanged(
                    pair.reference, pair.example, first, second
                )
                # A small integer that is no size may choose a constant, or name a padding index.
                is_code = type(given) is int and abs(given) <= 2 and given not in sizes
                chooses = taken.calls not in paths or (
                    is_code and differs and value >= 0 and len(paths) < 3
                )
                if not taken.result.drew_random and (value in values or (chooses and taken.finite)):
                    paths.append(taken.calls)
                    matters = differs or type(value) is int or taken.constants != before.constants
                    found.append(Option(name, value, change, taken, matters))
    return found


def options(pair: Pair) -> Iterator[Change | Gap]:
    if not (parameters := pair.once(_parameters)):
        raise NotApplicable("the two sides share no option")
    yield from (each.change for each in pair.once(other_options) if each.matters)
    for name, (parameter, value) in parameters.items():
        if value is None and not _other_values(pair, parameter, value):
            yield Gap(what=f"the argument {name}", why="it was never given; list a value in vary")
