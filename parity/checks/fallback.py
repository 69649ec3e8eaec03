"""Evidence that the optimisation ran. One that fell back to the reference's path proves nothing."""

import re

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.scope import is_identical
from parity.report.base import Verdict
from parity.sides.torch.fingerprints import fingerprint

_SAME_CODE = (
    "both sides ran the very same code, so nothing was compared; if the candidate was made in "
    "place, make it from `copy.deepcopy(reference)`, and if a library patches classes or torch "
    "itself, pass the function that applies it as `optimize`"
)


def _is_same_code(pair: Pair) -> bool:
    sides = pair.original.reference, pair.original.candidate
    if not all(runs.runner.abilities.modules for runs in sides):
        return False
    reference, candidate = (
        (fingerprint(runs.runner.instance().module), runs.result(runs.grad).instructions)
        for runs in sides
    )
    # The reference runs first, and may fill a cache.
    return reference[0] == candidate[0] and set(candidate[1]) <= set(reference[1])


def check_fallback(pair: Pair, outcome: Outcome) -> None:
    reference, candidate = pair.reference, pair.candidate
    events = pair.original.reference.events, pair.original.candidate.events
    for side, ran in zip((reference, candidate), events, strict=True):
        pattern = side.implementation.evidence
        if pattern and ran and not any(re.search(pattern, event) for event in set(ran)):
            message = f"the {side.role}, {side.name}, fell back: none of its own kernels ran"
            outcome.find("path", Verdict.INCONCLUSIVE, message)
            return
    # Elsewhere, the same operators are other code.
    apart = reference.environment or candidate.environment or reference.device != candidate.device
    if apart or not events[0] or events[0] != events[1]:
        return
    stated = candidate.implementation
    if stated.user_code or stated.evidence or stated == reference.implementation:
        if not is_identical(pair.original):  # An operator's arguments may select other code.
            return
        if pair.model is None and _is_same_code(pair):
            outcome.find("path", Verdict.INCONCLUSIVE, _SAME_CODE)
        else:
            outcome.notes.append(
                "The candidate ran exactly the same operators as the reference, as a copy of it "
                "would. If it was meant to take a faster path, it did not."
            )
    else:
        message = (
            f"{candidate.name} fell back: it ran exactly the operators that {reference.name} ran"
        )
        outcome.find("path", Verdict.INCONCLUSIVE, message)
