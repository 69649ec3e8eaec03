"""Runs a case's probes, until one of them fails."""

import gc
from collections.abc import Iterable

from parity.checks.contract import SHAPE_PROBES
from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.rows import severity
from parity.comparison.trial import NotApplicable, Trial
from parity.core.descriptors import Probe
from parity.core.errors import SideError, Unsupported, describe
from parity.core.registry import PROBES, load
from parity.report.base import Verdict
from parity.report.schema import Finding, ProbeResult
from parity.spec.contract import line_to_add


def run_probes(pair: Pair, outcome: Outcome) -> None:
    progress = pair.candidate.progress
    for probe in (PROBES[name] for name in pair.plan.probes):
        if not pair.wants_probes:
            detail = "a stated tolerance is for the original inputs; name the probe to run it"
            result = ProbeResult(name=probe.name, status="not_applicable", detail=detail)
        elif outcome.failed and not probe.explains:
            result = ProbeResult(name=probe.name, status="not_run")
        else:
            progress.probe = probe.name
            result = _Attempt(pair, outcome, probe).run()
        outcome.probes.append(result)
    progress.probe = None


def steps_of(pair: Pair, probe: Probe) -> Iterable[Trial | Finding | str]:
    """Trials to judge, the probe's own findings, and notes for the report."""
    if pair.plan.recorded is None:
        steps: Iterable[Trial | Finding | str] = load(probe.run)(pair)
        return steps
    if trials := [trial for trial in pair.plan.recorded if trial.probe == probe.name]:
        return trials
    raise NotApplicable("the bundle has no record of it")


class _Attempt:
    def __init__(self, pair: Pair, outcome: Outcome, probe: Probe) -> None:
        self.pair, self.outcome, self.probe = pair, outcome, probe
        self.ratios: list[float] = []
        self.tried: list[str] = []
        self.refused: list[str] = []
        self.skipped: list[str] = []

    def run(self) -> ProbeResult:
        name = self.probe.name
        try:
            for step in steps_of(self.pair, self.probe):
                if isinstance(step, str):
                    self.outcome.notes.append(step)
                    continue
                failure = self._trial(step) if isinstance(step, Trial) else self._finding(step)
                if failure is not None:
                    return ProbeResult(
                        name=name, status="fail", ratio=self.ratios[-1], detail=failure
                    )
        except NotApplicable as reason:
            self.skipped.append(str(reason))
        except SideError as error:
            self._raised("", error)
        detail = "; ".join(filter(None, (*self.refused, *self.tried))) or "; ".join(self.skipped)
        detail = detail or "nothing here to try it on"
        if self.refused:
            self.outcome.not_checked[f"the probe {name}, on which it raised"] = detail
        if not self.ratios and name in self.pair.plan.required_probes:
            message = f"the probe {name} was asked for, and could not run ({detail})"
            if self.refused and name in SHAPE_PROBES:
                message += f"; {line_to_add('shapes', '{input: {axis: divisor}}')}"
            self.outcome.find(name, Verdict.INCONCLUSIVE, message)
        return ProbeResult(
            name=name,
            status="refused" if self.refused else "pass" if self.ratios else "not_applicable",
            ratio=max(self.ratios, default=None),
            detail=detail,
        )

    def _raised(self, label: str, error: SideError) -> None:
        """A side that raises is not silently wrong, so this is reported and is no failure."""
        if isinstance(error.cause, Unsupported):
            self.skipped.append(str(error))
            return
        text = f"{f'{label}: ' if label else ''}the {error.side} raised {describe(error)[:200]}"
        (self.refused if error.side == "candidate" else self.skipped).append(text)

    def _finding(self, finding: Finding) -> str | None:
        self.ratios.append(finding.ratio or 0.0)
        if finding.verdict == Verdict.PASS:
            self.tried.append(finding.message)
            return None
        self.outcome.findings.append(finding)
        return finding.message

    def _trial(self, trial: Trial) -> str | None:
        if self.pair.reference.is_large:
            gc.collect()  # A stored refusal keeps the last trial's gradients in a cycle.
        try:
            comparison = self.pair.compare(trial.of(self.probe.name))
            # Where the reference itself is NaN, the probe has left what the model accepts.
            rows = [row for row in comparison.rows if row.verdict != Verdict.INCONCLUSIVE]
        except NotApplicable as reason:
            self.skipped.append(f"{trial.label}: {reason}")
            return None
        except SideError as error:
            self._raised(trial.label, error)
            return None
        if not rows:
            self.skipped.append(f"{trial.label}: the reference is not finite")
            return None
        before = self.outcome.failure
        scope = self.outcome.judge(self.pair, comparison, closely=not self.probe.gross)
        if self.outcome.failure is not before:
            self.ratios.append(max(self.outcome.rows, key=severity).ratio)
            return trial.label
        self.tried.append(trial.label)
        worst = scope.closest if self.pair.plan.scope == "modules" else max(rows, key=severity)
        self.ratios.append(worst.ratio if worst else 0.0)
        self.outcome.consider(worst)
        return None
