"""Causes that fit any formula: one of the reference's steps, changed in one plain way."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from parity.diagnosis.causes.experiments import Experiments, Hypothesis, Site
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.diagnosis.causes.operations import INPUT, OUTPUT, Alteration, Op

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "rtruediv", "pow", "rpow"}
_BOUNDS = {"clamp", "clamp_min", "clamp_max", "clip", "leaky_relu", "elu", "softplus"}
# By operation, what it is easily mistaken for.
_MISTAKEN: dict[str, dict[str, Callable[..., Any]]] = {
    "add": {"a subtraction": torch.sub},
    "sub": {"an addition": torch.add, "a subtraction the other way round": lambda a, b: b - a},
    "mul": {"a division": torch.div},
    "div": {"a multiplication": torch.mul},
    "truediv": {"a multiplication": torch.mul},
    "sum": {"a mean": torch.mean},
    "mean": {"a sum": torch.sum},
    "sin": {"a cosine": torch.cos},
    "cos": {"a sine": torch.sin},
    "exp": {"a power of 2": torch.exp2},
    "log": {"a logarithm to base 2": torch.log2},
    "sigmoid": {"a tanh": torch.tanh, "SiLU": functional.silu},
    "silu": {"a sigmoid": torch.sigmoid},
    "softplus": {"a ReLU": torch.relu},
    "round": {"a floor": torch.floor, "a truncation": torch.trunc},
    "floor": {"a rounding to nearest": torch.round, "a truncation": torch.trunc},
    "amax": {"a minimum": torch.amin, "a mean": torch.mean},
    "maximum": {"a minimum": torch.minimum},
    "rsqrt": {"a reciprocal": torch.reciprocal},
    "softmax": {"a sigmoid": lambda x, *a, **k: x.sigmoid()},
    "cumsum": {"one that leaves out its last term": lambda x, *a, **k: x.cumsum(*a, **k) - x},
}
# By option, its default.
_OPTIONS: dict[str, Any] = {
    "label_smoothing": 0.0,
    "weight": None,
    "padding_idx": None,
    "count_include_pad": True,
    "align_corners": False,
    "alpha": 1,
    "beta": 1,
    "correction": 1,
    "unbiased": True,
    "dilation": 1,
}
# By function, an option that modules pass by position, and its default.
_POSITIONAL = {f"avg_pool{n}d": (5, "count_include_pad", True) for n in (1, 2, 3)}
_STRICTNESS = {"lt": torch.le, "le": torch.lt, "gt": torch.ge, "ge": torch.gt}
_SIGNS = {"lt": ("<=", "<"), "le": ("<", "<="), "gt": (">=", ">"), "ge": (">", ">=")}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "cumsum", "mean", "sum", "amax", "var", "logsumexp"}
_SQUASHES = (1.0, 6.0, 7.0, 8.0, 10.0, 20.0, 30.0, 50.0)


def _inside(op: Op) -> bool:
    return op.computes and op.name not in (INPUT, OUTPUT)


def _title(experiments: Experiments, site: Site) -> str:
    """Such as "its mul in mlp (number 2 of the reference's 3)"."""
    like = [op for op in experiments.ops if (op.name, op.place) == (site.op.name, site.op.place)]
    number = next(at for at, op in enumerate(like, 1) if op is site.op)
    which = f" (number {number} of the reference's {len(like)})" if like[1:] else ""
    return f"its {site.op.name}{site.where}{which}"


def _each(experiments: Experiments, matches: Callable[[Op], bool]) -> Iterator[tuple[str, Site]]:
    for site in experiments.sites(matches, together=False):
        yield _title(experiments, site), site


def _named(experiments: Experiments, names: Collection[str]) -> Iterator[tuple[str, Site]]:
    """Each site is numbered among the operations of its own name, as `_at` takes it."""
    for name in dict.fromkeys(op.name for op in experiments.ops if op.name in names):
        yield from _each(experiments, partial(_is_named, name))


def _is_named(name: str, op: Op) -> bool:
    return op.name == name


def _at(site: Site, apply: Callable[[Op], Any]) -> Alteration:
    return Alteration(partial(_is_named, site.op.name), apply, site.numbers)


def _with(site: Site, position: int, name: str, value: Any) -> Alteration:
    return _at(site, lambda op: op.with_argument(position, name, value).run())


def option(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _each(experiments, _inside):
        for name, given in site.op.kwargs.items():
            default = _OPTIONS.get(name, given)
            others = [not given] if isinstance(given, bool) else [0] if name == "correction" else []
            for value in [default, *others] if name in _OPTIONS else ():
                if value is not given and (isinstance(given, Tensor) or value != given):

                    def apply(op: Op, name: str = name, value: Any = value) -> Any:
                        return replace(op, kwargs={**op.kwargs, name: value}).run()

                    text = f"{title} runs with {name}={value}"
                    yield Hypothesis(text, Alteration(_inside, apply, site.numbers))
    for title, site in _named(experiments, _POSITIONAL):
        position, name, default = _POSITIONAL[site.op.name]
        value = not site.op.argument(position, name, default)
        yield Hypothesis(f"{title} runs with {name}={value}", _with(site, position, name, value))
    for title, site in _each(experiments, _takes_mean_of_loss):
        text = f"{title} divides by all targets, the ignored ones included"
        yield Hypothesis(text, Alteration(_takes_mean_of_loss, _over_all, site.numbers))
    for title, site in _each(experiments, _has_padding_row):
        alteration = Alteration(_has_padding_row, _no_padding_row, site.numbers)
        yield Hypothesis(f"{title} ignores its padding_idx", alteration)


def _takes_mean_of_loss(op: Op) -> bool:
    return op.name in ("cross_entropy", "nll_loss") and op.kwargs.get("reduction") == "mean"


def _over_all(op: Op) -> Any:
    return replace(op, kwargs={**op.kwargs, "reduction": "none"}).run().mean()


def _has_padding_row(op: Op) -> bool:
    return op.name == "embedding" and op.argument(2, "padding_idx") is not None


def _no_padding_row(op: Op) -> Any:
    return op.with_argument(2, "padding_idx", None).run()


def _numbers(op: Op) -> dict[int | str, float]:
    if op.name not in _ARITHMETIC | _BOUNDS or not op.floats:
        return {}
    given: list[tuple[int | str, Any]] = [*enumerate(op.args), *op.kwargs.items()]
    return {at: value for at, value in given if type(value) in (int, float)}


def _has_number(op: Op) -> bool:
    return bool(_numbers(op))


def _with_number(at: int | str, site: Site, value: float) -> Alteration:
    place = (at, "") if isinstance(at, int) else (len(site.op.args), at)
    return Alteration(_has_number, lambda op: op.with_argument(*place, value).run(), site.numbers)


def constant(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _each(experiments, _has_number):
        for at, given in _numbers(site.op).items():
            make = partial(_with_number, at, site)
            first = given * 1.01 or 0.01
            value = fit(experiments, make, given=given, first=first) if math.isfinite(given) else 0
            if value:
                text = f"{title} has {factor_text(value)}, not {factor_text(given)}"
                yield Hypothesis(text, make(value))


def _operand(position: int, op: Op) -> Tensor:
    """In the result's shape, so that only an operation that keeps it can be left out."""
    kept: Tensor = op.floats[position].clone().expand_as(op.run())
    return kept


def _capped(low: float | None, high: float | None, op: Op) -> Any:
    return op.run().clamp(low, high)


def operation(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _each(experiments, _inside):
        changes: dict[str, Callable[[Op], Any]] = {f"{title} is left out": partial(_operand, 0)}
        if len(site.op.floats) == 2 and site.op.name in _ARITHMETIC:
            changes[f"the first operand of {title} is left out"] = partial(_operand, 1)
            changes[f"the second operand of {title} is left out"] = changes.pop(next(iter(changes)))
        for name, function in _MISTAKEN.get(site.op.name, {}).items():

            def apply(op: Op, function: Callable[..., Any] = function) -> Any:
                return function(*op.args, **{k: v for k, v in op.kwargs.items() if k != "inplace"})

            changes[f"{title} is {name} instead"] = apply
        for text, change in changes.items():
            yield Hypothesis(text, Alteration(_inside, change, site.numbers))
    for site in experiments.sites(lambda op: op.name == INPUT, together=False):
        name = f"its input {site.op.place}".strip()
        inputs: dict[str, Callable[[Op], Any]] = {
            f"{name} is ignored, as if it were 0": lambda op: op.args[0] * 0,
            f"{name} is ignored, as if it were 1": lambda op: op.args[0] * 0 + 1,
        }
        for n in _SQUASHES:  # Where one side alone fits, that claims less.
            inputs[f"{name} is clamped above {n:g}"] = partial(_capped, None, n)
            inputs[f"{name} is clamped below -{n:g}"] = partial(_capped, -n, None)
            inputs[f"{name} is clamped to ±{n:g}"] = partial(_capped, -n, n)
        for text, change in inputs.items():
            yield Hypothesis(text, Alteration(lambda op: op.name == INPUT, change, site.numbers))


def _times(site: Site, value: float) -> Alteration:
    return Alteration(_inside, lambda op: op.run() * value, site.numbers)


def factor(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _each(experiments, _inside):
        if site.op.name not in _ARITHMETIC | {"mean", "sum", "var", "matmul", "linear", "einsum"}:
            continue
        if value := fit(experiments, partial(_times, site), given=1, first=1.01):
            text = f"the result of {title} is scaled by {factor_text(value)}"
            yield Hypothesis(text, _times(site, value))


def off_by_one(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _named(experiments, _STRICTNESS):
        wrong, right = _SIGNS[site.op.name]
        text = f"{title} compares with {wrong}, not {right}"
        yield Hypothesis(text, _at(site, lambda op: _STRICTNESS[op.name](*op.args)))
    for step in (1, -1):
        for title, site in _named(experiments, ("tril", "triu")):
            diagonal = site.op.argument(1, "diagonal", 0) + step
            yield Hypothesis(
                f"{title} has diagonal={diagonal}", _with(site, 1, "diagonal", diagonal)
            )
        for title, site in _named(experiments, ("arange",)):
            text = f"what {title} counts is {'more' if step > 0 else 'less'} by 1"
            yield Hypothesis(text, _at(site, partial(_plus, step)))


def _plus(step: int, op: Op) -> Any:
    return op.run() + step


def _over_everything(op: Op) -> Any:
    return op.with_argument(1, "dim", list(range(op.args[0].ndim))).run()


def axis(experiments: Experiments) -> Iterator[Hypothesis]:
    for title, site in _named(experiments, _ALONG_AN_AXIS):
        given, count = site.op.argument(1, "dim"), site.op.args[0].ndim
        if type(given) is int and count > 1:
            for other in (other for other in range(count) if other != given % count):
                text = f"{title} runs along axis {other}, not {given % count}"
                yield Hypothesis(text, _with(site, 1, "dim", other))
            text = f"{title} is taken over the whole tensor, not along axis {given % count}"
            yield Hypothesis(text, _at(site, _over_everything))


def _given_earlier(position: int, back: int, op: Op) -> Any:
    return op.with_argument(position, "", op.earlier[back][1].to(op.args[position].dtype)).run()


def _saved_earlier(position: int, back: int, op: Op) -> Tensor:
    """The other operand's gradient is computed from the wrong tensor; this one's is right."""
    wrong = op.earlier[back][1].detach().to(op.args[position].dtype)
    mistaken = op.with_argument(position, "", wrong).run()
    right = op.with_floats(lambda t: t if t is op.args[position] else t.detach()).run()
    both: Tensor = right + (mistaken - mistaken.detach())
    return both


def wrong_value(experiments: Experiments) -> Iterator[Hypothesis]:
    """One variable in the place of another: a residual taken after the norm, say."""
    for title, site in _each(experiments, _inside):
        for position, word in enumerate(("first", "second")[: len(site.op.args)]):
            shape = getattr(site.op.args[position], "shape", None)
            for back, (what, tensor) in enumerate(site.op.earlier):
                if tensor.shape != shape:
                    continue
                text = f"{title} gets {what} as its {word} operand"
                apply = partial(_given_earlier, position, back)
                yield Hypothesis(text, Alteration(_inside, apply, site.numbers))
                if experiments.failure.backward and site.op.floats[1:]:
                    text = (
                        f"the gradient of {title} is computed from {what}, not its {word} operand"
                    )
                    apply = partial(_saved_earlier, position, back)
                    yield Hypothesis(text, Alteration(_inside, apply, site.numbers))
