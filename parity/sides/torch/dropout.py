"""Sets a module's dropout rates to 0, so that the rest of its training path can be compared."""

import math
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

# By function, the position and the name of its rate.
_RATES = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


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
