"""How far a check reached, in plain words: what it compared, tried, would catch, and left out."""

import re
from collections.abc import Iterable, Iterator

from parity.report.figures import listed, percent, rounded_up
from parity.report.schema import CaseReport, ProbeResult
from parity.report.tensors import is_gradient

_TRIED = {
    "other sizes": ("lengths", "widths", "parameters"),
    "other options": ("vary", "options"),
    "other indices or masks": ("integers", "padding", "variations"),
    "other memory layouts": ("strided", "upstream", "bounds", "unread"),
    "repeated calls": ("repeat", "stale-result", "history"),
    "looking for leaks between rows": ("causality", "padding-independence", "batch-independence"),
    "second derivatives": ("second-order",),
}
_BY_PROBE = {probe: words for words, probes in _TRIED.items() for probe in probes}
_PLAIN_GAPS = {
    "logic below rounding": "errors smaller than rounding",
    "most blocks alone": "most blocks, each by itself",
    "most probes": "most other inputs",
}
_IN_PART = "part of the probe "
_REFUSED = re.compile(r"the probe (.+), on which it raised")


def probe_words(probe: str) -> str:
    return _BY_PROBE.get(probe, "other values")


def also_tried(case: CaseReport) -> str:
    """The kinds of input that the search tried; empty if there were none."""
    tried = (probe_words(each.name) for each in case.probes if each.ratio is not None)
    return listed(list(dict.fromkeys(tried)))


def found_with(case: CaseReport) -> list[ProbeResult]:
    """The failing probe whose tensors are reported. Findings and notes tell of any others."""
    reported = {row.probe for row in case.failures}
    return [each for each in case.probes if each.status == "fail" and each.name in reported]


def lacks_gradients(case: CaseReport) -> bool:
    """Whether gradients were wanted, and none could be compared."""
    if any(gap.what == "gradients" and not gap.probe for gap in case.coverage.gaps):
        return True
    wanted = "backward" in case.checks and bool(case.coverage.unchecked)
    return wanted and not any(is_gradient(row.kind) for row in case.tensors)


def left_out(case: CaseReport) -> list[tuple[str, str]]:
    """What was not checked on the given inputs, each with the reason. Tensors that share a reason
    are one entry."""

    def entries() -> Iterator[tuple[str, str]]:
        for what, why in case.coverage.not_checked.items():
            yield gap_words(what), why
        by_reason: dict[str, list[str]] = {}
        for name, why in case.coverage.unchecked.items():
            # Where all gradients went unchecked, their names add nothing.
            if why != case.coverage.not_checked.get("gradients"):
                by_reason.setdefault(why, []).append(name)
        for why, names in by_reason.items():
            yield listed(names, 3), why

    return list(entries())


def gap_words(what: str) -> str:
    if refused := _REFUSED.fullmatch(what):
        return f"{probe_words(refused[1])}, which it refused"
    if what.startswith(_IN_PART):
        return f"some {probe_words(what.removeprefix(_IN_PART))}"
    return _PLAIN_GAPS.get(what, what)


def would_catch(cases: Iterable[CaseReport]) -> str:
    """A sentence that holds for each of the cases; empty if that was not measured for one."""
    smallest = [case.coverage.sensitivity or 0.0 for case in cases]
    if not smallest or not all(smallest):
        return ""
    share = percent(rounded_up(max(smallest)))
    return f"The check would have caught an output that is {share} too large."
