"""The decode check: the candidate's cached steps against one full pass of the reference."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from parity.checks.generation import continue_prompts, describe_generation
from parity.checks.outcome import Outcome
from parity.checks.passes import starts_from_other_weights
from parity.checks.settings import DecodeSettings
from parity.comparison.decoding import Decoder
from parity.comparison.model import Model
from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.comparison.rows import Comparison, severity
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import Refusal, SideError, SpecError
from parity.probes.attention import sharp
from parity.probes.defaults import moved
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.sides.example import Example

# A cache that survives this many single steps has shown how it grows.
_SINGLE_STEPS = 8


def _schedules(length: int) -> dict[str, list[int]]:
    singles = min(_SINGLE_STEPS, length - 1)
    schedules = {"one token at a time": [length - singles, *[1] * singles]}
    if length >= 4:
        several = min(3, length // 3 + 1)
        schedules["several tokens at a time"] = [length - several - 1, several, 1]
    return schedules


def _length(example: Example) -> int:
    name = next(n for n in example.data if "position" in example.axes.get(n, ()))
    return example.tensors()[name].shape[example.axes[name].index("position")]


def _decode(model: Model | Decoder, steps: list[int], module: nn.Module, ready: Example) -> Any:
    return model.decode(module, ready, steps)


def _trial(model: Model | Decoder, start: Trial, label: str, steps: list[int]) -> Trial:
    return Trial(
        example=start.example,
        probe=", ".join(filter(None, (label, start.label))),
        weights=start.weights,
        gradients=False,
        calls={"candidate": partial(_decode, model, steps)},
    )


def _starts(pair: Pair, example: Example) -> Iterator[Trial]:
    yield Trial(example=example)
    if not pair.plan.probes or not pair.wants_probes:
        return
    # A position or mask error in the cache barely shows while attention is an average.
    weights = moved(pair)
    with suppress(NotApplicable):
        weights |= next(sharp(pair)).weights
    if pair.model is None:
        yield Trial(example=example, weights=weights, label="sharp attention")
    for side in ("left", "right", "none"):
        with suppress(NotApplicable):
            yield Trial(example=pair.redraw(padding=side), weights=weights, label=f"padding {side}")


def trials(pair: Pair, model: Model | Decoder, given: Example) -> Iterator[Trial]:
    for start in _starts(pair, given):
        example = model.decoding(start.example)
        if _length(example) < 2:
            raise SideError("reference", "decode", Refusal("decoding needs at least 2 positions"))
        for label, steps in _schedules(_length(example)).items():
            yield _trial(model, replace(start, example=example), label, steps)


def check(pair: Pair, settings: DecodeSettings) -> Outcome:
    outcome, worst = Outcome(), dict[str, TensorRow]()

    def add(comparison: Comparison) -> None:
        outcome.logic = pair.rule.is_automatic and pair.original.evidence.why_logic_is_open is None
        for row in with_details(comparison, 1) if comparison.failed else comparison.rows:
            if row.name not in worst or (
                row.verdict != Verdict.INCONCLUSIVE and severity(row) > severity(worst[row.name])
            ):
                worst[row.name] = row.model_copy(update={"kind": "decode_output"})
        outcome.rows = list(worst.values())
        outcome.failure = comparison if comparison.failed else outcome.failure

    continuation = continue_prompts(pair, settings.tokens)
    if pair.model:
        further = trials(pair, pair.model, pair.example)
    elif continuation:
        further = trials(pair, continuation.decoder, continuation.example)
    else:
        raise SpecError.at(
            "checks",
            "decode needs a transformers model that generates, with room for two more tokens, and "
            f"{pair.reference.name} is none. For your own loop, compare functions that run it.",
        )
    if continuation:
        start, steps = Trial(example=continuation.example), continuation.steps
        add(generated := pair.compare(_trial(continuation.decoder, start, "generation", steps)))
        describe_generation(pair, continuation, generated, outcome)
    # Diagnosis can shrink a spec's own steps, so a failure in those is the one to report.
    for trial in further if pair.model or not outcome.failed else ():
        if (comparison := pair.compare(trial)).failed and pair.model is None:
            alike = dict.fromkeys(("reference", "candidate"), trial.calls["candidate"])
            if not (comparison := pair.compare(replace(trial, calls=alike), anew=True)).failed:
                outcome.notes.append(
                    f"The reference's own cache differs from its full pass ({trial.probe}), and "
                    "the candidate's agrees with it."
                )
        add(comparison)
        if comparison.failed:
            break
    if outcome.failed and starts_from_other_weights(pair, instead := Outcome()):
        return instead
    return outcome
