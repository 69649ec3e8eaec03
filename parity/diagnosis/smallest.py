"""Shrinks a spec for as long as it fails in the same place.

Each size is searched from below, over 1, 2, 3, 5, 9, 17 and so on: faults in blocked kernels begin
one past a power of two, and many come and go with the length, which would mislead a bisection from
above. The gap between the last size that passes and the first that fails is then halved.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from parity.checks import decode
from parity.checks.case import check_pair
from parity.checks.probing import trials_of
from parity.comparison.from_spec import pair_of_case
from parity.comparison.model import draw_example
from parity.comparison.pair import Pair
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, SpecError
from parity.core.registry import PROBES
from parity.diagnosis.accepted_cause import with_accepted_causes
from parity.diagnosis.failure import Failure, OutOfTime
from parity.diagnosis.location import Location
from parity.judge.rule import LOGIC_LIMIT
from parity.report.base import Verdict
from parity.report.diagnosis import NOTHING_SMALLER, Smallest
from parity.report.figures import listed
from parity.sides.torch.observers.module_log import eagerly
from parity.spec.cases import Case, expand
from parity.spec.matrix import changed
from parity.spec.schema import Spec

#: "other": it is refused, raises, or fails somewhere else.
Attempt = Literal["fails", "passes", "other"]

# The usual names, for a family that does not list these sizes itself.
_CONFIG_SIZES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "layers", "depth"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads", "heads"),
}
# A gap in float64 of this many times `LOGIC_LIMIT` fails, whatever the reference's own error is.
_CERTAIN = 100.0


def _spec_of(case: Case, pair: Pair, trial: Trial) -> Spec:
    """The case's spec, changed to run the failing trial and little else."""
    if trial.calls:
        return case.spec
    if trial.probe not in ("lengths", "padding", "variations") or not (model := pair.known_model):
        return changed(case.spec, {"probes": [trial.probe] if trial.probe in PROBES else "none"})
    word, _, value = trial.label.partition(" ")
    inputs: dict[str, Any] = {"padding": value}
    if trial.probe == "variations":
        inputs = dict(model.variations()[trial.label])
    elif word == "length":
        inputs, example = {"seq_len": int(value)}, trial.example
        if getattr(case.inputs, "batch", None) and "leading" not in case.inputs.model_fields_set:
            for name, axes in example.axes.items():
                if "batch" in axes and name in example.data:
                    inputs.setdefault("batch", example.tensors()[name].shape[axes.index("batch")])
    varied = model.vary(inputs).model_dump(mode="json", exclude_unset=True)
    return changed(case.spec, {"probes": "none", "inputs": varied})


@dataclass
class _Shrinker:
    failure: Failure
    #: Where the two sides are first seen to differ. A smaller case must differ there too.
    first_module: str | None
    spec: Spec
    case: Case
    pair: Pair
    sizes: dict[str, int] = field(default_factory=dict)
    needed: list[str] = field(default_factory=list)
    irrelevant: list[str] = field(default_factory=list)

    def run(self) -> None:
        self._drop_options()
        inputs = list(self._sizes("inputs."))
        start = self.spec, self.case, self.pair
        others = {key: self._shrink(key, word, n) for key, word, n in inputs if word != "length"}
        for key, word, value in (size for size in inputs if size[1] == "length"):
            # Shrink the length at the full batch size. In one short row a fault may vanish
            # by chance, which would move the threshold or make the batch seem to matter.
            self.spec, self.case, self.pair = start
            self._shrink(key, word, value)
            smaller = {key: size for key, size in others.items() if size != self._value(key)}
            if smaller and self._try(smaller) != "fails" and len(smaller) > 1:
                for other, size in smaller.items():
                    self._try({other: size})
        for key, word, value in self._sizes("config."):
            self._shrink(key, word, value)

    def _sizes(self, prefix: str) -> Iterator[tuple[str, str, int]]:
        keys = dict(self.case.family.sizes)
        for word, names in _CONFIG_SIZES.items():
            # Other heads would make another model of pretrained weights.
            if word not in keys.values() and not (word == "heads" and self.spec.pretrained):
                known = (f"config.{name}" for name in names if self._value(f"config.{name}"))
                keys |= dict.fromkeys(list(known)[:1], word)
        for key, word in keys.items():
            if key.startswith(prefix) and (value := self._value(key)):
                yield key, word, value

    def _value(self, key: str) -> int | None:
        """As the spec states it, or else as the model was built: a checkpoint may set it."""
        block, _, name = key.partition(".")
        settings = getattr(self.case, block)
        value = getattr(settings, name, None)
        # A family that builds one part of a model does not read all of its config.
        is_read = name in type(settings).model_fields or settings.model_extra is not None
        if block == "config" and is_read and name not in settings.model_fields_set:
            built = getattr(self.pair.reference.plain, "config", None)
            value = getattr(built, "__dict__", {}).get(name, value)
        return value if type(value) is int else None

    def _shrink(self, key: str, word: str, value: int) -> int:
        answers: dict[int, Attempt] = {}
        low, high = 0, value

        def attempt(size: int) -> None:
            nonlocal low, high
            answers[size] = self._try({key: size})
            low, high = (low, size) if answers[size] == "fails" else (size, high)

        ladder = (1, *(2**n + 1 for n in range(value.bit_length())))
        for size in (n for n in range(1, value) if value % n == 0) if word == "heads" else ladder:
            if size < high:
                attempt(size)
        if word != "heads" and low < high - 1:
            attempt(high - 1)
            while low < high - 1:
                attempt((low + high) // 2)
        self.sizes[word] = high
        if answers.get(low) == "passes":
            self.needed.append(f"{word} {high} fails, {low} passes")
        elif high == 1 < value:
            self.irrelevant.append(word)
        elif high < value:
            self.needed.append(f"{word} {high} still fails")
        return high

    def _drop_options(self) -> None:
        data = self.spec.to_data()
        options = self.spec.candidates[0].options
        if (padding := getattr(self.case.inputs, "padding", "none")) != "none":
            self._drop(f"padding: {padding}", {"inputs.padding": "none"})
        for name, value in data.get("inputs", {}).items():
            field_ = type(self.case.inputs).model_fields.get(name)
            switch = isinstance(value, bool | str) and name not in ("padding", "text")
            if field_ and switch and value != field_.default:
                rest = {k: v for k, v in self.spec.inputs.items() if k != name}
                self._drop(f"{name}: {value}", {"inputs": rest})
        for name, value in options.items():
            rest = {k: v for k, v in self.spec.candidates[0].options.items() if k != name}
            self._drop(f"{name}: {value}", {"candidate.options": rest})

    def _drop(self, label: str, changes: Mapping[str, Any]) -> None:
        answer = self._try(changes)
        if answer == "passes":
            self.needed.append(f"it passes without {label}")
        elif answer == "fails":
            self.irrelevant.append(label.partition(":")[0])

    def _try(self, changes: Mapping[str, Any]) -> Attempt:
        self.failure.clock.check()
        try:
            spec = changed(self.spec, changes)
            case = expand([spec])[0]
            # Other inputs need no new build of a built-in model, unless the candidate is traced.
            reuse = self.pair.known_model and not self.pair.costly
            reuse = reuse and all(key.startswith("inputs") for key in changes)
            pair, answers = _with_inputs(self.pair, case) if reuse else pair_of_case(case), set()
            for trial in self._trials(pair):
                answers.add(self._judge(self.failure.on(pair.compare(trial), pair)))
                if "fails" in answers:
                    self.spec, self.case, self.pair = spec, case, pair
                    return "fails"
        except (SpecError, SideError, NotApplicable):
            return "other"
        return "passes" if answers == {"passes"} else "other"

    def _trials(self, pair: Pair) -> Iterator[Trial]:
        failing = self.failure.trial
        if failing.calls and pair.model:
            trials = decode.trials(pair, pair.model, pair.example)
            yield from (trial for trial in trials if trial.probe == failing.probe)
        elif isinstance(self.spec.probes, list):
            yield from trials_of(pair, PROBES[self.spec.probes[0]])
        else:
            yield Trial(example=pair.example, probe="diagnosis")

    def _judge(self, failure: Failure) -> Attempt:
        if failure.kind != "logic":
            if not (rows := failure.failed_rows):
                return "passes"
            return "fails" if (rows[0].kind != "output") == failure.backward else "other"
        with eagerly(self.first_module is not None):
            location = None if self.first_module is None else Location(failure)
        gap = (location or failure).gap
        gone = gap <= min(LOGIC_LIMIT, self.failure.gap / _CERTAIN)
        if gone or (gap < LOGIC_LIMIT * _CERTAIN and not failure.comparison.failed):
            return "passes"
        return "fails" if _first_module(location) == self.first_module else "other"

    @property
    def trigger(self) -> str:
        parts = list(self.needed)
        least = [word for word in self.irrelevant if word in self.sizes]
        dropped = [word for word in self.irrelevant if word not in self.sizes]
        ways = [f"with {listed(least)} cut to 1"] * bool(least)
        if ways := ways + [f"without {listed(dropped)}"] * bool(dropped):
            parts.append(f"it still fails {', and '.join(ways)}")
        return "; ".join(parts) or NOTHING_SMALLER


def _with_inputs(pair: Pair, case: Case) -> Pair:
    assert pair.model is not None
    model = copy.copy(pair.model)
    model.case = case
    example = draw_example(model, case.inputs).to(dtype=pair.dtype)
    # The copy of the side has no instances, and so none of the state that earlier calls left.
    candidate = replace(pair.candidate)
    return replace(pair, candidate=candidate, example=example, model=model, reuse=ReferenceReuse())


def _first_module(location: Location | None) -> str | None:
    call = location.first_difference if location and location.failure.kind == "logic" else None
    return call.name if call else None


def find_smallest(failure: Failure, location: Location | None, notes: list[str]) -> Smallest | None:
    """If time runs out, the smallest so far, with a line in `notes`."""
    case = failure.pair.model.case if failure.pair.model else None
    if case is None or case.spec.data.inputs:
        return None
    spec, finished = _spec_of(case, failure.pair, failure.trial), False
    shrinker = _Shrinker(failure, _first_module(location), spec, expand([spec])[0], failure.pair)
    with suppress(OutOfTime):
        shrinker.run()
        finished = True
    if shrinker.spec is spec and not finished:
        return None
    # The search did not run the full check, so confirm that the spec fails it.
    if shrinker.spec is not spec or spec.inputs != case.spec.inputs:
        pair = pair_of_case(shrinker.case)
        if check_pair(pair, with_accepted_causes, name="", model="").report.verdict != Verdict.FAIL:
            return None
    trigger = shrinker.trigger if finished or shrinker.sizes else "the search was cut short"
    if not finished:
        notes.append("Diagnosis ran out of time while looking for the smallest case.")
    return Smallest(spec=shrinker.spec.to_data(), trigger=trigger, sizes=shrinker.sizes)
