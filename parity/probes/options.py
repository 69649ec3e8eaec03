"""Probes of options: the values listed in `vary`, and others than the two sides' defaults."""

import dis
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
from typing import Any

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
from parity.sides.runner import Runner
from parity.sides.spread import is_unchanged
from parity.sides.torch.copying import Function
from parity.sides.torch.internals import before_compiling
from parity.sides.torch.signatures import parameters_of

# With more combinations than this, each listed value is tried beside the others' defaults only.
_MOST_COMBINATIONS = 32
# The names of torch's losses' reductions.
_REDUCTIONS = ("mean", "sum", "none")
_AXIS, _OPTIONAL = re.compile("dim|axis"), re.compile(r"Optional|\bNone\b")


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


def _code_run(pair: Pair) -> list[CodeType]:
    """The Python functions in a pass of the reference, whatever wraps them."""
    found: dict[CodeType, None] = {}

    def call(module: Any, inputs: Example) -> Any:
        with profiled(lambda frame, *_: found.setdefault(frame.f_code)):
            return call_once(module, inputs)

    pair.reference.run(Request(example=pair.example, call=call))
    return list(found)


def _takers(name: str, code: list[CodeType]) -> list[CodeType]:
    """Those that have a parameter of this name, the outermost first."""
    return [c for c in code if name in c.co_varnames[: c.co_argcount + c.co_kwonlyargcount]]


def _reads(code: CodeType, name: str) -> bool:
    loads = (
        each.argval
        for each in dis.get_instructions(code)
        if "FAST" in each.opname or "DEREF" in each.opname
    )
    return any(name == each or (isinstance(each, tuple) and name in each) for each in loads)


def _other_values(parameter: inspect.Parameter, default: Any, takers: list[CodeType]) -> list[Any]:
    annotation = str(parameter.annotation)
    if isinstance(default, Tensor):
        return [None]
    if type(default) is int and _AXIS.fullmatch(parameter.name):
        return [0 if default else -1]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, float) and math.isfinite(default):
        # An epsilon shows only if it is far larger.
        return [0.1 if default <= 0 else 0.01 if default < 1e-3 else default * 0.75]
    if isinstance(default, int):
        return [2 if default <= 1 else default // 2]
    if isinstance(default, str):
        listed = [each for each in typing.get_args(parameter.annotation) if isinstance(each, str)]
        constants = (leaf for each in takers for _, leaf in tree.leaves(each.co_consts))
        words = list(dict.fromkeys(c for c in constants if isinstance(c, str) and c.isidentifier()))
        known = listed or dict.fromkeys([*words, *(_REDUCTIONS if default in _REDUCTIONS else ())])
        return [each for each in known if each != default]
    if default is None and "Tensor" not in annotation:
        return [0.1] if "float" in annotation else [2] if "int" in annotation else []
    return []


def _own_signature(side: Runner) -> list[str] | None:
    """Its parameters; None if the function that takes them is the reference's own."""
    module, plain = (before_compiling(each) for each in (side.instance().module, side.plain))
    shared = inspect.getattr_static(module, "forward") is inspect.getattr_static(plain, "forward")
    return None if shared and not isinstance(module, Function) else list(parameters_of(module))


def _is_comparable(pair: Pair, name: str, value: Any, is_read: bool) -> bool:
    """A switch that only the candidate reads, such as `inplace` or `fast_math`, may allow it to
    differ. So may a dropout's rate."""
    with suppress(SideError):
        found = pair.reference.run(Request(example=pair.example.with_arguments({name: value})))
        before = pair.original.reference.result(False).outputs
        same = found.outputs.keys() == before.keys()
        same = same and is_unchanged(pair.reference, pair.example, before, found.outputs)
        matters = not same or type(value) is int or (type(value) is bool and is_read)
        return matters and not found.drew_random
    return False


def _is_option(parameter: inspect.Parameter, given: Mapping[str, Any], shared: bool) -> bool:
    """`shared` says that the candidate has a parameter of that name too."""
    value, default = given.get(parameter.name, parameter.default), parameter.default
    if isinstance(value, Tensor):
        return shared and (default is None or bool(_OPTIONAL.search(str(parameter.annotation))))
    if (
        type(value) is type(default)
        and value is not parameter.empty
        and value == default
        and shared
    ):
        return True
    # Any other integer that was given may be a size, and so tied to the tensors.
    is_axis = type(value) is int and _AXIS.fullmatch(parameter.name) is not None
    return parameter.name in given and (is_axis or type(value) in (float, bool, str))


def options(pair: Pair) -> Iterator[Change | Gap]:
    reachable = pair.candidate.abilities.parts and pair.reference.abilities.modules
    own = pair.candidate.call(_own_signature) if reachable and not pair.known_model else None
    given, tried = pair.example.named(), {}
    for name, parameter in parameters_of(pair.reference.plain).items() if own is not None else ():
        if name not in pair.vary and _is_option(parameter, given, name in (own or ())):
            tried[name] = parameter
    if not tried:
        raise NotApplicable("the two sides share no option")
    code = _code_run(pair)
    for name, parameter in tried.items():
        value, takers = given.get(name, parameter.default), _takers(name, code)
        values = _other_values(parameter, value, takers)
        for each in values:
            if _is_comparable(pair, name, each, any(_reads(c, name) for c in takers[:1])):
                yield _change(pair, {name: each})
        if value is None and not values:
            yield Gap(what=f"the argument {name}", why="it was never given; list a value in vary")
