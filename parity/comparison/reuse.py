"""Spares the reference a run that it has made for another candidate."""

from dataclasses import dataclass

from parity.comparison.runs import ReferenceRuns

# Runs on probes are kept for the next candidate if the model has fewer weights than this: a
# case's twenty trials then hold about a gigabyte.
_SHARED_WEIGHTS = 2**22


@dataclass(frozen=True)
class ReferenceReuse:
    #: By trial, the runs made for earlier candidates. None if the case has only one.
    shared: dict[object, ReferenceRuns] | None = None

    def instead_of(self, runs: ReferenceRuns) -> ReferenceRuns:
        """Earlier runs that can stand for these, or else these."""
        trial, runner = runs.trial, runs.runner
        # Without a label, a probe's trial cannot be told from its others.
        if self.shared is None or (trial.probe is not None and not trial.label):
            return runs
        key = (trial.probe, trial.label, runner.train, runs.condense)
        kept = None if trial.calls else self.shared.get(key)
        same = kept and kept.trial.weights.keys() == trial.weights.keys()
        if kept and same and runs.grad <= kept.grad and runs.backward <= kept.backward:
            return kept
        if trial.probe is None or runner.weight_count < _SHARED_WEIGHTS:
            self.shared[key] = runs
        return runs
