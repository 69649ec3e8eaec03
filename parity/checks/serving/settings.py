"""Looks for a server's wrong settings, by giving the oracle others.

A wrong epsilon moves log-probabilities by less than 16-bit rounding does. But it moves them in a
known direction, which rounding does not follow from one prompt to the next.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from parity.checks.serving.predictions import Predictions
from parity.comparison.pair import Pair
from parity.judge.rule import Rule

_EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
# A setting is the cause if it shrinks the error to this share, as in a torch module's diagnosis.
_LEFT = 0.2
# `Rule.setting_limit` assumes at least this many independent samples.
_FEWEST_PROMPTS = 32


class Epsilon(NamedTuple):
    #: The server's, as fitted; how far from the reference's that may be; and how far it is, as a
    #: share of that.
    fitted: float
    limit: float
    ratio: float
    #: The usual value that the fit points to, if it points to one.
    usual: float | None


def _epsilons(module: nn.Module) -> dict[tuple[nn.Module, str], float]:
    return {
        (part, name): value
        for part in module.modules()
        for name in ("eps", "variance_epsilon")
        if isinstance(value := vars(part).get(name), float) and value > 0
    }


def _scaled_epsilon(factor: float, module: nn.Module) -> None:
    for (part, name), value in _epsilons(module).items():
        setattr(part, name, factor * value)


def _raised_base(power: float, module: Any) -> None:
    for part in (part for part in module.modules() if hasattr(part, "inv_freq")):
        part.inv_freq = part.inv_freq**power


def epsilon_of(pair: Pair) -> float | None:
    return next(iter(_epsilons(pair.reference.plain).values()), None)


def fit_epsilon(predictions: Predictions, own: float) -> Epsilon | None:
    """Each of the `predictions` is of a prompt of its own, so their roundings are unrelated."""
    oracle = predictions.oracle()
    error = predictions.values - oracle
    direction = predictions.oracle(partial(_scaled_epsilon, 2)) - oracle
    slopes = (error * direction).sum(-1) / direction.square().sum(-1)
    if len(slopes := slopes[slopes.isfinite()]) < _FEWEST_PROMPTS:
        return None
    slope, spread = float(slopes.mean()), float(slopes.std()) / math.sqrt(len(slopes))
    fitted = own * (1 + slope)
    # A large epsilon's effect is no longer in proportion to it.
    near = [e for e in _EPSILONS if abs(e - fitted) <= own * 3 * spread + abs(e - own) / 10]
    usual = near[0] if len(near) == 1 else None
    limit = Rule.setting_limit(spread)
    return Epsilon(fitted, own * limit, abs(slope) / limit, usual)


def explain(pair: Pair, predictions: Predictions) -> tuple[str, str] | None:
    """The kind and the text of a usual setting under which the oracle agrees with the server."""
    config: Any = pair.reference.plain.config
    rotary = getattr(config, "rope_parameters", None) or vars(config)
    guesses = {}
    if isinstance(base := rotary.get("rope_theta"), int | float):
        for other in _BASES:
            text = f"its rotary base is {other:,.0f}, not {base:,.0f}"
            guesses["rotary-base", text] = partial(_raised_base, math.log(other) / math.log(base))
    for other in _EPSILONS if (own := epsilon_of(pair)) else ():
        if own and other > own:  # A smaller one hides in rounding, which `fit_epsilon` is for.
            guesses["epsilon", epsilon_cause(other, own)] = partial(_scaled_epsilon, other / own)

    def gap(*change: Any) -> float:
        return float(torch.linalg.vector_norm(predictions.values - predictions.oracle(*change)))

    most = _LEFT * gap()
    return next((cause for cause, change in guesses.items() if gap(change) <= most), None)


def epsilon_cause(found: float, own: float) -> str:
    return f"its norms' epsilon is {found:g}, not {own:g}"
