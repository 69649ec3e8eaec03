"""Chooses the case that represents a job, and groups the cases that fail in the same way."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from parity.report.base import Verdict, worst
from parity.report.schema import CaseReport

from ...store.records import CaseRow
from ..wording import severity

VERDICTS = (Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.PASS)


@dataclass(frozen=True)
class Group:
    """Cases that start to differ at one module, or that cannot run for one reason."""

    verdict: Verdict
    module: str | None
    cases: list[CaseRow]

    @property
    def margin(self) -> float | None:
        return max((case.margin for case in self.cases), key=severity)


def case_row(case: CaseReport) -> CaseRow:
    return CaseRow(
        index=case.index,
        name=case.name,
        verdict=case.verdict,
        summary=case.summary,
        margin=case.coverage.margin,
        module=case.diagnosis.module if case.diagnosis else None,
        parameters=case.parameters,
        seconds=case.seconds,
    )


def headline_case(rows: Sequence[CaseRow]) -> CaseRow | None:
    """The first diagnosed case with the job's verdict. If all pass, the closest to its limit."""
    verdict = worst(row.verdict for row in rows)
    alike = [row for row in rows if row.verdict == verdict]
    if verdict == Verdict.PASS:
        return max(alike, key=lambda row: severity(row.margin))
    return min(alike, key=lambda row: row.module is None, default=None)


def count_verdicts(rows: Sequence[CaseRow]) -> dict[Verdict, int]:
    """Of those that occur, the worst first."""
    counts = Counter(row.verdict for row in rows)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


def worst_first(rows: Sequence[CaseRow]) -> list[CaseRow]:
    return sorted(rows, key=lambda row: (VERDICTS.index(row.verdict), -severity(row.margin)))


def findings(rows: Sequence[CaseRow]) -> list[Group]:
    alike: dict[tuple[Verdict, str | None, str], list[CaseRow]] = defaultdict(list)
    for row in rows:
        if row.verdict != Verdict.PASS:
            # A failure's summary holds its figures, so no two are the same.
            reason = "" if row.verdict == Verdict.FAIL else row.summary
            alike[row.verdict, row.module, reason].append(row)
    groups = [Group(verdict, module, cases) for (verdict, module, _), cases in alike.items()]
    return sorted(
        groups, key=lambda g: (VERDICTS.index(g.verdict), g.module is None, -len(g.cases))
    )
