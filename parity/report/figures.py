"""Numbers and lists as they stand in a sentence."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal


def times(ratio: float) -> str:
    """Error divided by limit, to the two or three digits that matter."""
    if not math.isfinite(ratio):
        return str(ratio)
    if ratio >= 1e5 or 0 < ratio < 0.01:
        return f"{ratio:.0e}"
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}"


def size(count: int) -> str:
    """A number of bytes as text, such as `1.5 MiB`."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def number(value: float, digits: int = 2) -> str:
    """Such as 1,200, 0.0047 or 4.7e-6."""
    rounded = float(f"{value:.{digits}g}") or 0.0  # Never -0.
    if not math.isfinite(rounded):
        return "NaN" if math.isnan(rounded) else str(rounded)
    if 10**digits <= abs(rounded) < 1e6:
        return f"{rounded:,.0f}"
    return f"{rounded:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def percent(share: float, digits: int = 2) -> str:
    text = number(100 * share, digits)
    if 1e-8 <= abs(share) < 1e-6:
        text = f"{Decimal(text):f}"
    return f"{text}%"


def rounded_up(value: float) -> float:
    """To two digits, so that a claim of what would be caught is never too good."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(value)))


def digits_to_tell_apart(first: float, second: float, least: int = 2) -> int:
    return next((n for n in range(least, 17) if f"{first:.{n}g}" != f"{second:.{n}g}"), least)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int | None = None) -> str:
    """Such as `a, b and c`, or with `most`, `a, b and 7 more`."""
    if most is not None and items[most:]:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].rstrip('.')}."


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
