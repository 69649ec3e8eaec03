"""Modules that were given in train mode, which is also the mode of any that was just built.

Most of those are meant for inference, so they are compared in eval mode. Only a candidate that has
training code of its own is compared in train mode too.
"""

from collections import Counter
from dataclasses import replace

from parity.comparison.pair import Pair
from parity.comparison.reuse import ReferenceReuse
from parity.core.errors import SideError


def in_train_mode(pair: Pair) -> Pair:
    sides = [replace(side, train=True) for side in (pair.reference, pair.candidate)]
    plan = replace(pair.plan, given_in_train_mode=False)
    return replace(pair, reference=sides[0], candidate=sides[1], plan=plan, reuse=ReferenceReuse())


def has_own_training_code(evaluated: Pair, training: Pair) -> bool:
    """Whether code that the reference lacks reads the mode, or runs only in train mode."""

    def own_code(pair: Pair) -> Counter[str]:
        reference, candidate = (
            Counter(runs.result(runs.grad).instructions)
            for runs in (pair.original.reference, pair.original.candidate)
        )
        return candidate - reference

    try:
        own = own_code(training)
    except SideError:
        return False
    return any(each.endswith(" training") for each in own) or bool(own - own_code(evaluated))
