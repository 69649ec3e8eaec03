"""Causes that fit any formula: one of the reference's steps, changed in one plain way."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn import functional

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.sides.torch.alterations import BOUNDARIES, INPUT, Op, named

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
# By comparison: the one that it is mistaken for, that one's sign, and its own.
_STRICTNESS = {
    "lt": (torch.le, "<=", "<"),
    "le": (torch.lt, "<", "<="),
    "gt": (torch.ge, ">=", ">"),
    "ge": (torch.gt, ">", ">="),
}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "cumsum", "mean", "sum", "amax", "var", "logsumexp"}
_SCALABLE = _ARITHMETIC | {"mean", "sum", "var", "matmul", "linear", "einsum"}
_CLAMPS = (1.0, 6.0, 7.0, 8.0, 10.0, 20.0, 30.0, 50.0)


def _inside(op: Op) -> bool:
    return op.computes and op.name not in BOUNDARIES


def _with(at: int | str, name: str, value: Any, op: Op) -> Any:
    """Run it with one argument changed. `at` is a keyword, or the position of `name`."""
    return op.run(**{at: value}) if isinstance(at, str) else op.with_argument(at, name, value).run()


def option(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_inside, together=False):
        for name, given in site.op.kwargs.items():
            others = [not given] if isinstance(given, bool) else [0] if name == "correction" else []
            for value in [_OPTIONS[name], *others] if name in _OPTIONS else ():
                if value is not given and (torch.is_tensor(given) or value != given):
                    text = f"{site.title} runs with {name}={value}"
                    yield text, site.alter(_with, name, name, value)
    # Modules pass the next options by position.
    for site in experiments.sites(named("avg_pool1d", "avg_pool2d", "avg_pool3d"), together=False):
        value = not site.op.argument(5, name := "count_include_pad", True)
        yield f"{site.title} runs with {name}={value}", site.alter(_with, 5, name, value)
    text = "{title} divides by all targets, the ignored ones included"
    yield from experiments.at_each_site(
        lambda op: (
            op.name in ("cross_entropy", "nll_loss") and op.kwargs.get("reduction") == "mean"
        ),
        {text: lambda op: op.run(reduction="none").mean()},
        together=False,
    )
    yield from experiments.at_each_site(
        lambda op: op.name == "embedding" and op.argument(2, "padding_idx") is not None,
        {"{title} ignores its padding_idx": partial(_with, 2, "padding_idx", None)},
        together=False,
    )


def _numbers(op: Op) -> dict[int | str, float]:
    if op.name not in _ARITHMETIC | _BOUNDS or not op.floats:
        return {}
    given: list[tuple[int | str, Any]] = [*enumerate(op.args), *op.kwargs.items()]
    return {at: value for at, value in given if type(value) in (int, float)}


def constant(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(lambda op: bool(_numbers(op)), together=False):
        for at, given in _numbers(site.op).items():
            make, first = partial(site.alter, _with, at, ""), given * 1.01 or 0.01
            if math.isfinite(given) and (value := fit(experiments, make, given=given, first=first)):
                yield (
                    f"{site.title} has {factor_text(value)}, not {factor_text(given)}",
                    make(value),
                )


def _only_operand(position: int, op: Op) -> Any:
    """In the result's shape, so that only an operation that keeps the shape can be left out."""
    return op.floats[position].clone().expand_as(op.run())


def _calling(function: Callable[..., Any], op: Op) -> Any:
    return function(*op.args, **{k: v for k, v in op.kwargs.items() if k != "inplace"})


def _clamped(low: float | None, high: float | None, op: Op) -> Any:
    return op.run().clamp(low, high)


def operation(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_inside, together=False):
        if len(site.op.floats) == 2 and site.op.name in _ARITHMETIC:
            yield f"the first operand of {site.title} is left out", site.alter(_only_operand, 1)
            yield f"the second operand of {site.title} is left out", site.alter(_only_operand, 0)
        else:
            yield f"{site.title} is left out", site.alter(_only_operand, 0)
        for name, function in _MISTAKEN.get(site.op.name, {}).items():
            yield f"{site.title} is {name} instead", site.alter(_calling, function)
    for site in experiments.sites(named(INPUT), together=False):
        name = f"its input {site.op.place}".strip()
        yield f"{name} is ignored, as if it were 0", site.alter(lambda op: op.args[0] * 0)
        yield f"{name} is ignored, as if it were 1", site.alter(lambda op: op.args[0] * 0 + 1)
        # A clamp that no value reaches needs no run, unless an accepted file names it.
        for n in (n for n in _CLAMPS if experiments.wanted or (site.op.args[0].abs() >= n).any()):
            # Where one side alone fits, that claims less.
            yield f"{name} is clamped above {n:g}", site.alter(_clamped, None, n)
            yield f"{name} is clamped below -{n:g}", site.alter(_clamped, -n, None)
            yield f"{name} is clamped to ±{n:g}", site.alter(_clamped, -n, n)


def factor(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_inside, together=False):
        make = partial(site.alter, lambda value, op: op.run() * value)
        if site.op.name in _SCALABLE and (value := fit(experiments, make, given=1, first=1.01)):
            yield f"the result of {site.title} is scaled by {factor_text(value)}", make(value)


def off_by_one(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(named(*_STRICTNESS), together=False):
        other, wrong, right = _STRICTNESS[site.op.name]
        yield f"{site.title} compares with {wrong}, not {right}", site.alter(_calling, other)
    for step in (1, -1):
        for site in experiments.sites(named("tril", "triu"), together=False):
            moved = site.op.argument(1, "diagonal", 0) + step
            yield f"{site.title} has diagonal={moved}", site.alter(_with, 1, "diagonal", moved)
        for site in experiments.sites(named("arange"), together=False):
            text = f"what {site.title} counts is {'more' if step > 0 else 'less'} by 1"
            yield text, site.alter(lambda step, op: op.run() + step, step)


def axis(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(named(*_ALONG_AN_AXIS), together=False):
        given, count = site.op.argument(1, "dim"), site.op.args[0].ndim
        if type(given) is int and count > 1:
            for other in (other for other in range(count) if other != given % count):
                text = f"{site.title} runs along axis {other}, not {given % count}"
                yield text, site.alter(_with, 1, "dim", other)
            text = f"{site.title} is taken over the whole tensor, not along axis {given % count}"
            yield text, site.alter(_with, 1, "dim", list(range(count)))


def _given_earlier(position: int, back: int, op: Op) -> Any:
    return _with(position, "", op.earlier[back][1].to(op.args[position].dtype), op)


def _saved_earlier(position: int, back: int, op: Op) -> Any:
    """The other operand's gradient is computed from the wrong tensor; this one's is right."""
    mistaken = _with(position, "", op.earlier[back][1].detach().to(op.args[position].dtype), op)
    right = op.with_floats(lambda t: t if t is op.args[position] else t.detach()).run()
    return right + (mistaken - mistaken.detach())


def wrong_value(experiments: Experiments) -> Hypotheses:
    """One variable in the place of another: a residual taken after the norm, say."""
    # In steps, there are more earlier results to be mistaken for an operand.
    for site in experiments.sites(_inside, together=False, again=True):
        operands, earlier = enumerate(site.op.args[:2]), enumerate(site.op.earlier)
        for (position, operand), (back, (what, tensor)) in product(operands, earlier):
            if tensor is operand or tensor.shape != getattr(operand, "shape", None):
                continue
            which = f"its {('first', 'second')[position]} operand"
            yield f"{site.title} gets {what} as {which}", site.alter(_given_earlier, position, back)
            if experiments.failure.backward and site.op.floats[1:]:
                text = f"the gradient of {site.title} is computed from {what}, not {which}"
                yield text, site.alter(_saved_earlier, position, back)
