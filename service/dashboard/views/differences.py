"""What differs between two sides, two environments or two specs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from parity.report.schema import CaseReport, SideReport

from ...jobs.history.changes import paired
from ..wording import setting

Row = tuple[str, str | None, str | None]
# More rows, or the equal settings of more specs, would not be read.
_MOST_ROWS, _MOST_EQUAL = 200, 10


@dataclass(frozen=True)
class Differences:
    #: A dotted key with its two values, of which one may be absent.
    rows: list[Row]
    equal: dict[str, str]
    #: Whether it stopped for lack of room.
    is_cut: bool = False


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


def between_specs(first: Any, second: Any) -> Differences:
    """Specs in a list, and candidates in a spec, are paired by what they are, not by position."""
    rows: list[Row] = []
    equal: dict[str, str] = {}

    def compare(old: Any, new: Any, prefix: str) -> None:
        pairs = paired(_items(old), _items(new), _contents, _title, _subject)
        if len(_items(old)) == len(_items(new)) == 1:
            pairs = [(_items(old)[0], _items(new)[0])]
        for number, (left, right) in enumerate(pairs, 1):
            if len(rows) >= _MOST_ROWS:
                return
            if left is None or right is None:
                shown = [None if each is None else _title(each) for each in (left, right)]
                rows.append((prefix.rstrip(".") or "spec", shown[0], shown[1]))
            elif left != right or len(pairs) <= _MOST_EQUAL:
                own = f"{prefix.rstrip('.') or 'spec'} {number} ({_title(right)}): "
                own = own if pairs[1:] else prefix
                found = differences(*({**each, "candidate": None} for each in (left, right)))
                rows.extend((own + key, a, b) for key, a, b in found.rows)
                equal.update((own + key, value) for key, value in found.equal.items())
                if "candidate" in {*left, *right}:
                    compare(
                        left.get("candidate", {}), right.get("candidate", {}), f"{own}candidate."
                    )

    compare(first, second, "")
    return Differences(rows, equal, is_cut=len(rows) >= _MOST_ROWS)


def _items(data: Any) -> list[Mapping[str, Any]]:
    listed = data if isinstance(data, list) else [data]
    return [each if isinstance(each, Mapping) else {"name": each} for each in listed]


def _contents(item: Mapping[str, Any]) -> str:
    return json.dumps(item, sort_keys=True)


def _title(item: Mapping[str, Any]) -> str:
    """Of a spec, or of a side."""
    if name := item.get("name") or item.get("python") or item.get("kernelbench"):
        return setting(name)
    if "model" not in item:
        return "default"
    sides = ", ".join(map(_title, _items(item.get("candidate", {}))))
    return f"{setting(item['model'])}, {sides}, {item.get('dtype', 'float32')}"


def _subject(item: Mapping[str, Any]) -> str:
    return setting(item.get("name") or item.get("model") or item.get("python"))


def between_sides(case: CaseReport) -> Differences:
    def described(side: SideReport) -> dict[str, Any]:
        basics = {"implementation": side.name, "dtype": side.dtype, "device": side.device}
        elsewhere = {"environment": side.environment.model_dump()} if side.environment else {}
        return basics | side.settings | elsewhere

    return differences(described(case.reference), described(case.candidate))
