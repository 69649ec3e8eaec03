"""What differs between two sides, two environments, two specs, or two jobs' cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.report.base import Verdict
from parity.report.schema import CaseReport, SideReport

from ...store.records import CaseRow, by_name
from ..wording import setting

#: How a case can change from one job to another, the most pressing first.
CHANGES = ("new failure", "changed", "known failure", "fixed", "added", "removed", "unchanged")


@dataclass(frozen=True)
class Differences:
    #: A dotted key with its two values, of which one may be absent.
    rows: list[tuple[str, str | None, str | None]]
    equal: dict[str, str]


@dataclass(frozen=True)
class CaseChange:
    kind: str
    before: CaseRow | None
    after: CaseRow | None


def flattened(data: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Every value in `data`, by its dotted key."""
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        data = dict(enumerate(data))
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from flattened(value, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, setting(data)


def differences(first: Any, second: Any) -> Differences:
    left, right = dict(flattened(first)), dict(flattened(second))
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


def case_changes(before: Sequence[CaseRow], after: Sequence[CaseRow]) -> list[CaseChange]:
    old, new = by_name(before), by_name(after)
    if len(before) == len(after) == 1:
        old = dict.fromkeys(new, before[0])
    pairs = ((old.get(key), new.get(key)) for key in new | old)
    changes = [CaseChange(_kind(*pair), *pair) for pair in pairs]
    return sorted(changes, key=lambda change: CHANGES.index(change.kind))


def _kind(before: CaseRow | None, after: CaseRow | None) -> str:
    if after is None:
        return "removed"
    failed = before is not None and before.verdict == Verdict.FAIL
    if after.verdict == Verdict.FAIL:
        known = before and failed and before.module == after.module
        return "known failure" if known else "new failure"
    if before is None:
        return "added"
    if failed and after.verdict == Verdict.PASS:
        return "fixed"
    return "unchanged" if before.verdict == after.verdict else "changed"
