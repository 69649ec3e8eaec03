"""Spares the reference a run that it has made for another candidate."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from parity.comparison.runs import ReferenceRuns
from parity.comparison.trial import Trial
from parity.judge.statistics import identical
from parity.sides import tree

# Runs on probes are kept for the next candidate if the model has fewer weights than this: a
# case's twenty trials then hold about a gigabyte.
_SHARED_WEIGHTS = 2**22


@dataclass(frozen=True)
class ReferenceReuse:
    #: The runs made for earlier candidates. None if the case has only one.
    shared: list[ReferenceRuns] | None = None

    def instead_of(self, runs: ReferenceRuns) -> ReferenceRuns:
        """Earlier runs that can stand for these, or else these."""
        if self.shared is None or runs.trial.calls:
            return runs
        if kept := next((each for each in self.shared if _can_stand_for(each, runs)), None):
            return kept
        if runs.trial.probe is None or runs.runner.weight_count < _SHARED_WEIGHTS:
            self.shared.append(runs)
        return runs


def _can_stand_for(kept: ReferenceRuns, wanted: ReferenceRuns) -> bool:
    def settings(runs: ReferenceRuns) -> object:
        side, trial = runs.runner, runs.trial
        return (
            side.train,
            side.dropout,
            side.full_precision,
            runs.condense,
            trial.probe,
            trial.label,
        )

    enough = wanted.grad <= kept.grad and wanted.backward <= kept.backward
    return enough and settings(kept) == settings(wanted) and _is_same(kept.trial, wanted.trial)


def _is_same(first: Trial, second: Trial) -> bool:
    """By their contents: a probe may make other trials under one label, for each candidate."""
    one, other = (dict(tree.leaves(replace(trial, milder=None))) for trial in (first, second))

    def equal(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return a is b or (isinstance(a, str | int | float) and type(a) is type(b) and a == b)
        if a is b or a.is_nested or b.is_nested or a.layout != torch.strided:
            return a is b
        traits = [(t.dtype, t.stride(), t.requires_grad) for t in (a, b)]
        return traits[0] == traits[1] and identical(a, b)

    return one.keys() == other.keys() and all(equal(one[name], other[name]) for name in one)
