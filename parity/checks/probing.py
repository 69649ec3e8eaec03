"""Runs a case's probes. The first failure is studied, and the search goes on for others."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

from parity.checks.contract import SHAPE_PROBES
from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Reached, Refused, Trial
from parity.core.descriptors import Probe
from parity.core.errors import SideError, Unsupported, describe, is_out_of_memory
from parity.core.registry import PROBES, load
from parity.evaluate.evaluation import Evaluation
from parity.evaluate.trial import evaluate
from parity.probes.defaults import moved
from parity.report.base import Verdict
from parity.report.figures import plural
from parity.report.mismatch import tensor_title
from parity.report.schema import Finding, Gap, ProbeResult
from parity.spec.contract import line_to_add

Step = Trial | Change | Refused | Reached | Finding | Gap | str
Judge = Callable[[Pair, Trial], Evaluation]
# How much of a search may be lost if the job is stopped.
_TELL_SECONDS = 2.0
# Past this many failing probes, one fault is most likely failing them all.
_MOST_FAILURES = 4


def steps_of(pair: Pair, probe: Probe) -> Iterable[Step]:
    """Trials and changes to judge, the probe's own findings, and notes for the report."""
    if pair.plan.recorded is None:
        steps: Iterable[Step] = load(probe.run)(pair)
        return steps
    if trials := [trial for trial in pair.plan.recorded if trial.probe == probe.name]:
        return trials
    raise NotApplicable("the bundle has no record of it")


def trials_of(pair: Pair, probe: Probe) -> Iterable[Trial]:
    """Its trials, with each change in one of its own. Raises as the probe does."""
    for step in steps_of(pair, probe):
        if isinstance(step, Trial):
            yield step.of(probe.name)
        elif isinstance(step, Change):
            with suppress(NotApplicable):
                yield step.apply(Trial(example=pair.example)).of(probe.name)


@dataclass
class _Record:
    """What has become of one probe's steps."""

    probe: Probe
    ratios: list[float] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failure: str | None = None
    #: It tried only those of its sizes that the candidate takes.
    narrowed: bool = False
    #: Some of it was left because the case had failed.
    cut_short: bool = False

    def raised(self, label: str, error: NotApplicable | SideError) -> None:
        """A side that raises is not silently wrong, so this is reported and is no failure."""
        start = f"{label}: " if label else ""
        if isinstance(error, NotApplicable) or isinstance(error.cause, Unsupported):
            self.skipped.append(f"{start}{error}")
        else:
            text = f"{start}the {error.side} raised {describe(error)[:200]}"
            (self.refused if error.side == "candidate" else self.skipped).append(text)

    def result(self) -> ProbeResult:
        name = self.probe.name
        if self.failure is not None:
            return ProbeResult(name=name, status="fail", ratio=self.ratios[-1], detail=self.failure)
        if self.cut_short:
            return ProbeResult(name=name, status="not_run")
        detail = "; ".join(filter(None, (*self.refused, *self.tried))) or "; ".join(self.skipped)
        return ProbeResult(
            name=name,
            status="refused" if self.refused else "pass" if self.ratios else "not_applicable",
            ratio=max(self.ratios, default=None),
            detail=detail or "nothing here to try it on",
        )


_Pack = list[tuple[_Record, Change]]


def _packs(changes: _Pack) -> list[_Pack]:
    """Each change joins the first trial in which nothing else changes what it does."""
    packs: list[_Pack] = []
    for record, change in changes:
        fitting = (
            pack
            for pack in packs
            if all(c.aspects and change.aspects and not c.aspects & change.aspects for _, c in pack)
        )
        if (pack := next(fitting, None)) is None:
            packs.append(pack := [])
        pack.append((record, change))
    return packs


class _Search:
    def __init__(self, pair: Pair, outcome: Outcome, judge: Judge | None) -> None:
        self.pair, self.outcome, self._judge = pair, outcome, judge

    @property
    def _is_over(self) -> bool:
        """Where the original inputs give wrong values, any others would too."""
        outcome, pair = self.outcome, self.pair
        if not outcome.failed:
            return False
        as_given = outcome.trial is None and (
            outcome.failure
            or any(f.check != "inputs" for f in outcome.findings if f.verdict == Verdict.FAIL)
        )
        slow = pair.costly or pair.reference.is_large or pair.plan.effort == "quick"
        return bool(as_given or slow or self._judge) or outcome.failing_probes >= _MOST_FAILURES

    def _fails_anew(self, judged: Evaluation) -> bool:
        return judged.failed and bool(judged.failure or self.outcome.new_findings(judged))

    @contextmanager
    def _within_memory(self, probe: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.outcome.leave_out(f"part of the probe {probe}", "it ran out of memory")
            raise NotApplicable("it ran out of memory") from None

    def run_group(self, records: Sequence[_Record]) -> None:
        changes: _Pack = []
        for record in records:
            if self._is_over and not record.probe.explains:
                record.cut_short = True
            else:
                changes += ((record, change) for change in self._run_steps(record))
        for number, pack in enumerate(_packs(changes)):
            effort = self.pair.plan.effort_of
            self._run_pack(
                [(r, c) for r, c in pack if not number or effort(r.probe.name) != "quick"]
            )

    def _run_steps(self, record: _Record) -> list[Change]:
        """Run all but the changes, which wait for those of the other probes in the group."""
        changes = []
        progress = self.pair.candidate.progress
        progress.probe, progress.trial = record.probe.name, ""
        try:
            with self._within_memory(record.probe.name):
                for step in steps_of(self.pair, record.probe):
                    if isinstance(step, Change):
                        changes.append(step)
                    else:
                        self._run_step(record, step)
                    if record.failure is not None:
                        break
        except (NotApplicable, SideError) as error:
            record.raised("", error)
        return changes

    def _run_step(self, record: _Record, step: Step) -> None:
        if isinstance(step, str):
            self.outcome.notes.append(step)
        elif isinstance(step, Gap):
            self.outcome.gaps.append(step)
        elif isinstance(step, Reached):
            self.outcome.reach(step.sides)
        elif isinstance(step, Refused):
            record.raised(step.label, step.error)
            record.narrowed = True
        elif isinstance(step, Finding):
            self._take_finding(record, step)
        else:
            self._run_alone(record, step)

    def _take_finding(self, record: _Record, finding: Finding) -> None:
        if finding.verdict == Verdict.PASS:
            record.tried.append(finding.message)
        else:
            self.outcome.findings.append(finding)
        if finding.verdict != Verdict.INCONCLUSIVE:
            record.ratios.append(finding.ratio or 0.0)
        if finding.verdict == Verdict.FAIL:
            record.failure = finding.message
            if record.probe.name == "history":  # The trial that failed may only have come late.
                self.outcome.trigger = self.outcome.change = None

    def _judged(self, records: Sequence[_Record], trial: Trial) -> Evaluation:
        self.pair.candidate.progress.probe = name = records[0].probe.name
        self.pair.candidate.progress.trial = trial.label
        if self._judge:
            return self._judge(self.pair, trial.of(name))
        gross = trial.gross or all(record.probe.gross for record in records)
        with self._within_memory(name):
            return evaluate(self.pair, replace(trial, probe=name, gross=gross))

    def _run_alone(self, record: _Record, step: Trial | Change) -> None:
        try:
            with self._within_memory(record.probe.name):
                given = Trial(example=self.pair.example)
                trial = step.apply(given) if isinstance(step, Change) else step
            judged = self._judged([record], trial)
        except (NotApplicable, SideError) as error:
            record.raised(step.label, error)
        else:
            self._take(record, judged.trial.label, judged)
            if self.outcome.trial is judged.trial and isinstance(step, Change):
                self.outcome.change = step

    def _run_pack(self, pack: _Pack) -> None:
        together = None
        pack, before = (
            [each for each in pack if each[0].failure is None],
            self.outcome.failing_probes,
        )
        if len(pack) > 1 and not self._is_over and not self._judge:
            trial, applied = Trial(example=self.pair.example), []
            for record, change in pack:
                try:
                    trial = change.apply(trial)
                    applied.append((record, change))
                except (NotApplicable, SideError) as error:
                    record.raised(change.label, error)
            pack = applied
            with suppress(NotApplicable, SideError):
                together = self._judged([r for r, _ in pack], trial) if pack[1:] else None
        if together and together.is_complete and not self._fails_anew(together):
            for record, change in pack:
                self._take(record, change.label, together)
            return
        for record, change in pack:
            if self._is_over:
                record.cut_short = not record.ratios
            elif record.failure is None:
                self._run_alone(record, change)
        if together and self._fails_anew(together) and self.outcome.failing_probes == before:
            self._take_fewest(pack, together)

    def _take_fewest(self, pack: _Pack, failed: Evaluation) -> None:
        """Changes that fail only together. Those that the failure does not need are left out."""
        for left_out in list(pack):
            rest, trial = (
                [each for each in pack if each is not left_out],
                Trial(example=self.pair.example),
            )
            with suppress(NotApplicable, SideError):
                for _, change in rest:
                    trial = change.apply(trial)
                if rest[1:] and self._fails_anew(
                    judged := self._judged([r for r, _ in rest], trial)
                ):
                    pack, failed = rest, judged
        self._take(pack[0][0], failed.trial.label, failed)

    def _take(self, record: _Record, label: str, judged: Evaluation) -> None:
        outcome, failed, first = self.outcome, self._fails_anew(judged), not self.outcome.failed
        if first or not judged.failure:
            outcome.add(judged)
        record.ratios.append(judged.worst.ratio if judged.worst else 0.0)
        if failed:
            record.failure = label
            outcome.failing_probes += 1
            if first:
                outcome.trial, outcome.trigger = judged.trial, judged.trial.trigger or None
            elif judged.failure and judged.worst:
                when = judged.trial.trigger or f"under the probe {record.probe.name}"
                outcome.notes.append(f"It also fails {when}, in {tensor_title(judged.worst)}.")
        elif judged.refusal:
            record.raised(label, judged.refusal)
        else:
            record.tried.append(label)


def _account_for(pair: Pair, outcome: Outcome, record: _Record) -> None:
    """Say what the probe left unchecked."""
    name, result = record.probe.name, record.result()
    outcome.probes.append(result)
    if result.status == "refused":
        first, *more = record.refused
        others = f"; it also refused {plural(len(more), 'other trial')}" if more else ""
        outcome.leave_out(f"the probe {name}, on which it raised", first.rstrip(".") + others)
    # Each value in `vary` was asked for.
    in_part = record.narrowed or (name == "vary" and (record.refused or record.skipped))
    incomplete = result.status != "fail" and (in_part or not record.ratios)
    if incomplete and not record.cut_short and name in pair.plan.required_probes:
        detail = "; ".join(record.refused or record.skipped) or result.detail
        message = f"the probe {name} was asked for, and could not run ({detail})"
        if record.refused and name in SHAPE_PROBES:
            message += f"; {line_to_add('shapes', '{input: {axis: divisor}}')}"
        outcome.find(name, Verdict.INCONCLUSIVE, message)


def _needs_rebuilding(whole: Pair, group: Sequence[_Record]) -> bool:
    """Weights that the candidate derives follow moved ones only if it is built from them again."""
    if not any(record.probe.name == "moved-weights" for record in group):
        return False
    candidate = whole.candidate
    return candidate.abilities.rebuilds and bool(candidate.weight_map.derived and moved(whole))


def run_probes(pair: Pair, outcome: Outcome, *, whole: Pair, judge: Judge | None = None) -> None:
    """`pair` may be the `whole` one cut down. A `judge` gets each change in a trial of its own."""
    records, running = [_Record(PROBES[name]) for name in pair.plan.probes], []
    for record in records:
        if not pair.wants_probes and record.probe.name not in pair.plan.required_probes:
            record.skipped.append(
                "a stated tolerance is for the original inputs; set probes to [auto] to run it"
            )
        elif pair.plan.effort_of(record.probe.name) == "quick" and not record.probe.quick:
            record.skipped.append("the effort is quick")
            outcome.leave_out("most probes", "the effort is quick")
        else:
            running.append(record)
    groups = [list(group) for _, group in groupby(running, lambda r: r.probe.group or r.probe.name)]
    if outcome.failed and pair.reference.is_streamed:  # Looking for more would take minutes.
        groups = []
        for record in running:
            record.cut_short = True
    progress, start = pair.candidate.progress, time.monotonic()
    told = start
    for done, group in enumerate(groups, 1):
        failed = outcome.failed
        probed = whole if pair is whole or _needs_rebuilding(whole, group) else pair
        try:
            _Search(probed, outcome, judge).run_group(group)
        except Exception:  # The case ends, with what has been found.
            outcome.probes += [record.result() for each in groups[: done - 1] for record in each]
            raise
        newly_failed, now = outcome.failed and not failed, time.monotonic()
        outcome.pair = probed if newly_failed and probed is not whole else outcome.pair
        progress.expect((now - start) / done * (len(groups) - done))
        if newly_failed or now - told > _TELL_SECONDS:
            told, ran = now, [record.result() for each in groups[:done] for record in each]
            progress.found(replace(outcome, probes=ran))
    progress.probe = progress.block = None
    for record in records:
        _account_for(pair, outcome, record)
