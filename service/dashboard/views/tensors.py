"""The order of a case's tensors, and its modules as a tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from parity.report.diagnosis import Diagnosis
from parity.report.schema import CaseReport
from parity.report.tensors import TensorRow

from ..wording import severity
from .cases import VERDICTS

Column = Literal["name", "kind", "max_abs", "relative", "error", "limit", "ratio"]
#: A row with its index in the case. Links use the index, because names can repeat.
Numbered = tuple[int, TensorRow]

#: Words from A to Z, and figures from the worst down.
_ORDERS: dict[Column, Callable[[TensorRow], Any]] = {
    "name": lambda row: row.name,
    "kind": lambda row: row.kind,
    "max_abs": lambda row: -severity(row.max_abs),
    "relative": lambda row: -severity(row.relative),
    "error": lambda row: -severity(row.error),
    "limit": lambda row: -severity(row.limit),
    "ratio": lambda row: (VERDICTS.index(row.verdict), -severity(row.ratio)),
}


def ordered(
    rows: Sequence[TensorRow], column: Column = "ratio", reverse: bool = False
) -> list[Numbered]:
    key = _ORDERS[column]
    return sorted(enumerate(rows), key=lambda entry: key(entry[1]), reverse=reverse)


def headline_tensor(case: CaseReport) -> Numbered | None:
    """The one furthest over its limit, or else closest to it: lists of jobs show its figure."""
    return next(iter(ordered(case.tensors)), None)


@dataclass
class Branch:
    label: str
    #: The worst ratio among this module's calls and its descendants'.
    ratio: float | None = None
    #: This module's worst ratio when it is given the reference's inputs.
    own_ratio: float | None = None
    is_culprit: bool = False
    holds_culprit: bool = False
    #: Whether it, or a module below it, is over the limit on the reference's inputs.
    holds_fault: bool = False
    children: dict[str, "Branch"] = field(default_factory=dict)


def module_tree(diagnosis: Diagnosis) -> Branch:
    root = Branch("the whole model")
    for call in diagnosis.modules:
        path = [root]
        for part in call.name.split(".") if call.name else ():
            path.append(path[-1].children.setdefault(part, Branch(part)))
        blamed = call.name == diagnosis.module
        path[-1].is_culprit = blamed
        path[-1].own_ratio = max(path[-1].own_ratio, call.own_ratio, key=severity)
        for branch in path:
            branch.ratio = max(branch.ratio, call.ratio, key=severity)
            branch.holds_culprit |= blamed
            branch.holds_fault |= blamed or severity(call.own_ratio) > 1
    return root
