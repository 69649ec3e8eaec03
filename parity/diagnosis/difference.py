"""Measures a failure, so that `parity accept` can record it from the report alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from parity.checks.accepted import allowed, fingerprinted, is_measurable, label_of, probe_trials
from parity.checks.outcome import Outcome
from parity.comparison.difference import (
    Place,
    errors_at,
    one_of_each_kind,
    places,
    sizes_of,
    with_reference_modules,
)
from parity.comparison.error_fingerprint import Fingerprint
from parity.comparison.module_pairs import parts_of
from parity.comparison.pair import Pair, shapes_of
from parity.comparison.scope import is_identical, judge_modules
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.diagnosis.accepted_cause import confirm_cause
from parity.diagnosis.failure import Clock, OutOfTime
from parity.judge.dtypes import dtype_name
from parity.judge.thresholds import ACCEPTED_UNDER_PROBES
from parity.report.accepted import WHOLE_MODEL, Difference, larger, largest_rms
from parity.report.base import Verdict

# A trial is recorded from this share of its limit on, which leaves room for another machine.
_RECORDED_FROM = 0.67
# A probe's error that is larger than this many times the one shown may be a second fault. It is not
# recorded, so that it fails the next run and the user sees it before accepting it.
_MOST_GROWTH = 2 * ACCEPTED_UNDER_PROBES
# As long as the diagnosis had to find the cause.
_CONFIRMING_SECONDS = 60.0


def measure_difference(
    pair: Pair, outcome: Outcome, model: str, diagnosed: Mapping[str, Any], clock: Clock
) -> Difference | None:
    """None for a failure that is not one of values. `diagnosed` has the fields of the diagnosis.
    The probes stop when `clock` runs out."""
    failed = [row for row in outcome.rows if row.verdict == Verdict.FAIL]
    has_size = all(
        row.question not in ("finite", "structure", "ties") and row.step is None for row in failed
    )
    findings = any(finding.verdict == Verdict.FAIL for finding in outcome.findings)
    if not (outcome.failure and has_size) or findings or failed[0].kind == "decode_output":
        return None
    label = label_of(outcome.trial) if outcome.trial else None
    probes = sorted(pair.plan.probes, key=lambda name: name != getattr(outcome.trial, "probe", ""))
    trial: Trial | None = pair.original.trial
    if label:  # The trial that failed may be of a model that was cut down.
        trial = next((t for t in probe_trials(pair, probes[:1]) if label_of(t) == label), None)
    if trial is None:
        return None
    groups, cause, confirmed = _where(pair, outcome, trial), diagnosed.get("cause"), None
    if kind := diagnosed.get("cause_kind"):
        with suppress(OutOfTime, NotApplicable, SideError):
            if known := confirm_cause(pair, trial, groups[0], kind, Clock(_CONFIRMING_SECONDS)):
                cause, confirmed, groups = known[0], known[1], [known[2]]
    found = Difference(
        cause=cause,
        confirmed=confirmed,
        model=model,
        dtype=dtype_name(pair.dtype),
        modules={name: {} for names in groups for name in names},
        only_under=[label] if label else [],
    )
    for place in _places(pair, trial if confirmed else pair.original.trial, groups):
        found.modules[place.name] = larger(found.modules[place.name], sizes_of(errors_at(place)))
        if not confirmed:
            shapes = shapes_of(place.pair.example)
            found.shapes.setdefault(place.name, {n: list(s) for n, s in shapes.items() if all(s)})
            _add_fingerprints(found, place)
    groups = [one_of_each_kind(pair, names) for names in groups]
    for each in () if confirmed else chain([trial] if label else [], probe_trials(pair, probes)):
        if clock.left <= 0 and each.probe != trial.probe:
            break
        with suppress(NotApplicable, SideError):
            for place in _places(pair, each, groups):
                _add_trial(found, place)
    return found


def _add_trial(found: Difference, place: Place) -> None:
    trial, errors = place.comparison.trial, errors_at(place)
    label, limits, sizes = label_of(trial), allowed(found, place.name, trial), sizes_of(errors)
    if label not in found.only_under:
        shown = [*found.modules.values(), *(found.probes.get(n, {}) for n in found.only_under)]
        if largest_rms([sizes]) > _MOST_GROWTH * largest_rms(shown):
            return
        kinds = {each.key.kind for each in errors if each.against(limits).ratio > _RECORDED_FROM}
        sizes = {kind: size for kind, size in sizes.items() if kind in kinds}
    if sizes:
        found.probes[label] = larger(found.probes.get(label, {}), sizes)
    _add_fingerprints(found, place)


def _add_fingerprints(found: Difference, place: Place) -> None:
    for key, comparison in fingerprinted(place, found):
        text, known = Fingerprint(comparison).text(), found.fingerprints.get(key, [])
        if text and text not in known:
            found.fingerprints[key] = [*known, text]


def _where(pair: Pair, outcome: Outcome, trial: Trial) -> list[Sequence[str]]:
    """The modules that differ in the same way, as one group. If the reference's modules cannot be
    put in their place, the whole model is a second group."""
    failed = outcome.failed_module
    if failed is None and not any(row.question == "accepted" for row in outcome.rows):
        failed = judge_modules(pair, pair.compare(trial) if trial.probe else pair.original).failed
    if failed is None:
        return [[WHOLE_MODEL]]
    alike = [name for name in parts_of(pair, {}).alike(failed.name) if name]
    apart = [n for n in alike if n == failed.name or not _is_nested(n, failed.name)]
    differing = (p.name for p in places(pair, trial, apart) if not is_identical(p.comparison))
    names = list(dict.fromkeys([failed.name, *differing]))
    return [names] if with_reference_modules(pair, names) else [names, [WHOLE_MODEL]]


def _is_nested(first: str, second: str) -> bool:
    return first.startswith(f"{second}.") or second.startswith(f"{first}.")


def _places(pair: Pair, trial: Trial, groups: Sequence[Sequence[str]]) -> Iterator[Place]:
    for names in groups if trial.values else ():
        yield from filter(is_measurable, places(pair, trial, names))
