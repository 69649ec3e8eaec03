"""The probe of `effort: thorough`: faults that need two triggers at once."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.core.errors import SideError
from parity.core.registry import PROBES, load

# In the order in which they can be applied: sizes first, and the layout in memory last.
_PROBES = (
    "lengths",
    "widths",
    "padding",
    "fresh-inputs",
    "integers",
    "zeros",
    "moved-weights",
    "sharp-attention",
    "upstream",
    "strided",
)
# With each probe in about half of them, any two probes meet about six times.
_TRIALS = 24
# A large size in each of two axes would multiply; this many elements stay quick.
_MOST_ELEMENTS = 2**22


def _as_change(pair: Pair, trial: Trial) -> Change:
    """For a trial that draws its own inputs, or changes weights alone."""

    def edit(before: Trial) -> Trial:
        if trial.example is pair.example:
            return replace(before, weights={**before.weights, **trial.weights})
        if before.example is not pair.example:
            raise NotApplicable("each has inputs of its own")
        return replace(trial, weights={**before.weights, **trial.weights})

    return Change(label=trial.label, trigger=trial.trigger, edit=edit)


def _changes(pair: Pair, probe: str) -> list[Change]:
    found = []
    with suppress(NotApplicable, SideError):
        for step in load(PROBES[probe].run)(pair):
            if isinstance(step, Trial | Change) and "2^31" not in step.label:
                found.append(_as_change(pair, step) if isinstance(step, Trial) else step)
    return found


def combinations(pair: Pair) -> Iterator[Trial]:
    if pair.plan.effort != "thorough" and "combinations" not in pair.plan.required_probes:
        raise NotApplicable("it runs with effort: thorough")
    # The sizes of the normal effort, which leave room for two axes to grow at once.
    normal = replace(pair, plan=replace(pair.plan, effort="normal"))
    choices, source = [_changes(normal, probe) for probe in _PROBES], random.Random(pair.seed)
    seen = {""}
    for _ in range(_TRIALS):
        trial = Trial(example=pair.example)
        for change in [source.choice(each) for each in choices if each and source.random() < 0.5]:
            with suppress(NotApplicable, SideError):
                changed = change.apply(trial)
                elements = sum(tensor.numel() for tensor in changed.example.tensors().values())
                trial = changed if elements <= _MOST_ELEMENTS else trial
        if trial.label not in seen:
            seen.add(trial.label)
            yield trial
