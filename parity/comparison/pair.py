"""The two sides of a case, with everything that checks and probes need to know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch

from parity.comparison.changeable import changeable_weights
from parity.comparison.inputs_function import InputsFunction
from parity.comparison.model import Model, draw_example
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.rows import Comparison
from parity.comparison.runs import ReferenceRuns, Runs
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, SpecError
from parity.judge.rule import Rule
from parity.report.accepted import Difference
from parity.sides.example import Example
from parity.sides.request import Caller
from parity.sides.runner import Runner
from parity.sides.torch.observers.usage import Usage, watch

# The elements that a streamed model's gradients are condensed to: 100 MB for a trial's four runs.
_CONDENSED = 2**22

Found = TypeVar("Found")


def condensed_rows(side: Runner, further: int = 1) -> int:
    return side.weight_count // (_CONDENSED // further) if side.is_streamed else 1


def shapes_of(example: Example) -> dict[str, torch.Size]:
    return {
        name: tensor.shape for name, tensor in example.tensors().items() if not tensor.is_nested
    }


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is to be checked."""

    #: Each check's settings, by name.
    checks: Mapping[str, Any]
    probes: tuple[str, ...] = ()
    #: The user listed them, so they are made even where by default they would be left out.
    checks_named: bool = False
    probes_named: bool = False
    #: The probes in that list other than by `auto`. If one cannot run, the case is inconclusive.
    required_probes: tuple[str, ...] = ()
    scope: Literal["auto", "model", "modules"] = "auto"
    effort: Literal["quick", "normal", "thorough"] = "normal"
    #: Differences that pass. Once the candidate has the reference's modules in their place,
    #: `substituted` says so.
    accepted: Sequence[Difference] = ()
    substituted: bool = False
    #: The probes' trials in a recorded reference, which can be asked about no others.
    recorded: Sequence[Trial] | None = None
    #: No mode was stated, and both modules were in train mode.
    given_in_train_mode: bool = False
    #: Whether a pass is also made with gradients enabled.
    grad: bool = True
    #: Whether the original inputs also get one under no_grad.
    no_grad: bool = True
    #: They are not condensed, however large the model.
    whole_gradients: bool = False
    #: Only its parts hold other code. They are judged alone, so it is condensed further.
    same_code: bool = False

    def effort_of(self, probe: str) -> str:
        """A probe that was asked for by name is never cut short."""
        return "normal" if self.effort == "quick" and probe in self.required_probes else self.effort


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Plug-in probes read `example` and `reference.weights`, so those two names must stay."""

    reference: Runner
    candidate: Runner
    #: The original inputs, in the job's dtype.
    example: Example
    rule: Rule
    plan: Plan
    #: None for modules passed to `compare`, of which nothing is known.
    model: Model | None = None
    reuse: ReferenceReuse = field(default_factory=ReferenceReuse)
    #: By role, how a side is called on the original inputs, if not as they stand.
    calls: Mapping[str, Caller] = field(default_factory=dict)
    #: The caller's modules before they were cast to the job's dtype, if weights were derived.
    unrounded: "Pair | None" = None
    #: What made the inputs, if the user gave a function of sizes.
    inputs: InputsFunction | None = None
    #: Values to try, by parameter of that function or by keyword of both sides.
    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: From the model's own inputs to this pair's, if it is only part of the model.
    adapt: Callable[[Example], Example] = lambda example: example
    #: Filled when the original inputs are judged. See `Scope.unchanged`.
    unchanged_modules: set[str] = field(default_factory=set, init=False)
    found: dict[Any, Any] = field(default_factory=dict, init=False)

    def once(self, find: "Callable[[Pair], Found]") -> Found:
        """`find(self)`, which is worked out only the first time that it is asked for."""
        if find not in self.found:
            self.found[find] = find(self)
        found: Found = self.found[find]
        return found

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
        """The model, if it is known which shapes and masks it accepts."""
        return self.model if self.model and not self.model.case.family.user_code else None

    @property
    def wants_probes(self) -> bool:
        """A stated tolerance is for the original inputs, so probes then run only if named."""
        return self.rule.is_automatic or self.plan.probes_named

    @property
    def condense(self) -> int:
        """How many rows of a weight's gradient are added up. A stated tolerance is for each."""
        able = (
            s.abilities.parts or not s.abilities.gradients for s in (self.reference, self.candidate)
        )
        wanted = self.rule.is_automatic and self.reference.is_streamed and all(able)
        if not wanted or self.plan.whole_gradients:
            return 1
        return condensed_rows(self.reference, further=8 if self.plan.same_code else 1)

    @cached_property
    def original(self) -> Comparison:
        """The comparison on the original weights and inputs."""
        return self.compare(
            Trial(example=self.example, calls=self.calls, no_grad=self.plan.no_grad)
        )

    def compare(self, trial: Trial, *, anew: bool = False) -> Comparison:
        """Both sides on `trial`. Nothing runs until the comparison is asked for something.
        With `anew`, no earlier run of the reference is used. Raises `NotApplicable` if the
        candidate's contract rules the trial out."""
        contract, reuse = self.candidate.contract, ReferenceReuse() if anew else self.reuse
        if objection := contract.objection(shapes_of(trial.example), shapes_of(self.example)):
            raise NotApplicable(objection)
        checks, grad = self.plan.checks, self.plan.grad and trial.gradients
        backward = grad and "backward" in checks
        omitted = (*contract.omits, *contract.detaches)
        if omitted and backward and self.reference.abilities.new_inputs:
            trial = replace(trial, example=replace(trial.example, omitted=omitted))
            reuse = ReferenceReuse()  # The reference's gradients now depend on the candidate.
        how: dict[str, Any] = {"grad": grad, "backward": backward, "condense": self.condense}
        reference = reuse.instead_of(ReferenceRuns(self.reference, trial, **how))
        return Comparison(
            reference=reference,
            candidate=Runs(self.candidate, trial, **how, against=reference),
            rule=self.rule,
            outputs="forward" in checks or not backward,
            as_given=(lambda: self.original.evidence) if trial.probe else None,
        )

    def redraw(self, **changes: Any) -> Example:
        """The model's own inputs, with some settings changed. Raises `NotApplicable`."""
        if self.model is None:
            raise NotApplicable("another shape or mask could be invalid for an unknown module")
        try:
            drawn = draw_example(self.model, self.model.vary(changes))
            return self.adapt(drawn.to(dtype=self.dtype))
        except SpecError as error:
            raise NotApplicable(f"the model does not take it ({error})") from None

    @cached_property
    def usage(self) -> Usage:
        """What the reference does with the original inputs. Raises `NotApplicable`."""
        try:
            return watch(self.reference, self.example, grad=self.plan.grad)
        except SideError as error:
            raise NotApplicable(f"the reference could not be watched ({error})") from None

    @cached_property
    def changeable(self) -> frozenset[str]:
        """The reference's weights that can be changed on both sides with certainty."""
        return changeable_weights(self.original)
