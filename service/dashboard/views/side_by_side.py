"""One case of each of two jobs, tensor by tensor and module by module. One may lack it."""

from collections.abc import Mapping
from dataclasses import dataclass

from parity.report.mismatch import tensor_title
from parity.report.schema import CaseReport

from ..wording import severity
from .model_map import own_errors


@dataclass(frozen=True)
class Line:
    name: str
    #: Error divided by limit in each job; None where it was not measured.
    ratios: tuple[float | None, float | None]
    #: For a tensor, its number in each case.
    numbers: tuple[int | None, int | None] = (None, None)

    @property
    def crossed(self) -> bool:
        first, second = (severity(ratio) > 1 for ratio in self.ratios)
        return first != second


def _ordered(lines: list[Line]) -> list[Line]:
    """Those that crossed their limit first, and then the worst."""
    return sorted(lines, key=lambda line: (not line.crossed, -max(map(severity, line.ratios))))


def tensors_beside(first: CaseReport | None, second: CaseReport | None) -> list[Line]:
    def numbered(case: CaseReport | None) -> dict[str, int]:
        rows = enumerate(case.tensors if case else ())
        return {tensor_title(row) + f" at step {row.step}" * bool(row.step): n for n, row in rows}

    def ratio(case: CaseReport | None, number: int | None) -> float | None:
        return None if case is None or number is None else case.tensors[number].ratio

    one, other = numbered(first), numbered(second)
    places = {name: (one.get(name), other.get(name)) for name in one | other}
    return _ordered(
        [Line(name, (ratio(first, a), ratio(second, b)), (a, b)) for name, (a, b) in places.items()]
    )


def modules_beside(first: CaseReport | None, second: CaseReport | None) -> list[Line]:
    def ratios(case: CaseReport | None) -> Mapping[str, float]:
        return {
            f"{each.name}, {stage}": ratio
            for each in (own_errors(case) if case else ())
            for stage, ratio in each.ratios.items()
        }

    one, other = ratios(first), ratios(second)
    return _ordered([Line(name, (one.get(name), other.get(name))) for name in {**one, **other}])
