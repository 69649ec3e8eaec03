"""Asks the logic question of the caller's modules as they were before their cast to 16 bits.

A weight that was derived wrongly, as by a fold with another epsilon, may be off by less than that
cast moves it.
"""

from contextlib import suppress
from dataclasses import replace

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.pictures import DETAILS, with_details
from parity.comparison.scope import FailedModule
from parity.comparison.trial import Trial
from parity.core.errors import SideError
from parity.judge.dtypes import dtype_name


def check_unrounded(pair: Pair, outcome: Outcome) -> None:
    if (given := pair.unrounded) is None:
        return
    # Dropout or gradients may have been switched off since.
    reference, candidate = (
        replace(side, train=pair.reference.train, dropout=pair.reference.dropout)
        for side in (given.reference, given.candidate)
    )
    given = replace(given, reference=reference, candidate=candidate, plan=pair.plan)
    trial = Trial(example=given.example, precision=False, finite=False)
    comparison = given.compare(trial)
    with suppress(SideError):
        if comparison.evidence.logic_dtype is None:
            return
        if any(row.question == "logic" and row.ratio > 1 for row in comparison.rows):
            outcome.failure, outcome.failed_module = comparison, FailedModule("", given, trial)
            outcome.rows = with_details(comparison, DETAILS[True])
            outcome.notes.append(
                f"This shows in the modules as given, in {dtype_name(given.dtype)}."
            )
