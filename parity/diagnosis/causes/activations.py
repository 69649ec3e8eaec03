"""Another activation. Each of them is `x * gate(x)`, so only the gate has to be exchanged."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.sides.torch.alterations import Op

_ROOT, _CUBIC, _QUICK = math.sqrt(2 / math.pi), 0.044715, 1.702
_EXACT, _TANH = "the exact (erf) GELU", "the tanh approximation of GELU"
_SIGMOID = "the sigmoid approximation of GELU"
Gate = Callable[[Tensor], Tensor]
_GATES: dict[str, Gate] = {
    _TANH: lambda x: (1 + torch.tanh(_ROOT * (x + _CUBIC * x**3))) / 2,
    _EXACT: lambda x: (1 + torch.erf(x / math.sqrt(2))) / 2,
    _SIGMOID: lambda x: torch.sigmoid(_QUICK * x),
    "SiLU": torch.sigmoid,
    "ReLU": lambda x: (x > 0).to(x.dtype),
}


def _before_tanh(inner: Tensor) -> Tensor:
    """The x whose tanh GELU takes the tanh of `inner`: the real root of a cubic."""
    p, q = 1 / _CUBIC, inner / (_ROOT * _CUBIC)
    return 2 * math.sqrt(p / 3) * torch.sinh(torch.asinh(1.5 * q / p * math.sqrt(3 / p)) / 3)


def _own(op: Op) -> str | None:
    """The activation that an operation is, or is the nonlinear step of."""
    if op.name == "gelu":
        return _TANH if op.kwargs.get("approximate") == "tanh" else _EXACT
    known = {"silu": "SiLU", "relu": "ReLU", "tanh": _TANH, "erf": _EXACT, "sigmoid": _SIGMOID}
    return known.get(op.name)


def _gated(gate: Gate, stretch: float, op: Op) -> Tensor:
    x: Tensor = op.args[0].clone()
    if op.name == "tanh":
        return 2 * gate(_before_tanh(x)) - 1
    if op.name == "erf":
        return 2 * gate(x * math.sqrt(2)) - 1
    return gate(x / stretch) if op.name == "sigmoid" else x * gate(x)


def other(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(lambda op: _own(op) is not None):
        # A sigmoid may be SiLU's or the approximate GELU's, so the reference's is not named.
        is_sigmoid = site.op.name == "sigmoid"
        readings = {_own(site.op): _QUICK} | ({"SiLU": 1.0} if is_sigmoid else {})
        for (own, stretch), (name, gate) in product(readings.items(), _GATES.items()):
            if name != own:
                text = f"it uses {name}{site.where}{'' if is_sigmoid else f', not {own}'}"
                yield text, site.alter(_gated, gate, stretch)
