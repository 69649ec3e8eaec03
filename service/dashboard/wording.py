"""Figures and times as people read them. Any figure may be NaN or infinite."""

import json
import math
from datetime import UTC, datetime

from parity.report import figures
from parity.report.schema import SideReport
from parity.report.tensors import Element

ABSENT = "\N{EN DASH}"
#: Stands for the runs without a branch. No branch has a space in its name.
NO_BRANCH = "no branch"
TIMES = "\N{MULTIPLICATION SIGN}"
#: Each status has its own shape, so that none depends on colour alone.
SYMBOLS = {
    "pass": "✓",
    "fail": "✕",
    "error": "!",
    "inconclusive": "?",
    "queued": "○",
    "running": "▸",
    "stalled": "‖",
    "cancelled": "⊘",
}
KINDS = {
    "input_grad": "input gradient",
    "param_grad": "weight gradient",
    "decode_output": "decoded output",
    "weight": "final weight",
}


def severity(ratio: float | None) -> float:
    """A sort key for ratios: NaN is the worst, and None (not measured) is below zero."""
    if ratio is None:
        return -1.0
    return math.inf if math.isnan(ratio) else ratio


def figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return ABSENT
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if value and not 1e-3 <= abs(value) < 10**digits:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{digits}g}"


def scientific(value: float) -> str:
    """Scientific notation, so that a column is easy to scan. Small whole numbers stay plain."""
    count = abs(value) < 1e5 and float(value).is_integer()
    return figure(value, 5) if count or not math.isfinite(value) else f"{value:.1e}"


def times(ratio: float | None) -> str:
    """Error divided by limit."""
    if ratio is None or not math.isfinite(ratio):
        return figure(ratio)
    return figures.times(ratio) + TIMES


def both_values(element: Element) -> tuple[str, str]:
    """The reference's value and the candidate's, with enough digits to tell them apart."""
    first, second = element.reference, element.candidate
    digits = next((n for n in range(4, 17) if figure(first, n) != figure(second, n)), 4) + 1
    return figure(first, digits), figure(second, digits)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    for unit, length_in_seconds in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= length_in_seconds:
            return f"{float(f'{seconds / length_in_seconds:.3g}'):g} {unit}"
    return "0 s"


def age(moment: datetime) -> str:
    seconds = round((datetime.now(UTC) - moment).total_seconds())
    if abs(seconds) < 2:
        return "just now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def setting(value: object) -> str:
    """A value as a spec would have it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def side(report: SideReport) -> str:
    return " ".join(filter(None, (report.dtype, report.device)))
