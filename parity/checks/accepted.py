"""Holds each accepted difference that has no confirmed cause to its size and its fingerprint.

The accepted modules are measured alone, on the given inputs and under every probe. The candidate
then gets the reference's modules in their place, so that everything else is judged as strictly as
if nothing had been accepted.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce

from parity.checks.outcome import Outcome
from parity.checks.probing import run_probes, trials_of
from parity.comparison.difference import (
    Place,
    errors_at,
    one_of_each_kind,
    places,
    with_reference_modules,
)
from parity.comparison.error_fingerprint import SCALES, Fingerprint, on_fixed_inputs
from parity.comparison.pair import Pair
from parity.comparison.pictures import DETAILS, with_details
from parity.comparison.rows import Comparison, severity
from parity.comparison.scope import FailedModule, judge_modules
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.core.registry import PROBES
from parity.evaluate.evaluation import Evaluation
from parity.evaluate.in_range import overflowing
from parity.evaluate.side_effects import shared_memory, side_effects
from parity.judge.sample import ErrorAndLimit
from parity.judge.thresholds import ACCEPTED_UNDER_PROBES
from parity.report import wording
from parity.report.accepted import WHOLE_MODEL, Accepted, Difference, Size, Sizes, larger
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.sides.result import Key


def label_of(trial: Trial) -> str:
    return ": ".join(filter(None, (trial.probe, trial.label)))


def probe_trials(pair: Pair, probes: Sequence[str]) -> Iterator[Trial]:
    """The trials of these probes that `check_accepted` runs."""
    for probe in (PROBES[name] for name in probes if pair.wants_probes):
        if not probe.explains and (probe.quick or pair.plan.effort_of(probe.name) != "quick"):
            with suppress(NotApplicable, SideError):
                yield from trials_of(pair, probe)


def allowed(difference: Difference, name: str, trial: Trial) -> Sizes:
    """The accepted size of a module's error on this trial."""
    if trial.probe is None:
        return difference.modules[name]
    alike = (
        s for n, s in difference.modules.items() if (n == WHOLE_MODEL) == (name == WHOLE_MODEL)
    )
    usual = {
        kind: Size(**{k: v and v * ACCEPTED_UNDER_PROBES for k, v in dict(size).items()})
        for kind, size in reduce(larger, alike).items()
    }
    return larger(usual, difference.probes.get(label_of(trial), {}))


def is_measurable(place: Place) -> bool:
    """False on a trial with ties or near an overflow, where sound sides may differ."""
    comparison = place.comparison
    if comparison.trial.probe is None:
        return True
    too_large = (overflowing(comparison, gradients=each) for each in (False, True))
    return not comparison.trial.tied and not (comparison.trial.finite and any(too_large))


@dataclass(frozen=True)
class Rest:
    """What is left to check."""

    outcome: Outcome
    #: With the reference's modules in the place of the accepted ones.
    pair: Pair
    #: False if the whole model's difference was accepted, so that its passes have been judged.
    passes: bool


def check_accepted(pair: Pair, differences: Sequence[Difference]) -> Rest:
    outcome, statuses, passes = Outcome(), ["not_run"] * len(differences), True
    for at, names in _inner_first(differences):
        if outcome.failed:
            break
        if not _is_needed(pair, differences[at], names):
            statuses[at] = "accepted" if statuses[at] == "accepted" else "not_needed"
            continue
        found = _check(pair, differences[at], names)
        grown = found.failed and any(row.question == "accepted" for row in found.rows)
        statuses[at] = "grown" if grown else "accepted"
        found.probes = [*outcome.probes, *found.probes]
        found.rows = found.rows if found.failed else [*outcome.rows, *found.rows]
        found.gaps += outcome.gaps
        outcome = found
        if not outcome.failed:
            # Probes of the candidate alone have run on the real one, and need not run again.
            rest = tuple(name for name in pair.plan.probes if not PROBES[name].explains)
            pair = replace(pair, plan=replace(pair.plan, probes=rest))
            passes = passes and WHOLE_MODEL not in names
            pair = (passes and with_reference_modules(pair, names)) or pair
    entries = zip(differences, statuses, strict=True)
    outcome.accepted = [Accepted(difference=d, status=s) for d, s in entries]
    for each in outcome.accepted:
        if each.status == "accepted" and not each.difference.fingerprints:
            why = "its entry has only a size; remove it, and accept the difference again"
            outcome.leave_out(f"smaller differences at {each.difference.place}", why)
    return Rest(outcome, pair, passes)


def _inner_first(differences: Sequence[Difference]) -> list[tuple[int, list[str]]]:
    """Each entry's index with its modules, deepest first, and the whole model last. So a module is
    measured after any accepted one inside it has been replaced."""
    steps = [
        (at, names)
        for at, each in enumerate(differences)
        for is_whole in (False, True)
        if (names := [name for name in each.modules if (name == WHOLE_MODEL) == is_whole])
    ]
    depths = (min(-1 if n == WHOLE_MODEL else n.count(".") for n in names) for _, names in steps)
    return [step for _, step in sorted(zip(depths, steps, strict=True), key=lambda s: -s[0])]


def _failing_with(place: Place, found: ErrorAndLimit) -> TensorRow:
    worst = max(place.comparison.rows, key=severity)
    update = {name: getattr(found, name) for name in ("question", "error", "limit", "ratio")}
    module = None if place.name == WHOLE_MODEL else place.name
    said = {"limit_origin": found.origin, "message": found.failure, "module": module}
    return worst.model_copy(update=update | said)


def _only_under(pair: Pair, difference: Difference) -> list[Trial]:
    wanted = {label.partition(": ")[0] for label in difference.only_under}
    probes = [name for name in pair.plan.probes if name in wanted]
    return [t for t in probe_trials(pair, probes) if label_of(t) in difference.only_under]


def failing_trial(pair: Pair, difference: Difference) -> Trial | None:
    """The trial on which it was found; None if this case does not run that."""
    trials = _only_under(pair, difference) if difference.only_under else [pair.original.trial]
    return next(iter(trials), None)


def fingerprinted(place: Place, difference: Difference) -> Iterator[tuple[str, Comparison]]:
    """The comparisons whose fingerprints an entry holds, with their keys. Its modules have the same
    code, so probes and extreme scales are tried only on the first."""
    trial, is_first = place.comparison.trial, place.name == next(iter(difference.modules))
    if is_first or trial.probe is None:
        yield ": ".join(filter(None, (place.name, label_of(trial)))), place.comparison
    if trial.probe is None:
        shapes = difference.shapes.get(place.name, {})
        for each in on_fixed_inputs(place.pair, shapes, SCALES if is_first else SCALES[:1]):
            yield f"{place.name}: {each.trial.label}", each


def _another_error(place: Place, difference: Difference) -> TensorRow | None:
    """The row of a failure whose error is not the accepted one."""
    recognised = False
    for key, comparison in fingerprinted(place, difference):
        if key in difference.fingerprints and (taken := Fingerprint(comparison)).keys:
            found = taken.against(difference.fingerprints[key])
            recognised |= found is not None
            if (
                found
                and found.ratio > 1
                and (there := replace(place, comparison=comparison)).fails()
            ):
                return _failing_with(there, found)
    if recognised or place.comparison.trial.probe is not None or not place.fails():
        return None
    unknown = ErrorAndLimit(
        "accepted", 1, 0, wording.ACCEPTED_FINGERPRINT, wording.ACCEPTED_ELSEWHERE
    )
    return _failing_with(place, unknown)


def _is_needed(pair: Pair, difference: Difference, names: Collection[str]) -> bool:
    trials = _only_under(pair, difference)
    for trial in (pair.original.trial, *trials):
        with suppress(NotApplicable, SideError):
            if any(place.fails() for place in places(pair, trial, names)):
                return True
    return False


def _check(pair: Pair, difference: Difference, names: Sequence[str]) -> Outcome:
    as_given = _judge(difference, names, pair, pair.original.trial)
    outcome = Outcome(rows=list(as_given.rows))
    outcome.add(as_given)
    outcome.findings += shared_memory(pair.original)
    if not outcome.rows:
        outcome.find("accepted", Verdict.PASS, f"as given, {difference.place} is equal to the bit")
    judge = partial(_judge, difference, one_of_each_kind(pair, names))
    run_probes(pair, outcome, whole=pair, judge=judge)
    return outcome


def _judge(difference: Difference, names: Collection[str], pair: Pair, trial: Trial) -> Evaluation:
    outcome, found = Outcome(), list(places(pair, trial, names))
    for place in filter(is_measurable, found):
        prefix = "" if place.name == WHOLE_MODEL else f"{place.name}."
        rows = _rows(place, allowed(difference, place.name, trial))
        within_size = trial.values and all(row.verdict != Verdict.FAIL for row in rows)
        if within_size and difference.fingerprints and (row := _another_error(place, difference)):
            rows = [row.model_copy(update={"probe": trial.probe})]
        outcome.rows += rows
        outcome.findings += side_effects(place.comparison)
        if any(row.verdict == Verdict.FAIL for row in rows):
            outcome.failure, outcome.rows = place.comparison, rows
            outcome.failed_module = FailedModule(place.name, place.pair, trial) if prefix else None
        elif trial.precision and trial.values and next(place.pair.reference.plain.children(), None):
            # A fault in one of its own modules may be far smaller than what is accepted.
            known = [name.removeprefix(prefix) for name in difference.modules]
            if inner := judge_modules(place.pair, place.comparison, passed_over=known).failed:
                name = prefix + inner.name
                outcome.failure = inner.pair.original
                outcome.failed_module = FailedModule(name, inner.pair, trial)
                update = {"module": name, "probe": trial.probe}
                rows = with_details(outcome.failure, DETAILS[True])
                outcome.rows = [row.model_copy(update=update) for row in rows]
        if outcome.failed:
            break
    return Evaluation(
        trial=trial,
        rows=outcome.rows,
        findings=outcome.findings,
        failure=outcome.failure,
        failed_module=outcome.failed_module,
    )


def _rows(place: Place, accepted: Sizes) -> list[TensorRow]:
    """A tensor fails if it is past its accepted size, and would fail if nothing were accepted."""
    comparison, rows = place.comparison, []
    for error in errors_at(place) if comparison.trial.values else ():
        found, systematic = error.against(accepted), error.systematic_against(accepted)
        usual = None
        if not found.ratio <= 1:
            usual = next((r for r in comparison.rows if Key(r.kind, r.name) == error.key), None)
            if usual is None:
                continue
            grown = systematic and not systematic.ratio <= 1 and place.fails()
            if not error.error.finite or not (usual.verdict == Verdict.FAIL or grown):
                rows.append(usual)
                continue
        rows.append(comparison.sample(error.key, error.grad).row(found))
    if not comparison.trial.values or comparison.reference.result(comparison.candidate.grad).others:
        rows += [row for row in comparison.rows if row.question in ("finite", "structure")]
    module = None if place.name == WHOLE_MODEL else place.name
    update = {"module": module, "probe": comparison.trial.probe}
    kept = (row for row in rows if row.verdict != Verdict.INCONCLUSIVE or not update["probe"])
    return [row.model_copy(update=update) for row in kept]
