"""The two sides of a case, with everything that checks and probes need to know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from parity.cache.runs import CachedReference
from parity.comparison.model import Model
from parity.comparison.rows import Comparison
from parity.comparison.runs import ReferenceRuns, Runs
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, SpecError
from parity.judge.statistics import measure
from parity.report.base import Verdict
from parity.runners.devices import seed_generators
from parity.runners.example import Example
from parity.runners.torch.instance import Instance, identical
from parity.runners.torch.runner import BuiltSide, GivenSide, Side
from parity.runners.torch.weights.mapping import is_learnt
from parity.spec.cases import Case
from parity.spec.tolerance import Budget, Tolerance

# The reference's runs are kept for the next candidate while its weights number fewer than this:
# a case's twenty trials then hold about a gigabyte.
_SHARED_ELEMENTS = 2**22


@dataclass(kw_only=True)
class Pair:
    reference: Side
    candidate: Side
    #: The inputs as given, in the job's dtype.
    example: Example
    tolerance: Literal["auto"] | Tolerance | Budget = "auto"
    #: Each check's settings, by name.
    checks: Mapping[str, Any]
    #: The user listed the checks, so one that cannot be made is an error and not a note.
    checks_explicit: bool = False
    probes: tuple[str, ...] = ()
    probes_explicit: bool = False
    #: None for modules given to `compare`, of which nothing is known.
    model: Model | None = None
    case: Case | None = None
    #: By probe, the trials of a recorded reference, which can be asked about no others.
    recorded: Mapping[str, list[Trial]] | None = None
    #: Whether a pass is also made with gradients enabled.
    grad: bool = True
    notes: list[str] = field(default_factory=list)
    #: The reference's runs by trial, shared by the candidates of one case.
    shared: dict[object, ReferenceRuns] | None = None
    #: Its runs from earlier jobs.
    cache: CachedReference | None = None
    #: Told the name of each probe as it starts, and None after the last.
    progress: Callable[[str | None], None] = lambda probe: None

    @property
    def seed(self) -> int:
        return self.reference.seed

    @property
    def dtype(self) -> torch.dtype:
        return self.reference.dtype

    @property
    def costly(self) -> bool:
        return any(side.implementation.costly for side in (self.reference, self.candidate))

    @property
    def known_model(self) -> Model | None:
        """The model, unless it is the user's own, of which it is not known what it accepts."""
        return self.model if self.model and self.model.case.family.name != "python" else None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @cached_property
    def _as_given(self) -> Trial:
        return Trial(example=self.example)

    @cached_property
    def given(self) -> Comparison:
        """The case as it was given."""
        return self.compare(self._as_given)

    def compare(self, trial: Trial) -> Comparison:
        """Both sides on `trial`. Nothing runs until the comparison is asked for something."""
        grad = self.grad and trial.gradients
        backward = grad and "backward" in self.checks
        reference = ReferenceRuns(self.reference, trial, grad=grad, backward=backward)
        size, of_probe = self.reference.elements, trial.probe and trial.label
        if self.cache and of_probe and self.tolerance == "auto":
            cached = self.cache.runs(self.given.reference, trial, grad=grad, backward=backward)
            reference = cached or reference
        if self.shared is not None and (trial is self._as_given or of_probe):
            key = (trial.probe, trial.label, self.reference.train)
            kept = self.shared.get(key)
            if kept is not None and kept.serves(trial, grad=grad, backward=backward):
                reference = kept
            elif self.recorded is None and (trial.probe is None or size < _SHARED_ELEMENTS):
                self.shared[key] = reference
        return Comparison(
            reference=reference,
            candidate=Runs(self.candidate, trial, grad=grad, backward=backward),
            tolerance=self.tolerance,
            outputs="forward" in self.checks or "backward" not in self.checks or not backward,
        )

    def redraw(self, **changes: Any) -> Example:
        """The model's own inputs, with some settings changed. Raises `NotApplicable`."""
        if self.model is None:
            raise NotApplicable("another shape or mask could be invalid for an unknown module")
        try:
            seed_generators(self.seed + 1, torch.device("cpu"))
            return self.model.example(self.model.vary(changes)).to(dtype=self.dtype)
        except SpecError as error:
            raise NotApplicable(f"the model does not take it ({error})") from None

    @cached_property
    def movable(self) -> frozenset[str]:
        """The reference's weights that can be changed on both sides with certainty."""
        weights = self.reference.weights
        known = {name for name, tensor in weights.items() if is_learnt(name, tensor)}
        if not isinstance(self.candidate, GivenSide):
            return frozenset(known) if self._follows(known) else frozenset()
        weight_map = self.candidate.given.map
        known &= weight_map.by_source.keys()
        # A right gradient proves that the candidate computes with that very tensor.
        proven = {
            row.name
            for row in self.given.rows
            if row.kind == "param_grad" and row.verdict == Verdict.PASS
        }
        if weight_map.derived or self.given.has_unlinked_gradients:
            return (
                frozenset() if self._has_stale_copy(known & proven) else frozenset(known & proven)
            )
        return frozenset(known) if proven or self._follows(known) else frozenset()

    def _halved(self, names: set[str]) -> Instance:
        weights = self.reference.weights
        return self.candidate.instance(None, {name: weights[name].detach() / 2 for name in names})

    def _has_stale_copy(self, names: set[str]) -> bool:
        """Whether, under no_grad, it computes with tensors that it derived from these earlier."""
        if not names:
            return False
        try:
            instance = self._halved(names)
            plain, tracked = (instance.run(self.example, grad=on).outputs for on in (False, True))
        except SideError:
            return True
        pairs = [measure(t, tracked[name]) for name, t in plain.items() if name in tracked]
        # Halving weights changes outputs by far more than a twentieth, and rounding by less.
        return any(each.between.rms > each.size.rms / 20 for each in pairs)

    def _follows(self, names: set[str]) -> bool:
        """Whether the candidate uses these weights at all, and not a copy that we cannot see."""
        if isinstance(self.candidate, BuiltSide) and self.candidate.given.map.links:
            return True
        try:
            moved = self._halved(names).run(self.example).outputs
        except SideError:
            return False
        before = self.given.candidate.results(False).outputs
        return any(name in before and not identical(t, before[name]) for name, t in moved.items())
