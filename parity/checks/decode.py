"""The decode check: the candidate's cached steps against one full pass of the reference."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from parity.checks.outcome import Outcome
from parity.comparison.model import Model
from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.comparison.rows import severity
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import Refusal, SideError
from parity.probes.attention import sharp
from parity.probes.defaults import moved
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.runners.example import Example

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


def _decode(model: Model, steps: list[int], module: nn.Module, ready: Example) -> Any:
    return model.decode(module, ready, steps)


def _starts(pair: Pair) -> Iterator[Trial]:
    yield Trial(example=pair.example)
    if not pair.plan.probes or not pair.wants_probes:
        return
    # A position or mask error in the cache barely shows while attention is an average.
    weights = moved(pair)
    with suppress(NotApplicable):
        weights |= next(sharp(pair)).weights
    for side in ("left", "right", "none"):
        with suppress(NotApplicable):
            yield Trial(example=pair.redraw(padding=side), weights=weights, label=f"padding {side}")


def trials(pair: Pair, model: Model) -> Iterator[Trial]:
    for start in _starts(pair):
        example = model.decoding(start.example)
        if _length(example) < 2:
            raise SideError("reference", "decode", Refusal("decoding needs at least 2 positions"))
        for label, steps in _schedules(_length(example)).items():
            yield Trial(
                example=example,
                probe=", ".join(filter(None, (label, start.label))),
                weights=start.weights,
                gradients=False,
                calls={"candidate": partial(_decode, model, steps)},
            )


def check(pair: Pair, settings: object) -> Outcome:
    assert pair.model is not None
    outcome = Outcome()
    worst: dict[str, TensorRow] = {}
    for trial in trials(pair, pair.model):
        comparison = pair.compare(trial)
        outcome.logic = pair.rule.is_automatic and pair.original.evidence.why_logic_is_open is None
        for row in with_details(comparison, 1) if comparison.failed else comparison.rows:
            if row.name not in worst or (
                row.verdict != Verdict.INCONCLUSIVE and severity(row) > severity(worst[row.name])
            ):
                worst[row.name] = row.model_copy(update={"kind": "decode_output"})
        if comparison.failed:
            outcome.failure = comparison
            break
    outcome.rows = list(worst.values())
    return outcome
