"""What differs between two sides, two environments or two specs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from parity.report.schema import CaseReport, SideReport

from ..wording import setting


@dataclass(frozen=True)
class Differences:
    #: A dotted key with its two values, of which one may be absent.
    rows: list[tuple[str, str | None, str | None]]
    equal: dict[str, str]


def flattened(data: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Every value in `data`, by its dotted key."""
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        # Only later ones are numbered, so that a list of one is the same as its item.
        yield from flattened(data[0], prefix)
        data = dict(enumerate(data[1:], 1))
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from flattened(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, setting(data)


def differences(first: Any, second: Any) -> Differences:
    left, right = ({k: v for k, v in flattened(each) if v != "null"} for each in (first, second))
    both = [(key, left.get(key), right.get(key)) for key in left | right]
    return Differences(
        rows=[row for row in both if row[1] != row[2]],
        equal={key: value for key, value in left.items() if right.get(key) == value},
    )


def between_sides(case: CaseReport) -> Differences:
    def described(side: SideReport) -> dict[str, Any]:
        basics = {"implementation": side.name, "dtype": side.dtype, "device": side.device}
        elsewhere = {"environment": side.environment.model_dump()} if side.environment else {}
        return basics | side.settings | elsewhere

    return differences(described(case.reference), described(case.candidate))
