"""Spares the reference a run that it has made for another candidate, or in an earlier job."""

from dataclasses import dataclass

from parity.comparison.cached import ReferenceCache
from parity.comparison.runs import ReferenceRuns
from parity.comparison.trial import Trial
from parity.runners.runner import Runner

# Runs on probes are kept for the next candidate if the model has fewer weights than this: a
# case's twenty trials then hold about a gigabyte.
_SHARED_WEIGHTS = 2**22


@dataclass(frozen=True)
class ReferenceReuse:
    #: By trial, the runs made for earlier candidates. None if the case has only one.
    shared: dict[object, ReferenceRuns] | None = None
    cache: ReferenceCache | None = None

    def runs(
        self,
        runner: Runner,
        trial: Trial,
        original: ReferenceRuns | None,
        *,
        grad: bool,
        backward: bool,
    ) -> ReferenceRuns:
        """The cache is used only if the `original` runs are passed, which its key needs."""
        runs = ReferenceRuns(runner, trial, grad=grad, backward=backward)
        if trial.probe is not None and not trial.label:  # Without a label it cannot be told apart.
            return runs
        if self.cache and original:
            runs = self.cache.backed(runs, original)
        if self.shared is None:
            return runs
        key = (trial.probe, trial.label, runner.train)
        kept = None if trial.calls else self.shared.get(key)
        same = kept and kept.trial.weights.keys() == trial.weights.keys()
        if kept and same and grad <= kept.grad and backward <= kept.backward:
            return kept
        if trial.probe is None or runner.weight_count < _SHARED_WEIGHTS:
            self.shared[key] = runs
        return runs
