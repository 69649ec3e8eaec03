"""Measures a failure, so that `parity accept` can record it from the report alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from parity.checks.accepted import allowed, is_measurable, label_of, probe_trials
from parity.checks.outcome import Outcome
from parity.comparison.compensation import MOVED_WORK
from parity.comparison.difference import (
    TensorError,
    errors_at,
    one_of_each_kind,
    places,
    sizes_of,
    with_reference_modules,
)
from parity.comparison.module_pairs import parts_of
from parity.comparison.pair import Pair
from parity.comparison.scope import is_identical, judge_modules
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.diagnosis.clock import Clock
from parity.judge.dtypes import dtype_name
from parity.report.accepted import WHOLE_MODEL, Difference, Sizes, larger
from parity.report.base import Verdict

# These change how values are laid out, and not how large they are. If a small difference becomes a
# gross one there, that is another fault, and it is not recorded with this one.
_LAYOUT_PROBES = ("lengths", "widths", "strided", "upstream", "bounds")
# A trial is recorded from this share of its limit on, which leaves room for another machine.
_RECORDED_FROM = 0.67


def measure_difference(
    pair: Pair, outcome: Outcome, model: str, cause: str | None, clock: Clock
) -> Difference | None:
    """None for a failure that is not one of values. The probes stop when `clock` runs out."""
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
    groups = _where(pair, outcome, trial)
    modules: dict[str, Sizes] = {name: {} for names in groups for name in names}
    for name, errors in _errors(pair, pair.original.trial, groups):
        modules[name] = larger(modules[name], sizes_of(errors))
    found = Difference(
        cause=cause,
        model=model,
        dtype=dtype_name(pair.dtype),
        modules=modules,
        only_under=[label] if label else [],
    )
    groups = [one_of_each_kind(pair, names) for names in groups]
    recorded: dict[str, Sizes] = {}
    for each in probe_trials(pair, probes):
        if clock.left <= 0 and each.probe != trial.probe:
            break
        for name, errors in _errors(pair, each, groups):
            limits, sizes = allowed(found, name, each), sizes_of(errors)
            kinds = {e.key.kind for e in errors if e.against(limits).ratio > _RECORDED_FROM}
            if label_of(each) == label or (kinds and not _is_another_fault(each, sizes, limits)):
                sizes = {k: s for k, s in sizes.items() if k in kinds or label_of(each) == label}
                recorded[label_of(each)] = larger(recorded.get(label_of(each), {}), sizes)
    return found.model_copy(update={"probes": recorded})


def _where(pair: Pair, outcome: Outcome, trial: Trial) -> list[Sequence[str]]:
    """The modules that differ in the same way. Where the reference's cannot stand in for them,
    the whole model too."""
    failed = outcome.failed_module
    if failed is None and not any(row.question == "accepted" for row in outcome.rows):
        failed = judge_modules(pair, pair.compare(trial) if trial.probe else pair.original).failed
    if failed is None:
        return [[WHOLE_MODEL]]
    alike = [name for name in parts_of(pair, {}).alike(failed.name) if name]
    apart = [n for n in alike if n == failed.name or not _is_nested(n, failed.name)]
    differing = (p.name for p in places(pair, trial, apart) if not is_identical(p.comparison))
    names = list(dict.fromkeys(differing)) or [failed.name]
    return [names] if with_reference_modules(pair, names) else [names, [WHOLE_MODEL]]


def _is_nested(first: str, second: str) -> bool:
    return first.startswith(f"{second}.") or second.startswith(f"{first}.")


def _errors(
    pair: Pair, trial: Trial, groups: Sequence[Sequence[str]]
) -> Iterator[tuple[str, list[TensorError]]]:
    for names in groups if trial.values else ():
        with suppress(NotApplicable, SideError):
            for place in filter(is_measurable, places(pair, trial, names)):
                yield place.name, errors_at(place)


def _is_another_fault(trial: Trial, sizes: Sizes, limits: Sizes) -> bool:
    usual = max((size.rms for size in limits.values()), default=0.0)
    largest = max((size.rms for size in sizes.values()), default=0.0)
    return trial.probe in _LAYOUT_PROBES and largest > MOVED_WORK > usual
