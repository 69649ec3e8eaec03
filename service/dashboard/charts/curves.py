"""Plots on a linear scale: losses over training, and divergence over positions."""

import math
from collections.abc import Mapping, Sequence

from parity.report.diagnosis import TokenAgreement
from parity.report.measurements import Training

from ..wording import figure
from .plot import Mark, Plot, Tick, few_ticks, spread

_HEIGHT = 150
_DOTTED_UP_TO = 40
# Beyond this, the difference of two values could overflow.
_LARGEST = 1e300


def losses(training: Training) -> Plot:
    series = {
        "reference": [step.reference_loss for step in training.steps],
        "candidate": [step.candidate_loss for step in training.steps],
    }
    places = [str(step.step) for step in training.steps]
    return _curves("Each side's loss at each training step", series, "step", places)


def divergence(tokens: TokenAgreement) -> Plot:
    places = [str(at) for at in range(len(tokens.kl))]
    return _curves("KL divergence along the sequence", {"candidate": tokens.kl}, "at", places)


def _curves(
    label: str, series: Mapping[str, Sequence[float]], unit: str, places: Sequence[str]
) -> Plot:
    ticks = _round_values([v for values in series.values() for v in values if abs(v) < _LARGEST])
    low, high = ticks[0], ticks[-1]
    lines: dict[str, list[Mark]] = {name: [] for name in series}
    marks = []

    def y(value: float) -> float:
        return round(_HEIGHT * (high - value) / (high - low), 1)

    for name, values in series.items():
        for at, value in enumerate(values):
            x, title = spread(at, len(places)), f"{name}, {unit} {places[at]}: {figure(value, 7)}"
            if abs(value) < _LARGEST:
                lines[name].append(Mark(x, y(value), name, title))
            else:
                marks.append(Mark(x, 0, "fail", title))
        if len(places) <= _DOTTED_UP_TO:
            marks += lines[name]
    return Plot(
        label=label,
        height=_HEIGHT,
        y_ticks=[Tick(y(value), f"{value:.5g}") for value in ticks],
        x_ticks=few_ticks(places),
        marks=marks,
        lines=lines,
    )


def _round_values(values: Sequence[float]) -> list[float]:
    """Two to six multiples of 1, 2 or 5 times a power of ten, which enclose `values`."""
    low, high = min(values, default=0.0), max(values, default=1.0)
    span = max(high - low, 1e-3 * max(abs(low), abs(high)), 1e-30) if low or high else 1.0
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next((power * factor for factor in (1, 2, 5) if power * factor >= span / 4), power * 10)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
