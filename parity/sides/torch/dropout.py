"""Reads a side's dropout rates; and sets them to 0, to compare the rest of its training path."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.operators import Operation, intercepting

# By function, the position and the name of its rate.
_RATES = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


@contextmanager
def noting_dropout() -> Iterator[list[float]]:
    """Yields a list for the rate of each dropout; NaN for one made by hand from uniform draws."""
    rates: list[float] = []
    uniform: list[Tensor] = []

    def see(operation: Operation) -> Any:
        result, named, name = operation.run(), operation.named, operation.name.rstrip("_")
        if name == "bernoulli":
            rates.append(1 - named["p"] if isinstance(named.get("p"), float) else math.nan)
        elif name == "native_dropout" or named.get("dropout_p"):
            rates.append(named.get("dropout_p") or named["p"])
        elif name in ("rand", "rand_like", "uniform"):
            uniform.append(result)
        elif name in ("gt", "ge", "lt", "le"):
            rates.extend(math.nan for t in uniform if t.data_ptr() == operation.args[0].data_ptr())
        return result

    with intercepting(see):
        yield rates


def dropout_rates(side: Runner, example: Example) -> list[float]:
    with noting_dropout() as rates:
        side.run(Request(example=example))
    return rates


class WithoutDropout(TorchFunctionMode):
    """For rates that are written into the code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _RATES or ("dropout" in name and "native" not in name):
            at, key = _RATES.get(name, (1, "p"))
            if at < len(args) and isinstance(args[at], float):
                args = (*args[:at], 0.0, *args[at + 1 :])
            elif key in kwargs:
                kwargs = {**kwargs, key: 0.0}
        return func(*args, **kwargs)


def zero_rates(model: nn.Module) -> None:
    """For rates that a module hands to its own kernel. Names only suggest them: the caller sees
    whether the model is then free of chance."""
    for module in model.modules():
        numbers = {name: value for name, value in vars(module).items() if type(value) is float}
        is_dropout = "drop" in type(module).__name__.lower()
        for name, rate in numbers.items():
            if (
                0 < rate < 1
                and "keep" not in name
                and ("drop" in name or (is_dropout and name == "p"))
            ):
                derived = (1 - rate, 1 / (1 - rate))
                for other, value in numbers.items():
                    if value != rate and any(math.isclose(value, each) for each in derived):
                        setattr(module, other, 1.0)
                setattr(module, name, 0.0)
