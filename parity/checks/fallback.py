"""Evidence that the optimisation ran. One that fell back to the reference's path proves nothing."""

import re

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.report.base import Verdict


def check_path(pair: Pair, outcome: Outcome) -> None:
    given = pair.given
    for runs in (given.reference, given.candidate):
        side, events = runs.side, runs.trace.events
        pattern = side.implementation.evidence
        if pattern and events and not any(re.search(pattern, event) for event in set(events)):
            message = f"the {side.role}, {side.name}, fell back: none of its own kernels ran"
            outcome.find("path", Verdict.INCONCLUSIVE, message)
            return
    ours, theirs = pair.reference, pair.candidate
    if (
        not given.reference.trace.events
        or given.reference.trace.events != given.candidate.trace.events
    ):
        return
    if ours.environment or theirs.environment:
        return
    named = theirs.implementation.name not in ("python", "given", ours.implementation.name)
    if named and ours.device == theirs.device and not theirs.implementation.evidence:
        message = f"{theirs.name} fell back: it ran exactly the operators that {ours.name} ran"
        outcome.find("path", Verdict.INCONCLUSIVE, message)
    elif ours.device == theirs.device:
        pair.note(
            "The candidate ran exactly the same operators as the reference, as a copy of it would. "
            "If it was meant to take a faster path, it did not."
        )
