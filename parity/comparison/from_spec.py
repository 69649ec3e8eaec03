"""Makes the pair of a spec's case."""

import copy

from parity.comparison.padding import with_padding
from parity.comparison.pair import Pair, Plan
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.sides import Sides
from parity.comparison.tensor_files import read_tensors, with_upstream
from parity.comparison.trial import Trial
from parity.judge.rule import Rule
from parity.report.accepted import read_accepted
from parity.report.progress import Progress
from parity.sides.devices import move_in_place, resolve_device
from parity.sides.example import Example
from parity.sides.recorded.runner import Recording
from parity.sides.request import Request
from parity.spec.cases import Case
from parity.spec.resolve import named_probes


def pair_of_case(case: Case) -> Pair:
    return CaseGroup(case, Progress()).pair(case)


class CaseGroup:
    """What the cases that differ only in their candidate share: the model and the reference."""

    def __init__(self, case: Case, progress: Progress, *, shared: bool = False) -> None:
        self._recording = Recording(path) if (path := case.spec.reference.bundle) else None
        self._recorded_trials: list[Trial] | None = None
        case = self._recording.completed(case) if self._recording else case
        sides = self._sides = Sides(case, progress)
        self.reference = sides.runner(case, "reference")
        alike = len({resolve_device(name) for name in case.devices}) == 1
        if self.reference.is_streamed and alike and not sides.placement.weights_on_host:
            # Every copy of either side then shares these.
            for weight in sides.plain.parameters():
                move_in_place(weight, weight.data.to(self.reference.device))
        if self._recording:
            self.reference = recorded = self._recording.runner(self.reference, sides.example)
            trials = [
                Trial.from_record(example, entry["trial"]) for example, entry in recorded.trials
            ]
            sides.example, self._recorded_trials = trials[0].example, trials[1:]
        else:
            sides.example = self._completed(sides.example, case)
        self._reuse = ReferenceReuse([] if shared else None)

    @property
    def example(self) -> Example:
        return self._sides.example

    def pair(self, case: Case, *, apart: bool = False) -> Pair:
        """With `apart`, the candidate runs in a process of its own."""
        case = self._recording.completed(case) if self._recording else case
        # Which variations are fair, and what is noted, depends on the candidate.
        model = copy.copy(self._sides.model)
        model.case, model.notes = case, list(self._sides.model.notes)
        candidate = self._sides.runner(case, "candidate", apart=apart)
        gradients = self.reference.abilities.gradients and candidate.abilities.gradients
        return Pair(
            reference=self.reference,
            candidate=candidate,
            example=self._sides.example,
            rule=Rule(case.spec.tolerance),
            plan=Plan(
                checks=case.checks,
                probes=case.probes,
                checks_named=case.spec.checks is not None,
                probes_named=not isinstance(case.spec.probes, str),
                required_probes=named_probes(case.spec),
                scope=case.spec.scope,
                effort=case.spec.effort,
                accepted=read_accepted(path, "accepted") if (path := case.spec.accepted) else (),
                recorded=self._recorded_trials,
                grad=gradients and "backward" in case.family.checks,
            ),
            model=model,
            inputs=None if case.spec.data.inputs or self._recording else model.inputs_function,
            vary=case.spec.vary,
            reuse=self._reuse,
        )

    def _completed(self, example: Example, case: Case) -> Example:
        """With what can be known of the inputs only once the reference has run."""
        data = case.spec.data
        if case.family.user_code or data.inputs:
            example = with_padding(example, self.reference)
        if data.upstream:
            outputs = list(self.reference.run(Request(example=example)).outputs)
            example = with_upstream(example, read_tensors(data.upstream, "data.upstream"), outputs)
        return example
