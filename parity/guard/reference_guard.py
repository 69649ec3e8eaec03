"""Observes a job's references before any candidate is loaded, and tells whether they hold."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from parity.comparison.from_spec import CaseGroup
from parity.guard.clean_process import CleanProcess
from parity.guard.observation import Observation, is_unchanged, observe
from parity.guard.shared_file import pickled, shared_functions
from parity.report.progress import Progress
from parity.sides.isolation import isolated
from parity.sides.process import peer
from parity.spec.cases import Case, expand
from parity.spec.paths import candidate_code
from parity.spec.schema import Spec

#: By the first case of each group, two observations; or None for a reference that runs elsewhere.
_Before = dict[int, tuple[Observation, Observation] | None]


def runs_apart(case: Case) -> bool:
    """Whether the candidate gets a process of its own from the start."""
    untrusted = peer.provided is not None and bool(candidate_code(case))
    return untrusted or bool(case.candidate.spec.kernelbench)


def loads_code_here(case: Case) -> bool:
    plug_in = not (case.candidate.implementation.build or "parity.").startswith("parity.")
    elsewhere = runs_apart(case) or case.candidate.spec.environment
    return not elsewhere and (plug_in or bool(candidate_code(case)))


def _observed(case: Case, group: CaseGroup) -> Observation:
    with isolated():
        backward = bool(case.checks.keys() & {"backward", "training"})
        return observe(group.reference, group.example, backward=backward)


def _twice(case: Case, group: CaseGroup) -> tuple[Observation, Observation] | None:
    if group.reference.environment or not group.reference.abilities.new_inputs:
        return None
    return _observed(case, group), _observed(case, group)


def _observe_groups(specs: Sequence[Spec], only: Sequence[int]) -> _Before:
    found: _Before = {}
    for case in expand(specs, only):
        with suppress(Exception), isolated():  # The case's own run will report it.
            found[case.index] = _twice(case, CaseGroup(case, Progress()))
    return found


class ReferenceGuard:
    #: Of this process: whether a candidate's code has been loaded, and has changed a reference.
    code_was_loaded = reference_was_changed = False

    def __init__(self, specs: Sequence[Spec], groups: Mapping[int, Sequence[Case]]) -> None:
        cases = [case for group in groups.values() for case in group]
        self.clean = CleanProcess()
        self._first = {number: group[0] for number, group in groups.items()}
        self._before: _Before = {}
        shared = {name: case for case in reversed(cases) for name in shared_functions(case)}
        self._needed = bool(shared) or any(map(loads_code_here, cases))
        only = [case.index for case in self._first.values()]
        for target, case in shared.items():
            ReferenceGuard.code_was_loaded = True
            with suppress(Exception), isolated():  # Not all can be pickled: a Triton kernel, say.
                self.clean.functions[target] = pickled(target, case.spec.seed)
        if not self._needed:
            return
        if ReferenceGuard.code_was_loaded:
            with suppress(Exception):
                self._before = self.clean.call(_observe_groups, specs, only)
            if self.clean.functions and len(self._before) < len(only):
                self.clean.functions = {}  # The model needs more of its file, such as an operator.
        # The first group is about to be built, and `begin` observes it.
        if rest := [index for index in only[1:] if index not in self._before]:
            self._before |= _observe_groups(specs, rest)

    def begin(self, case: Case, group: CaseGroup) -> None:
        """To be called before the case's candidate is built."""
        if self._needed and case is self._first[case.group] and case.index not in self._before:
            with suppress(Exception):
                self._before[case.index] = _twice(case, group)
        ReferenceGuard.code_was_loaded |= loads_code_here(case)

    def holds(self, case: Case, group: CaseGroup, *, ran: bool) -> bool:
        """Whether the reference is as it was. `ran` is False if the case ended in an error."""
        if not self._needed:
            return True
        if (first := self._first[case.group]).index not in self._before:
            return not ran
        if (before := self._before[first.index]) is None:
            return True
        with suppress(Exception):
            if is_unchanged(*before, _observed(first, group), group.reference.dtype):
                return True
        ReferenceGuard.reference_was_changed = True
        return False
