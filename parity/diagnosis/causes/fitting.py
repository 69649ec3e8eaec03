"""Finds the value of a cause's one parameter, such as an epsilon."""

import math
from collections.abc import Callable

from parity.diagnosis.causes.experiments import Experiments
from parity.sides.torch.alterations import Alteration

_STEPS = 12
# A step that is expected to leave more than this of the gap is not worth taking.
_HOPELESS = 0.9
# Relative errors below this are float64's own.
_EXACT = 1e-13


def fit(
    experiments: Experiments,
    make: Callable[[float], Alteration],
    *,
    given: float,
    first: float,
    lowest: float = -math.inf,
) -> float | None:
    """The simplest value that closes the gap, if there is one.

    The secant method on the vector of differences, from the reference's value, `given`, and a
    `first` try. The effect of most parameters is nearly linear, so one run refutes a wrong cause
    and three or four settle a right one.
    """
    if experiments.known_value is not None:
        return experiments.known_value
    points = [(given, experiments.residual(None)), (first, experiments.residual(make(first)))]
    slope = 0.0
    for _ in range(_STEPS):
        if not all(math.isfinite(residual.norm()) for _, residual in points):
            return None
        (best, left), (other, more) = points = sorted(points, key=lambda p: float(p[1].norm()))[:2]
        change = more - left
        if best == other or not (size := float(change.norm())) > _EXACT:
            break
        slope = size / abs(other - best)
        step = -float(left @ change) / size**2
        if left.norm() <= _EXACT or (left + step * change).norm() > _HOPELESS * left.norm():
            break
        value = max(best + step * (other - best), lowest)
        if value in (best, other):
            break
        points = [points[0], (value, experiments.residual(make(value)))]
    best, left = min(points, key=lambda point: float(point[1].norm()))
    if not slope or not left.norm() <= experiments.tolerated:
        return None
    experiments.fitted.append(plainest(best, max(float(left.norm()), _EXACT) / slope))
    return experiments.fitted[-1]


def plainest(value: float, within: float) -> float:
    """The number with the fewest digits that is as good as `value`."""
    within = max(within, 2e-7 * abs(value))  # The candidate may hold it in float32.
    options = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 7)))
    return next((option for option in options if abs(option - value) <= within), value)


def factor_text(factor: float) -> str:
    """With its form where that is simpler than its digits: 0.707107 (1/sqrt(2))."""
    if factor > 0 and len(f"{factor:g}") > 5:
        for form, number in (
            ("1/{}", 1 / factor),
            ("sqrt({})", factor**2),
            ("1/sqrt({})", factor**-2),
        ):
            if 2 <= round(number) <= 2**14 and abs(number / round(number) - 1) < 2e-5:
                return f"{factor:g} ({form.format(round(number))})"
        # A count that is off by one.
        count = round(1 / abs(factor - 1)) if factor != 1 else 0
        other = count + (1 if factor > 1 else -1)
        if 2 < count <= 2**12 and abs(other / count - factor) < 2e-6:
            return f"{factor:g} ({other}/{count})"
    return f"{factor:.7g}"
