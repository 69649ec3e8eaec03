"""Scores diagnosis on the detection benchmark's catalogue of faults.

python -m benchmarks.diagnosis [--quick] [--only TEXT] [--dtype D] [--seed N] [--verbose]
"""

import argparse
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.detection.cases import CONDITIONS, judge
from benchmarks.detection.catalogue import CATALOGUE
from benchmarks.detection.entries import DTYPES, Cause, Entry
from parity.report.diagnosis import Diagnosis

MODULE_TARGET, CAUSE_TARGET, TIME_TARGET = 0.95, 0.90, 5.0
# For each planted cause, the kind that a diagnosis must give, and what its text must say.
_EXPECTED = {
    Cause.EPSILON: ("epsilon", ""),
    Cause.GELU: ("activation", "GELU"),
    Cause.SCORE_SCALE: ("score-scale", ""),
    Cause.PADDING_IGNORED: ("padding-ignored", ""),
    Cause.CAUSAL_ABSENT: ("causal-mask", "absent"),
    Cause.CAUSAL_SHIFTED: ("causal-mask", "shifted"),
    Cause.CAUSAL_ANCHOR: ("causal-mask", "anchored"),
    Cause.FINITE_MASK: ("mask-value", "a finite"),
    Cause.SWAPPED_WEIGHTS: ("weights", "swapped"),
    Cause.TRANSPOSED_WEIGHTS: ("weights", "transposed"),
    Cause.DROPPED_BIAS: ("dropped-bias", ""),
    Cause.DETACHED_GRADIENT: ("gradient", "detached"),
    Cause.SCALED_GRADIENT: ("gradient", "scaled"),
    Cause.NARROW_INTERMEDIATE: ("narrow-dtype", ""),
}


@dataclass(frozen=True)
class Result:
    entry: Entry
    dtype: str
    diagnosis: Diagnosis
    check_seconds: float

    @property
    def module(self) -> bool | None:
        """None if the fault is not planted in one module."""
        if self.entry.module is None:
            return None
        return self.diagnosis.module == self.entry.module

    @property
    def cause(self) -> bool | None:
        if self.entry.cause is None:
            return None
        kind, words = _EXPECTED[self.entry.cause]
        return self.diagnosis.cause_kind == kind and words in (self.diagnosis.cause or "")

    @property
    def wrong_cause(self) -> bool:
        """Another cause than the planted one, or one of the listed kinds where none was planted."""
        if self.diagnosis.cause is None or self.cause:
            return False
        listed = {kind for kind, _ in _EXPECTED.values()}
        return self.entry.cause is not None or self.diagnosis.cause_kind in listed

    @property
    def threshold(self) -> bool | None:
        if self.entry.threshold is None or self.entry.family.unknown:
            return None
        smallest = self.diagnosis.smallest
        return smallest is not None and smallest.sizes.get("length") == self.entry.threshold

    @property
    def missed(self) -> bool:
        return self.wrong_cause or False in (self.module, self.cause, self.threshold)

    def __str__(self) -> str:
        found, entry = self.diagnosis, self.entry
        return (
            f"{'MISS' if self.missed else 'ok  '} {entry.name} {self.dtype} "
            f"({found.seconds:.2f} s, check {self.check_seconds:.2f} s)\n"
            f"     planted: {entry.module}, {entry.cause}, {entry.threshold}\n"
            f"     found:   {found.module!r} ({found.stage}) | {found.cause} | {found.pattern} | "
            f"{found.smallest and found.smallest.trigger} | {' '.join(found.notes)}"
        )


def run(
    entries: Sequence[Entry], dtypes: Sequence[str], seed: int, condition: str
) -> Iterator[Result]:
    """A fault that the check misses has no diagnosis; the detection benchmark counts those."""
    for entry in entries:
        for dtype in (dtype for dtype in dtypes if dtype in entry.dtypes):
            case = judge(entry, dtype, seed, condition, diagnose=True).cases[0]
            if case.diagnosis:
                yield Result(entry, dtype, case.diagnosis, case.seconds - case.diagnosis.seconds)


def _score(results: Sequence[Result], of: Callable[[Result], bool | None]) -> tuple[int, int]:
    scored = [of(result) for result in results if of(result) is not None]
    return sum(map(bool, scored)), len(scored)


def _slowdown(results: Sequence[Result]) -> float:
    return statistics.median(r.diagnosis.seconds / r.check_seconds for r in results)


def table(results: Sequence[Result]) -> Iterator[str]:
    yield "| Cases | Right module | Right cause | Wrong cause | Exact threshold | Time / check's |"
    yield "|---|---|---|---|---|---|"
    groups = {dtype: [r for r in results if r.dtype == dtype] for dtype in DTYPES}
    groups["fairseq-mha and convnet"] = [r for r in results if r.entry.family.held_out]
    for label, group in {**groups, "all": list(results)}.items():
        if group:
            module, cause, threshold = (
                "{} / {}".format(*_score(group, of))
                for of in (lambda r: r.module, lambda r: r.cause, lambda r: r.threshold)
            )
            wrong = f"{sum(r.wrong_cause for r in group)} / {len(group)}"
            cells = (label, module, cause, wrong, threshold, f"{_slowdown(group):.1f}")
            yield f"| {' | '.join(cells)} |"


def meets_targets(results: Sequence[Result]) -> bool:
    def reaches(group: Sequence[Result], of: Callable[[Result], bool | None], share: float) -> bool:
        right, total = _score(group, of)
        return right >= share * total

    by_dtype = ([r for r in results if r.dtype == dtype] for dtype in DTYPES)
    return (
        all(reaches(group, lambda r: r.module, MODULE_TARGET) for group in by_dtype)
        and reaches(results, lambda r: r.cause, CAUSE_TARGET)
        and reaches(results, lambda r: r.threshold, 1)
        and not any(result.wrong_cause for result in results)
        and _slowdown(results) <= TIME_TARGET
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="every fifth fault, in float32")
    parser.add_argument("--only", default="", help="a pattern for the faults' names")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 were used for tuning")
    parser.add_argument("--condition", choices=CONDITIONS, default=CONDITIONS[0])
    parser.add_argument("--verbose", action="store_true", help="show every case, not only misses")
    options = parser.parse_args()
    faults = [
        e for e in CATALOGUE.values() if e.expected == "fail" and re.search(options.only, e.name)
    ]
    dtypes = options.dtype or (DTYPES[:1] if options.quick else DTYPES)
    results = []
    for result in run(
        faults[:: 5 if options.quick else 1], dtypes, options.seed, options.condition
    ):
        results.append(result)
        if options.verbose or result.missed:
            print(result, flush=True)
    if not results:
        parser.error("no fault matches")
    print("", *table(results), sep="\n")
    return 0 if meets_targets(results) else 1


if __name__ == "__main__":
    sys.exit(main())
